"""The input stage: stages the records, identifies them, and sends on those that need work."""

import contextlib
import operator
import time
from itertools import compress, count
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline.core.errors import CannotFinish, InputError, describe, user_traceback
from pipeline.host import arena
from pipeline.host.board import mark
from pipeline.inputs import staging
from pipeline.inputs.duplicates import Duplicates, Marks
from pipeline.inputs.files import read_records
from pipeline.inputs.identify import ascending_span, index_of, one_by_one
from pipeline.mongo import progress
from pipeline.mongo.bulk import Bulk
from pipeline.mongo.client import as_fatal
from pipeline.protocol.messages import Done, Failure, Task
from pipeline.protocol.orders import Block, Check, Deduplicate, Identify, Prepare, Read, Survey
from pipeline.records.chunk import Chunk, compact
from pipeline.records.identity import fingerprint, stand_ins
from pipeline.workers.context import Context, Stage
from pipeline.workers.database import Database


class Input(Stage):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._database = Database(context)

    def handle(self, task: Task) -> Done:
        order, started = task.payload, time.monotonic()
        done = Done(task.id)
        match order:
            case Prepare():
                done.answer = self._prepare(order, task)
            case Read():
                done.answer = self._read(order, task)
            case Identify():
                done.answer = self._identify(order, task)
            case Deduplicate():
                done.answer = self._deduplicate(order)
            case Check():
                done = self._check(order, task)
        done.seconds = time.monotonic() - started
        return done

    def _prepare(self, order: Prepare, task: Task) -> Survey:
        database = self._database

        def set_up() -> None:
            self.context.board.slot.show([mark(task.id)])
            self.job.setup_db(database.for_hooks)

        if order.setup and "setup_db" in self.info.hooks:
            try:
                database.hook(set_up)
            except Exception as error:
                raise as_fatal(error) or CannotFinish(
                    f"setup_db failed: {describe(error)}\n{user_traceback(error)}"
                ) from None
            self.context.board.slot.clear()
        if not self.context.role.stores:
            database.with_retries(lambda: database.own.command("ping"))
            return Survey(True, False, b"")
        return database.with_retries(lambda: progress.survey(database.own, self.info))

    def _read(self, order: Read, task: Task) -> list[Block] | InputError:
        stager = staging.Stager(
            Path(order.scratch, f"records-{task.id}"), self.context.channel.send
        )
        limit = self.context.settings.limits.record_bytes
        try:
            for source in order.sources:
                records = read_records(source, order.settings, limit, self.context.notice)
                stager.add(source.name, source.folder, records)
        except InputError as error:
            return error  # It ends this input, not the workers.
        return stager.finish()

    def _identify(self, order: Identify, task: Task) -> Block:
        block, limit = order.block, self.context.settings.limits.record_bytes
        records, slot = staging.load_records(block).records, self.context.board.slot
        if task.singly:
            index = one_by_one(
                records, self.info, limit, order.broken, lambda at: slot.show_one(mark(task.id, at))
            )
        else:
            index = index_of(records, self.info, limit)
        block.index, block.span = staging.save_index(block, index), ascending_span(index.keys)
        return block

    def _deduplicate(self, order: Deduplicate) -> dict[int, bytes]:
        staged_file = order.blocks[0].records.file
        duplicates = Duplicates(str(Path(staged_file).parent))
        watched: dict[int, bytes] = {}
        with contextlib.closing(Marks(staged_file)) as marks:
            for block in order.blocks:
                index = staging.load_index(block)
                rows: Any = range(block.first_row, block.first_row + block.count)
                keys = index.keys
                if order.watched:
                    pairs = zip(rows, map(index.digest, range(block.count)), strict=True)
                    watched |= {row: digest for row, digest in pairs if digest in order.watched}
                if index.errors:
                    keyed = [at for at in range(block.count) if at not in index.errors]
                    rows, keys = [rows[at] for at in keyed], [keys[at] for at in keyed]
                for row in duplicates.add(stand_ins(keys), rows):
                    marks.set(row)
            for row in duplicates.finish():
                marks.set(row)
            return {row: each for row, each in watched.items() if marks.read(row, 1) == b"\0"}

    def _check(self, order: Check, task: Task) -> Done:
        block, database = order.block, self._database
        index = staging.load_index(block)
        fingerprints = _mixed(order.survey.generation + self.info.hidden_state, index.fingerprints)
        rows = list(range(block.first_row, block.first_row + block.count))
        chunk = Chunk(
            rows, index.keys, fingerprints, [None] * block.count, list(range(block.count))
        )
        done = Done(task.id)
        if order.rows is not None:
            chunk = chunk.pick([row - block.first_row for row in order.rows])
        else:
            with contextlib.closing(Marks(block.records.file)) as marks:
                replaced = marks.read(block.first_row, block.count)
            done.counts["duplicate"] = replaced.count(1)
            done.failures = [
                Failure(rows[at], "input", error) for at, error in index.errors.items()
            ]
            if done.failures or done.counts["duplicate"]:
                chunk = chunk.pick(
                    [at for at in chunk.values if not replaced[at] and at not in index.errors]
                )

        found = self._find(order.survey, chunk.keys, chunk.fingerprints)
        if self.info.hidden_state and not all(found.unchanged):
            # Results from before the hidden state was fingerprinted are taken to be of this one.
            former = _mixed(order.survey.generation, [index.fingerprints[n] for n in chunk.values])
            kept = self._find(order.survey, chunk.keys, former).unchanged
            stale = replace(chunk, stored=found.stored).pick(list(compress(count(), kept)))
            bulk = Bulk(progress.marks_collection(database.own, self.info), database.with_retries)
            progress.refresh(bulk, self.info, stale)
            found.unchanged = list(map(operator.or_, found.unchanged, kept))
        chunk.stored = found.stored
        if not order.force and any(found.unchanged):
            done.counts["unchanged"] = sum(found.unchanged)
            chunk = chunk.pick([at for at, same in enumerate(found.unchanged) if not same])
        if chunk.rows:
            records = staging.load_records(block).records
            whole = len(chunk.values) == block.count
            chunk.values = records if whole else [records[at] for at in chunk.values]
            done.payload = arena.put(self.context.arena, task.slab, chunk)
            done.rows, done.items, done.nbytes = (
                compact(chunk.rows),
                len(chunk.rows),
                done.payload.nbytes,
            )
        return done

    def _find(self, survey: Survey, keys: list[Any], fingerprints: list[bytes]) -> progress.Found:
        database = self._database
        return database.with_retries(
            lambda: progress.find(database.own, self.info, survey, keys, fingerprints)
        )


def _mixed(more: bytes, fingerprints: list[bytes]) -> list[bytes]:
    return [fingerprint(more + each) for each in fingerprints] if more else fingerprints
