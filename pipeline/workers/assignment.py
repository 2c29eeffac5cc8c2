"""One task inside a worker: its items, their results, and the records that failed."""

import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain, repeat
from typing import Any

from msgspec.structs import replace

from pipeline.core.errors import BadRecord, describe, user_traceback
from pipeline.definition.built_in import built_in_of
from pipeline.definition.shipping import dump_items, pickled, unship
from pipeline.definition.snapshots import snapshot
from pipeline.host import arena
from pipeline.host.board import mark
from pipeline.mongo.documents import Part
from pipeline.protocol.messages import (
    Early,
    Ending,
    Failure,
    Passed,
    Payload,
    Processed,
    Store,
    Task,
)
from pipeline.protocol.stages import Stage
from pipeline.records.chunk import Chunk, Parts, compact
from pipeline.records.columns import Columns, rows_of
from pipeline.records.identity import DIGEST_BYTES, OUT_OF_DATE
from pipeline.workers.context import Context
from pipeline.workers.sinks import sink_for

# Takes a built-in job's items, and gives the model's inputs and the fields to keep.
Divide = Callable[[list[Any]], tuple[list[Any], list[Any]]]

_TAKEN: Any = object()


def payload_of(task: Task) -> Payload:
    assert isinstance(task.parcel, Payload)
    return task.parcel


