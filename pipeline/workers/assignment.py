"""One task inside a worker: its items, their results, and the records that failed."""

import operator
import threading
import time
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, repeat
from typing import Any

from msgspec.structs import replace

from pipeline.core.errors import BadRecord, describe, user_traceback
from pipeline.definition.shipping import dump_items, unship
from pipeline.host import arena
from pipeline.host.board import mark
from pipeline.mongo.documents import Documents, Part
from pipeline.protocol.messages import Done, Failure, Task
from pipeline.records.chunk import Chunk, Parts, compact
from pipeline.workers.context import Context

_TAKEN: Any = object()
_documents = lru_cache(Documents)


class Assignment:
    """Positions count items; indices count records. They differ only where there are parts."""

    def __init__(self, context: Context, task: Task, opened: arena.Opened | None = None) -> None:
        self._context, self.task = context, task
        self._started = time.monotonic()
        context.board.slot.show([mark(task.id)])
        self._opened = opened or arena.Opened(context.arena, task.payload)
        self.chunk: Chunk = self._opened.value.pick(task.pick)
        if not opened:
            self._opened.value = None
        self.packer = arena.Packer(context.arena, task.slab, self._opened)
        self._first_mark = mark(task.id, 0)
        self._failures: dict[int, Failure] = {}
        self._spare: tuple[arena.Opened, list[Any]] | None = None
        self._sparing = threading.Lock()
        self.counts: dict[str, int] = {}
        self.set_values(self.chunk.values)

    def set_values(self, values: list[Any]) -> None:
        self.chunk.values = []
        self._sizes: list[int | None] | None = None
        self.items = values
        self.owners: Sequence[int] = range(len(values))
        if Parts in map(type, values):
            self._sizes = [len(value) if type(value) is Parts else None for value in values]
            self.items = _flat(values)
            widths = [1 if size is None else size for size in self._sizes]
            self.owners = [index for index, width in enumerate(widths) for _ in range(width)]
            self._starts = [0, *accumulate(widths)]
        self.results: list[Any] = [None] * len(self.items)
        self.left = len(self.items)

    def positions_of(self, index: int) -> range:
        if self._sizes is None:
            return range(index, index + 1)
        return range(self._starts[index], self._starts[index + 1])

    def mark_of(self, position: int) -> int:
        return self._first_mark + self.task.pick[self.owners[position]]

    def marks_of(self, positions: Sequence[int]) -> Iterable[int]:
        if len(positions) == len(self.items) > 1:
            return [mark(self.task.id)]
        if not self._sizes and isinstance(self.task.pick, range):
            return map(operator.add, positions, repeat(self._first_mark + self.task.pick.start))
        return map(self.mark_of, positions)

    def take(self, positions: Sequence[int]) -> list[Any]:
        """The items as they arrived, whatever an earlier attempt did to them."""
        items = self.items
        taken = [items[at] for at in positions]
        for at in positions:
            items[at] = _TAKEN
        if any(map(operator.is_, taken, repeat(_TAKEN))):
            with self._sparing:
                if self._spare is None:
                    opened = arena.Opened(self._context.arena, self.task.payload)
                    self._spare = opened, _flat(opened.value.pick(self.task.pick).values)
            taken = [unship(dump_items(self._spare[1][at])) for at in positions]
        return taken

    def keep(self, positions: Sequence[int], results: list[Any]) -> None:
        """Take a hook's results. Final ones are encoded at once: the job may reuse its buffers."""
        context, chunk = self._context, self.chunk
        kept: list[Any] | None = None if context.is_last_before_write else results
        if kept is None and context.role.stores and not self._sizes and len(results) > 2:
            keys, prints = (map(each.__getitem__, positions) for each in (chunk.keys, chunk.prints))
            kept = _documents(context.info).prepare_all(results, keys, prints)
        if kept is None:
            for position, result in zip(positions, results, strict=True):
                self._keep_final(position, result)
        elif isinstance(positions, range):
            self.results[positions.start : positions.stop] = kept
        else:
            for position, result in zip(positions, kept, strict=True):
                self.results[position] = result

    def _keep_final(self, position: int, result: Any) -> None:
        context = self._context
        index, chunk = self.owners[position], self.chunk
        try:
            if (context.info.writes_raw and context.info.custom_write) or not context.role.stores:
                self.results[position] = pickled(result)
                return
            part: Part | None = None
            if self._sizes and (size := self._sizes[index]):
                part = position - self._starts[index], size
            self.results[position] = _documents(context.info).prepare(
                result, chunk.keys[index], chunk.prints[index], chunk.stored[index], part
            )
        except Exception as error:
            self.fail(position, error, "write" if context.role.stores else None)

    def fail(self, position: int, error: BaseException, stage: str | None = None) -> None:
        self.fail_record(self.owners[position], describe(error), user_traceback(error), stage)

    def fail_record(
        self, index: int, error: str, traceback: str = "", stage: str | None = None
    ) -> None:
        failure = Failure(
            self.chunk.rows[index], stage or self._context.role.stage, error, traceback
        )
        self._failures.setdefault(index, failure)

    def whole_chunk(self) -> Chunk:
        """The chunk as it arrived."""
        return self._with_values(self.items)

    def survivors(self) -> Sequence[int]:
        everyone = range(len(self.chunk.rows))
        return [at for at in everyone if at not in self._failures] if self._failures else everyone

    def send_on(self) -> Done:
        """Put the results where the next stage finds them."""
        context = self._context
        context.board.slot.show([mark(self.task.id)])
        output = self._output()
        try:
            payload = self.packer.put(output)
        except Exception:
            for position, result in enumerate(self.results):
                try:
                    pickled(result)
                except BadRecord as error:
                    self.fail(position, error)
            output = self._output()
            payload = self.packer.put(output)
        rows, items = (
            compact(output.rows),
            len(_flat(output.values) if self._sizes else output.rows),
        )
        del output
        done = self.end_here()
        if rows:
            done.payload, done.rows, done.items, done.nbytes = payload, rows, items, payload.nbytes
        return done

    def end_here(self) -> Done:
        self.items.clear()
        self.results.clear()
        if self._spare:
            self._spare[1].clear()
            self._spare[0].close()
        self._opened.close()
        return Done(
            self.task.id,
            failures=list(self._failures.values()),
            counts=self.counts,
            seconds=time.monotonic() - self._started,
        )

    def _with_values(self, values: list[Any]) -> Chunk:
        if self._sizes:
            values = [
                values[start] if size is None else Parts(values[start : start + size])
                for start, size in zip(self._starts, self._sizes, strict=False)
            ]
        return replace(self.chunk, values=values)

    def _output(self) -> Chunk:
        chunk, leaving = self._with_values(self.results), set(self._failures)
        if self._sizes and self._context.role.stores:
            # A drop goes on only if it has documents to remove.
            ended = {
                at for at, size in enumerate(self._sizes) if size == 0 and not chunk.stored[at]
            }
            self.counts = {"dropped": len(ended - leaving)}
            leaving |= ended
        staying = (at for at in range(len(chunk.rows)) if at not in leaving)
        return chunk.pick(list(staying)) if leaving else chunk


def _flat(values: list[Any]) -> list[Any]:
    return [item for value in values for item in (value if type(value) is Parts else (value,))]


def pickled(value: Any) -> bytes:
    try:
        return dump_items(value)
    except Exception as error:
        where = next((f" (in {name!r})" for name in _unpicklable_fields(value)), "")
        raise BadRecord(
            f"The item cannot be pickled{where}, so it cannot go to the next stage's process: "
            f"{error}. Return plain data, arrays or tensors, and keep files, locks and "
            "connections on the job."
        ) from None


def _unpicklable_fields(value: Any) -> Iterable[Any]:
    for name, inner in value.items() if isinstance(value, dict) else ():
        try:
            dump_items(inner)
        except Exception:
            yield name
