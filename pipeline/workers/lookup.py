"""The lookup stage: reader threads."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from pipeline.definition.batched.joiner import sort_out
from pipeline.mongo.join import take_tallies
from pipeline.protocol.messages import Processed, Task
from pipeline.workers.assignment import Assignment
from pipeline.workers.attempts import Attempts, one_each
from pipeline.workers.context import Context, Handler
from pipeline.workers.database import Database


class Lookup(Handler):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._database = Database(context)
        self._attempts = Attempts(context)

    def handle(self, task: Task) -> Processed:
        assignment = Assignment(self.context, task)
        slot = self.context.board.slot

        def attempt(group: Sequence[int]) -> Sequence[int]:
            # from_functions brings its own client, so `pipeline.map` may have no server for it.
            db: Any = None if self.info.writes_raw else self._database.for_hooks
            slot.show(assignment.marks_of(group))
            items, joiner = assignment.take(group), self._attempts.joiner
            returned = joiner.run(items) if joiner else self.job.lookup(db, items)
            results = one_each("lookup", returned, len(group))
            finished, results, again = sort_out(group, results, assignment.fail)
            assignment.keep(finished, results)
            return again

        self._attempts.run(
            range(len(assignment.items)),
            lambda group: self._database.hook(lambda: attempt(group)),
            assignment.fail,
            task.singly,
        )
        return replace(assignment.send_on(), joins=take_tallies())
