"""The preprocess stage: one single-threaded process of the pool."""

import os
from collections.abc import Sequence
from functools import lru_cache, partial
from types import GeneratorType
from typing import Any

from pipeline.host.arena import Opened
from pipeline.host.board import FIRST_MARK, mark
from pipeline.inputs.records import parse, parse_all
from pipeline.inputs.staging import unpacked
from pipeline.mongo.client import as_fatal
from pipeline.protocol.messages import Done, Task
from pipeline.records.chunk import Parts
from pipeline.records.plain import all_are
from pipeline.workers.assignment import Assignment
from pipeline.workers.attempts import Attempts, one_each
from pipeline.workers.context import Context, Stage

_NICENESS = 5
_LARGE_ITEM_BYTES = 2**17


def as_value(returned: Any) -> Any:
    if returned is None:
        return Parts()
    return Parts(returned) if type(returned) is GeneratorType else returned


class Preprocess(Stage):
    threaded = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._attempts = Attempts(context)
        # Slices of one block tend to follow each other. It holds only text and bytes.
        self._open_block = lru_cache(1)(partial(Opened, context.arena))
        self._makes_arrays = False
        self.job._prepare()
        # The pool has work in hand; a stage that feeds a device or MongoDB should not wait for it.
        os.nice(_NICENESS)

    def handle(self, task: Task) -> Done:
        self.job._folder = task.folder
        assignment = Assignment(self.context, task, self._open_block(task.payload))
        batched = "preprocess_batch" in self.info.hooks
        assignment.set_values((self._in_batches if batched else self._singly)(assignment))
        assignment.keep(range(len(assignment.items)), assignment.items)
        done = assignment.send_on()
        if done.payload and not self.context.is_last_before_write:
            array_bytes = sum(length for _, length in done.payload.buffers)
            self._makes_arrays = array_bytes > _LARGE_ITEM_BYTES * len(done.rows)
        return done

    def _singly(self, assignment: Assignment) -> list[Any]:
        task, preprocess = assignment.task, self.job.preprocess
        first_mark, words = mark(task.id, 0), self.context.board.slot.words
        values: list[Any] = []
        for picked, record in zip(task.pick, _records(assignment.items), strict=True):
            words[FIRST_MARK] = first_mark + picked
            try:
                value = preprocess(record)
                value = value if type(value) is dict else as_value(value)
                values.append(assignment.packer.early(value) if self._makes_arrays else value)
            except BaseException as error:
                if fatal := as_fatal(error):
                    raise fatal from None
                assignment.fail(len(values), error)
                values.append(Parts())
        words[FIRST_MARK] = mark(task.id)
        return values

    def _in_batches(self, assignment: Assignment) -> list[Any]:
        values: list[Any] = [Parts() for _ in assignment.items]

        def call(group: Sequence[int]) -> None:
            self.context.board.slot.show(assignment.marks_of(group))
            returned = self.job.preprocess_batch(_records([assignment.items[at] for at in group]))
            for at, item in zip(
                group, one_each("preprocess_batch", returned, len(group)), strict=True
            ):
                values[at] = as_value(item)

        self._attempts.run(range(len(values)), call, assignment.fail, assignment.task.careful)
        return values


def _records(packed: list[Any]) -> list[Any]:
    return parse_all(packed) if all_are(packed, str) else [parse(unpacked(each)) for each in packed]
