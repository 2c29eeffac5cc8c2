"""The write stage."""

from collections.abc import Sequence

from pipeline.core.errors import Surroundings, describe, user_traceback
from pipeline.definition.shipping import unship
from pipeline.mongo.bulk import Bulk
from pipeline.mongo.orphan_writes import outlast_writes
from pipeline.mongo.progress import marks_collection
from pipeline.protocol.messages import Ending, Processed, Store, Task
from pipeline.records.chunk import Parts
from pipeline.workers.assignment import Assignment
from pipeline.workers.attempts import Attempts, blame_for
from pipeline.workers.context import Context, Handler
from pipeline.workers.database import Database
from pipeline.workers.sinks import sink_for


class Write(Handler):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._database = Database(context)
        surroundings = Surroundings(blame_for, context.notice_once)
        self._attempts = Attempts(self.job, "write", surroundings, context.patience)
        # In the main thread, which made whatever the job's import opened.
        self.threaded = not self.info.serial_write

    def handle(self, task: Task) -> Processed:
        assert isinstance(task.destination, Store)
        assignment = Assignment(self.context, task)
        assignment.encode_columns()
        chunk = assignment.whole_chunk()
        self.context.board.slot.clear()
        database = self._database
        marks = marks_collection(database.with_retries(lambda: database.own), self.info)
        sink, bulk = sink_for(self.info, task.destination), Bulk(marks, database.with_retries)
        deleted: list[int] = []
        if self.info.custom_write:
            self._call_hook(assignment)
            self.context.board.slot.clear()
            sink.write(bulk, chunk.pick(assignment.survivors()))
        else:
            sound = assignment.survivors()
            if task.isolated:  # Its last writer died, perhaps with a command still under way.
                database.with_retries(lambda: outlast_writes(marks))
            for at, error in sink.write(bulk, chunk.pick(sound)).items():
                if error is None:
                    deleted.append(sound[at])
                else:
                    assignment.fail_record(sound[at], error)
            if sink.unset_fields and task.destination.stamp.has_other_options:
                self._warn_of_unsetting(sink.unset_fields)
        survivors = assignment.survivors()
        if deleted:
            assignment.end(Ending.DELETED, sorted(deleted))
            survivors = sorted(set(survivors).difference(deleted))
        if Parts in map(type, chunk.values):
            assignment.end(Ending.DROPPED, (at for at in survivors if not chunk.values[at]))
            survivors = [at for at in survivors if chunk.values[at]]
        assignment.end(Ending.STORED, survivors)
        return assignment.end_here()

    def _warn_of_unsetting(self, fields: set[str]) -> None:
        self.context.notice(
            f"with these options the job {self.info.name!r} no longer returns "
            f"{', '.join(map(repr, sorted(fields)))}, which it had set, so that is being removed. "
            "To keep the results of both sets of options, give each its own --job-name.",
            topic="unsetting",
        )

    def _call_hook(self, assignment: Assignment) -> None:
        def attempt(indices: Sequence[int]) -> None:
            positions = [at for index in indices for at in assignment.positions_of(index)]
            db = self._database.for_hooks
            self.context.board.slot.show(assignment.marks_of(positions))
            documents = [unship(assignment.items[at]) for at in positions]
            self.job.write(db, documents)

        self._attempts.run(
            [index for index in assignment.survivors() if assignment.positions_of(index)],
            lambda indices: self._database.hook(lambda: attempt(indices)),
            lambda index, error: assignment.fail_record(
                index, describe(error), user_traceback(error)
            ),
            assignment.task.singly,
        )
