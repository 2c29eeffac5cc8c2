"""The preprocess stage: one single-threaded process of the pool."""

import os
from collections.abc import Sequence
from functools import lru_cache, partial
from types import GeneratorType
from typing import Any

from pipeline.core.errors import BadRecord, RetryLater, Surroundings, UsageError
from pipeline.definition.built_in import built_in_of
from pipeline.definition.job import INPUT_FOLDER
from pipeline.definition.snapshots import Keeper, copied, snapshot
from pipeline.host.arena import Opened
from pipeline.host.board import FIRST_MARK, mark
from pipeline.inputs.records import checked, parse, parse_all
from pipeline.inputs.staging import unpacked
from pipeline.mongo.client import as_fatal
from pipeline.protocol.messages import Processed, Respond, Task
from pipeline.protocol.stages import Stage
from pipeline.records.chunk import Parts
from pipeline.records.files import FileRecord
from pipeline.records.plain import all_are
from pipeline.records.texts import SearchText, is_blank
from pipeline.workers.assignment import Assignment, payload_of
from pipeline.workers.attempts import Attempts, blame_for, one_each, prepare
from pipeline.workers.context import Context, Handler

_NICENESS = 5
# In place of a record that no hook is to see: it has failed, or has nothing for a built-in job.
_BLANK = object()


def as_value(returned: Any, keep: Keeper = copied) -> Any:
    """What `preprocess` made of a record, safe from whatever it does next."""
    if returned is None:
        return Parts()
    if type(returned) is GeneratorType:
        return Parts([snapshot(part, keep) for part in returned])
    return snapshot(returned, keep)


class Preprocess(Handler):
    threaded = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        surroundings = Surroundings(blame_for, context.notice_once)
        self._attempts = Attempts(self.job, "preprocess", surroundings, context.patience)
        # Slices of one block tend to follow each other. It holds only text and bytes.
        self._open_block = lru_cache(1)(partial(Opened, context.arena))
        self._files: dict[int, FileRecord] = {}  # Of the task in hand, by their indices.
        self._queries: dict[int, Any] = {}  # The same, of the items that no hook is to make.
        self._built_in = built_in_of(self.job)
        prepare(self.job)
        # The pool has work in hand; a stage that feeds a device or MongoDB should not wait for it.
        os.nice(_NICENESS)

    def handle(self, task: Task) -> Processed:
        vars(self.job)[INPUT_FOLDER] = task.folder
        assignment = Assignment(self.context, task, self._open_block(payload_of(task)))
        batched = "preprocess_batch" in self.info.hooks
        self._files.clear()
        self._queries.clear()
        values = (self._in_batches if batched else self._singly)(assignment)
        for index, item in self._queries.items():
            values[index] = item
        assignment.set_values(values)
        if self._built_in:
            assignment.counts += self._built_in.take_counts()
        for index, record in self._files.items():
            if record.has_changed():
                assignment.distrust(index)
        assignment.keep(range(len(assignment.items)), assignment.items)
        return assignment.send_on()

    def _singly(self, assignment: Assignment) -> list[Any]:
        task, preprocess = assignment.task, self.job.preprocess
        first_mark, words = mark(task.id, 0), self.context.board.slot.words
        keep = copied if self.context.is_last_before_write else assignment.packer.keep
        values: list[Any] = []
        records = self._records(assignment, range(len(assignment.items)))
        for picked, record in zip(task.pick, records, strict=True):
            words[FIRST_MARK] = first_mark + picked
            try:
                values.append(Parts() if record is _BLANK else as_value(preprocess(record), keep))
            except RetryLater as later:
                self.context.patience.refused(later)
                values.append(self._once_it_is_served(assignment, len(values), keep))
            except BaseException as error:
                if fatal := as_fatal(error):
                    raise fatal from None
                assignment.fail(len(values), error)
                values.append(Parts())
        words[FIRST_MARK] = mark(task.id)
        return values

    def _once_it_is_served(self, assignment: Assignment, index: int, keep: Keeper) -> Any:
        value, slot = Parts(), self.context.board.slot

        def call(group: Sequence[int]) -> None:
            nonlocal value
            slot.show(assignment.marks_of(group))
            value = as_value(self.job.preprocess(self._records(assignment, group)[0]), keep)

        self._attempts.run([index], call, assignment.fail, singly=True)
        slot.show_one(assignment.mark_of(index))
        return value

    def _in_batches(self, assignment: Assignment) -> list[Any]:
        values: list[Any] = [Parts() for _ in assignment.items]

        def call(group: Sequence[int]) -> None:
            self.context.board.slot.show(assignment.marks_of(group))
            records = self._records(assignment, group)
            if any(each is _BLANK for each in records):
                group = [at for at, each in zip(group, records, strict=True) if each is not _BLANK]
                records = [each for each in records if each is not _BLANK]
            returned = self.job.preprocess_batch(records) if records else []
            for at, item in zip(
                group, one_each("preprocess_batch", returned, len(group)), strict=True
            ):
                is_safe = len(group) == len(values) and type(item) is dict  # No call follows.
                values[at] = item if is_safe else as_value(item)

        self._attempts.run(range(len(values)), call, assignment.fail, assignment.task.singly)
        return values

    def _records(self, assignment: Assignment, indices: Sequence[int]) -> list[Any]:
        packed = [assignment.items[at] for at in indices]
        if isinstance(assignment.task.destination, Respond):
            return [self._of_caller(assignment, at) for at in indices]
        if all_are(packed, str):
            return parse_all(packed)
        records: list[Any] = [parse(x) if type(x) is str else unpacked(x) for x in packed]
        if FileRecord in map(type, records):
            numbered = zip(indices, records, strict=True)
            self._files |= {at: each for at, each in numbered if type(each) is FileRecord}
        if (fields := self.info.input_fields) and all_are(
            packed, bytearray
        ):  # They are a collection's.
            return [_BLANK if is_blank(each, fields) else each for each in records]
        return records

    def _of_caller(self, assignment: Assignment, index: int) -> Any:
        """No input stage has checked a call's records."""
        packed = assignment.items[index]
        try:
            record: Any = checked(packed)[0] if type(packed) is str else unpacked(packed)
        except BadRecord as error:
            assignment.fail(index, error, Stage.INPUT)
            return _BLANK
        if type(record) is not SearchText or not self._built_in:
            return record
        try:
            self._queries[index] = self._built_in.query_item(str(record))
        except (BadRecord, UsageError) as error:
            assignment.fail(index, error)
        return _BLANK
