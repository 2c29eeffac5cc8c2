"""The lookup stage: reader threads."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from pipeline.core.errors import Surroundings
from pipeline.mongo.join import take_collections, take_tallies
from pipeline.protocol.messages import Processed, Task
from pipeline.workers.assignment import Assignment
from pipeline.workers.attempts import Attempts, blame_for
from pipeline.workers.context import Context, Handler
from pipeline.workers.database import Database


class Lookup(Handler):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._database = Database(context)
        patiently = partial(self._database.with_retries, in_hook=True)
        surroundings = Surroundings(blame_for, context.notice_once, patiently)
        self._attempts = Attempts(self.job, "lookup", surroundings, context.patience)

    def handle(self, task: Task) -> Processed:
        assignment = Assignment(self.context, task)
        slot = self.context.board.slot

        def attempt(group: Sequence[int]) -> Sequence[int]:
            # from_functions brings its own client, so `pipeline.map` may have no server for it.
            db: Any = None if self.info.writes_raw else self._database.for_hooks
            slot.show(assignment.marks_of(group))
            results = self._attempts.lookup(db, assignment.take(group))
            finished, results, not_run = self._attempts.sort_out(group, results, assignment.fail)
            assignment.keep(finished, results)
            return not_run

        self._attempts.run(
            range(len(assignment.items)),
            lambda group: self._database.hook(lambda: attempt(group)),
            assignment.fail,
            task.singly,
        )
        return replace(
            assignment.send_on(), joins=take_tallies(), joined_collections=take_collections()
        )
