"""The preprocess stage: one single-threaded process of the pool."""

import os
from collections.abc import Iterator, Sequence
from types import GeneratorType
from typing import Any

from pipeline.core.chunk import Parts
from pipeline.core.messages import Done, Task
from pipeline.host.board import FIRST_MARK, mark
from pipeline.inputs.records import parse
from pipeline.inputs.staging import unpacked
from pipeline.mongo.client import as_fatal
from pipeline.stages.assignment import Assignment
from pipeline.stages.attempts import Attempts, one_each
from pipeline.stages.context import Context, Stage

_NICENESS = 5


def as_value(returned: Any) -> Any:
    if returned is None:
        return Parts()
    return Parts(returned) if type(returned) is GeneratorType else returned


class Preprocess(Stage):
    threaded = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._attempts = Attempts(context)
        self.job._prepare()
        # The pool has work in hand; a stage that feeds a device or MongoDB should not wait for it.
        os.nice(_NICENESS)

    def handle(self, task: Task) -> Done:
        self.job._folder = task.folder
        assignment = Assignment(self.context, task)
        batched = "preprocess_batch" in self.info.hooks
        assignment.set_values(
            self._in_batches(assignment) if batched else list(self._singly(assignment))
        )
        for position, item in enumerate(assignment.items):
            assignment.keep(position, item)
        return assignment.send_on()

    def _singly(self, assignment: Assignment) -> Iterator[Any]:
        task, preprocess = assignment.task, self.job.preprocess
        first_mark, words = mark(task.id, 0), self.context.board.slot.words
        for index, (picked, raw) in enumerate(zip(task.pick, assignment.items, strict=True)):
            words[FIRST_MARK] = first_mark + picked
            try:
                value = as_value(preprocess(_record(raw)))
            except BaseException as error:
                if fatal := as_fatal(error):
                    raise fatal from None
                assignment.fail(index, error)
                value = Parts()
            yield value
        words[FIRST_MARK] = mark(task.id)

    def _in_batches(self, assignment: Assignment) -> list[Any]:
        values: list[Any] = [Parts() for _ in assignment.items]

        def call(group: Sequence[int]) -> None:
            self.context.board.slot.show(assignment.marks_of(group))
            returned = self.job.preprocess_batch([_record(assignment.items[at]) for at in group])
            for at, item in zip(
                group, one_each("preprocess_batch", returned, len(group)), strict=True
            ):
                values[at] = as_value(item)

        self._attempts.run(range(len(values)), call, assignment.fail, assignment.task.careful)
        return values


def _record(raw: Any) -> Any:
    return parse(raw) if type(raw) is str else unpacked(raw)