class Assignment:
    """Positions count items; indices count records. They differ only where there are parts."""

    def __init__(self, context: Context, task: Task, opened: arena.Opened | None = None) -> None:
        self._context, self.task = context, task
        context.board.slot.show([mark(task.id)])
        self._opened = opened or arena.Opened(context.arena, payload_of(task))
        self.chunk: Chunk = self._opened.value.pick(task.pick)
        if not opened:
            self._opened.value = None
        self.packer = arena.Packer(context.arena, task.slab, self._opened)
        self._first_mark = mark(task.id, 0)
        self._sink = sink_for(context.info, task.destination)
        self._stores = isinstance(task.destination, Store)
        self._failures: dict[int, Failure] = {}
        self._spare: tuple[arena.Opened, list[Any]] | None = None
        self._lock = threading.Lock()  # A consumer's lanes share an assignment.
        self._table: list[Columns] = []
        self._table_rows = 0
        self._ended: dict[Ending, Sequence[int]] = {}
        self._unchanged: list[int] = []
        self._left_out: set[int] = set()  # The records that were sent early, or withdrawn.
        self.reused: set[int] = set()  # The positions that did not need the model.
        self.counts: Counter[str] = Counter()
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

    @cached_property
    def known(self) -> Chunk:
        """With the records' keys. Its values are the fields that went around the consumer."""
        return self.chunk.unsealed() if self.chunk.sealed else self.chunk

    @cached_property
    def digests(self) -> list[bytes]:
        """With reuse, that of each item. Otherwise there are none."""
        joined = b"".join(self.chunk.digests)
        return [joined[at : at + DIGEST_BYTES] for at in range(0, len(joined), DIGEST_BYTES)]

    def set_digests(self, digests: list[bytes]) -> None:
        self.digests = digests
        records = map(self.positions_of, range(len(self.chunk.rows)))
        self.chunk.digests = [b"".join(digests[own.start : own.stop]) for own in records]

    def leave_unchanged(self, index: int) -> int:
        """The record's stored results stay as they are. Returns how many they are."""
        self._unchanged.append(index)
        self.reused.update(self.positions_of(index))
        return len(self.positions_of(index))

    @property
    def _divide(self) -> Divide | None:
        built_in = built_in_of(self._context.job)
        return built_in.divide if built_in and self._context.info.lean else None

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
        if isinstance(positions, range):
            own = slice(positions.start, positions.stop)
            taken, items[own] = items[own], [_TAKEN] * len(positions)
        else:
            taken = [items[at] for at in positions]
            for at in positions:
                items[at] = _TAKEN
        if any(map(operator.is_, taken, repeat(_TAKEN))):
            with self._lock:
                if self._spare is None:
                    opened = arena.Opened(self._context.arena, payload_of(self.task))
                    self._spare = opened, _flat(opened.value.pick(self.task.pick).values)
            taken = [unship(dump_items(self._spare[1][at])) for at in positions]
        return taken

    def keep(self, positions: Sequence[int], results: list[Any]) -> None:
        """Take a hook's results, before it can reuse their buffers."""
        if self._context.is_last_before_write:
            self._encode_all(positions, results)
        else:
            more_calls = len(positions) < len(self.items)
            self._place(positions, list(map(snapshot, results)) if more_calls else results)

    def keep_columns(self, positions: Sequence[int], columns: Columns) -> None:
        """The write stage encodes them, since it can be multiplied and a consumer cannot."""
        with self._lock:
            first, self._table_rows = self._table_rows, self._table_rows + len(positions)
            self._table.append(columns)
        self._place(positions, list(range(first, first + len(positions))))

    def encode_columns(self) -> None:
        """In the write stage: make every item what its sink writes."""
        if self.chunk.table:
            self.results = self.items
            self._encode_table(self.chunk.table)

    def _encode_table(self, table: Sequence[Columns]) -> None:
        rows = list(chain.from_iterable(rows_of(piece, self._sink.column) for piece in table))
        positions = compact([at for at, each in enumerate(self.results) if type(each) is int])
        results = [rows[self.results[at]] for at in positions]
        if self._context.info.lean:
            kept = _flat(self.known.values) if self._sizes else self.known.values
            results = [{**kept[at], **row} for at, row in zip(positions, results, strict=True)]
        self._table, self._table_rows = [], 0
        self._encode_all(positions, results)

    def _encode_all(self, positions: Sequence[int], results: list[Any]) -> None:
        if not self._sizes and len(results) > 2:
            known = self.known.keys, self.known.fingerprints
            keys, fingerprints = (map(each.__getitem__, positions) for each in known)
            digests = [self.digests[at] for at in positions] if self.digests else []
            if encoded := self._sink.encode_all(results, keys, fingerprints, digests):
                return self._place(positions, encoded)
        for position, result in zip(positions, results, strict=True):
            self._encode(position, result)

    def _place(self, positions: Sequence[int], values: Iterable[Any]) -> None:
        if isinstance(positions, range) and isinstance(values, list):
            self.results[positions.start : positions.stop] = values
        else:
            results = self.results
            for position, value in zip(positions, values, strict=True):
                results[position] = value

    def _encode(self, position: int, result: Any) -> None:
        index, chunk = self.owners[position], self.known
        part: Part | None = None
        if self._sizes and (size := self._sizes[index]):
            part = position - self._starts[index], size
        try:
            key, fingerprint = chunk.keys[index], chunk.fingerprints[index]
            digest = self.digests[position] if self.digests else b""
            self.results[position] = self._sink.encode(result, key, fingerprint, part, digest)
        except Exception as error:
            self.fail(position, error, Stage.WRITE if self._stores else None)

    def fail(self, position: int, error: BaseException, stage: Stage | None = None) -> None:
        self.fail_record(self.owners[position], describe(error), user_traceback(error), stage)

    def fail_record(
        self, index: int, error: str, traceback: str = "", stage: Stage | None = None
    ) -> None:
        failure = Failure(
            self.chunk.rows[index], stage or self._context.role.stage, error, traceback
        )
        self._failures.setdefault(index, failure)

    def distrust(self, index: int) -> None:
        """What the record stands for changed while it was read, so its outcome is not final."""
        self.chunk.fingerprints[index] = OUT_OF_DATE
        if failure := self._failures.get(index):
            error = f"The file changed or went away while it was being read. {failure.error}"
            self._failures[index] = replace(failure, error=error, is_passing=True)

    def whole_chunk(self) -> Chunk:
        """The chunk as it arrived."""
        values = self._by_record(self.items)
        return replace(self.known, values=values, table=(), digests=self.chunk.digests)

    def survivors(self) -> Sequence[int]:
        everyone = range(len(self.chunk.rows))
        return [at for at in everyone if at not in self._failures] if self._failures else everyone

    def send_on(self) -> Processed:
        """Put the results where the next stage finds them."""
        self._context.board.slot.show([mark(self.task.id)])
        if self._table and not self._stores:
            self._encode_table(self._table)
        try:
            payload = self.packer.put(output := self._output())
        except Exception:
            self._fail_what_cannot_travel()
            payload = self.packer.put(output := self._output())
        rows = compact(output.rows)
        items = len(_flat(output.values) if self._sizes else rows)
        del output
        return self.end_here(Passed(payload, rows, items, payload.nbytes) if rows else None)

    def send_early(self, indices: Sequence[int]) -> Early | None:
        """Send on these finished records, ahead of the others."""
        skipped = self._left_out.union(self._unchanged)
        indices = [at for at in indices if at not in skipped and self.positions_of(at)]
        if not indices:
            return None
        if self._table:
            self._encode_table(self._table)
        self._left_out.update(indices)
        whole = replace(self.whole_chunk(), values=self._by_record(self.results))
        output = whole.pick([at for at in indices if at not in self._failures])
        passed = Passed(output, output.rows, len(_flat(output.values)), 0) if output.rows else None
        failures = [self._failures.pop(at) for at in indices if at in self._failures]
        counts, self.counts = self.counts, Counter()
        report = Processed(self.task.id, passed, failures=failures, counts=+counts)
        return Early(self.task.id, [self.task.pick[at] for at in indices], report)

    def withdraw(self, position: int) -> None:
        """The item's record gets no outcome."""
        self._left_out.add(self.owners[position])

    def end(self, how: Ending, indices: Iterable[int]) -> None:
        if rows := [self.chunk.rows[index] for index in indices]:
            self._ended[how] = compact(rows)

    def end_here(self, passed: Passed | None = None) -> Processed:
        self.items.clear()
        self.results.clear()
        self.chunk.table, self.chunk.sealed = (), None
        if self._spare:
            self._spare[1].clear()
            self._spare[0].close()
        self._opened.close()
        self.counts["reused"] = len(self.reused)
        failures = list(self._failures.values())
        return Processed(self.task.id, passed, self._ended, failures, counts=+self.counts)

    def _fail_what_cannot_travel(self) -> None:
        if self._table:
            self._encode_table(self._table)
        for position, result in enumerate(self.results):
            try:
                pickled(result)
                if self._divide and self._context.is_last_before_infer:
                    self._divide([result])
            except BadRecord as error:
                self.fail(position, error)

    def _by_record(self, values: list[Any]) -> list[Any]:
        if not self._sizes:
            return values
        return [
            values[start] if size is None else Parts(values[start : start + size])
            for start, size in zip(self._starts, self._sizes, strict=False)
        ]

    def _output(self) -> Chunk:
        chunk = replace(self.chunk, values=self._by_record(self.results), table=self._table)
        self.end(Ending.UNCHANGED, (at for at in self._unchanged if at not in self._failures))
        leaving = {*self._failures, *self._unchanged, *self._left_out}
        if self._sizes and self._stores:
            # A drop goes on only if it has documents to remove.
            ended = {
                at for at, size in enumerate(self._sizes) if size == 0 and not self.known.stored[at]
            }
            self.end(Ending.DROPPED, sorted(ended - leaving))
            leaving |= ended
        staying = (at for at in range(len(chunk.rows)) if at not in leaving)
        chunk = chunk.pick(list(staying)) if leaving else chunk
        if self._context.is_last_before_infer:
            return _sealed(chunk, self._divide)
        return chunk if self._stores else replace(chunk, sealed=None)


def _sealed(chunk: Chunk, divide: Divide | None) -> Chunk:
    """The chunk with only what `infer` needs left in the open."""
    values = chunk.values
    kept: list[Any] = [None] * len(chunk.rows)
    if divide and Parts in map(type, values):
        values = list(values)
        for at, value in enumerate(values):
            if type(value) is Parts:
                inputs, fields = divide(value)
                values[at], kept[at] = Parts(inputs), Parts(fields)
            else:
                [values[at]], [kept[at]] = divide([value])
    elif divide:
        values, kept = divide(values)
    return replace(chunk, values=values).seal(dump_items(replace(chunk, values=kept)))


def _flat(values: list[Any]) -> list[Any]:
    return [item for value in values for item in (value if type(value) is Parts else (value,))]
