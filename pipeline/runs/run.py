"""One input from start to end: read it through, find the duplicates, then work on the rest."""

import shutil
import time
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

from pipeline.core import log
from pipeline.core.errors import PipelineError
from pipeline.core.summary import Summary
from pipeline.protocol.messages import Done
from pipeline.protocol.orders import Block, Check, Prepare, Survey
from pipeline.runs.failures import Failures
from pipeline.runs.intake import Intake, from_ledger, from_python
from pipeline.runs.report import Report
from pipeline.runs.session import Session
from pipeline.scheduler.stage import Work
from pipeline.state.ledger import Entry, Ledger
from pipeline.state.presence import Presence

_PUBLISH_SECONDS = 0.5

Steps = Generator[None, None, Any]


def prepared(session: Session) -> Generator[None, None, Survey]:
    """Wait for MongoDB, run `setup_db` if it has not been, and look at the collection."""
    said = time.monotonic()
    while not session.server_is_up():
        session.step(0.01)
        if time.monotonic() - said > 10:
            said = time.monotonic()
            log.say("Waiting for the private MongoDB to start.")
        yield
    session.supervisor.stages["input"].queue.append(Work(Prepare(setup=not session.set_up)))
    while not (outcomes := session.step()):
        yield
    assert outcomes[0].done is not None
    survey: Survey = outcomes[0].done.answer
    session.set_up = True
    return survey


class Run:
    """`steps` pauses several times a second, so that its caller can watch it and stop it."""

    def __init__(
        self,
        session: Session,
        ledger: Ledger,
        presence: Presence,
        entry: Entry,
        records: Iterable[Any] | None = None,
    ) -> None:
        self._session, self._ledger, self._presence = session, ledger, presence
        self._supervisor, self._flow = session.supervisor, session.supervisor.flow
        self.entry, self._records = entry, records
        self.summary = Summary()
        self.report = Report(self._supervisor, self.summary)
        self.counted = False  # Whether the number of records is known.
        self.complete = False
        self._unchecked: deque[Block] = deque()
        self._joins: dict[str, tuple[int, int, str]] = {}
        self._winding_down = False
        self._published_at = time.monotonic()

    def steps(self) -> Steps:
        self._ledger.state.folder(f"scratch/{self._presence.target}")
        try:
            for _ in self._phases():
                self._publish()
                yield
        finally:
            self.report.conclude()

    def wind_down(self) -> bool:
        """Finish only the records that have been started. False if there are none."""
        self._winding_down = True
        self._unchecked.clear()
        self._supervisor.abandon(everything=False)
        return self._supervisor.sizing

    def clean_up(self) -> None:
        shutil.rmtree(self._presence.scratch, ignore_errors=True)
        self._presence.publish({})

    def _phases(self) -> Steps:
        session, target = self._session, self._presence.target
        survey = None
        if self.entry.kind == "run" and session.server_is_up():
            survey = yield from self._reach_server()  # A wrong URI should not wait for a long read.
        intake = Intake(session, self.report, self._presence.scratch)
        blocks = yield from self._take_in(intake)
        self.summary.records, self.counted = sum(block.count for block in blocks), True
        watched = yield from intake.deduplicate(blocks, self._ledger.failed_digests(target))
        survey = survey or (yield from self._reach_server())

        failures = Failures(self._ledger, self.entry.id, target, blocks, watched)
        yield from self._work_through(blocks, survey, failures)
        if self._winding_down:
            return
        assert self.summary.finished == self.summary.records, self.summary
        self._remark()
        self.complete = True

    def _reach_server(self) -> Generator[None, None, Survey]:
        if self.entry.kind == "run":
            self._session.limit_outages(reached=False)
        survey = yield from prepared(self._session)
        if self.entry.kind == "run":
            self._session.limit_outages(reached=True)
        return survey

    def _take_in(self, intake: Intake) -> Generator[None, None, list[Block]]:
        request = self.entry.request
        if self._records is not None:
            return intake.of_records(from_python(self._records))
        if request.retry is not None:
            target = self._presence.target
            return intake.of_records(from_ledger(self._ledger, request.retry or None, target))
        return intake.of_files(self._ledger, request)

    def _work_through(self, blocks: list[Block], survey: Survey, failures: Failures) -> Steps:
        request, flow, queue = (
            self.entry.request,
            self._flow,
            self._supervisor.stages["input"].queue,
        )
        force = request.force or request.retry is not None
        self._unchecked.extend(blocks)
        flow.records_to_come = self.summary.records
        self._supervisor.sizing = True
        self._supervisor.sizer.restart()
        self.report.start_rate()
        while self._unchecked or flow.has_work:
            while self._unchecked and len(queue) < 2 * self._supervisor.stages["input"].slots:
                block = self._unchecked.popleft()
                if request.retry is None:
                    failures.starting(block)
                queue.append(Work(Check(block, survey, force), folder=block.folder))
            flow.more_is_coming = bool(self._unchecked)
            failed = []
            ended: list[int] = []
            for _, work, done in self._session.step():
                if done is None:
                    rows = [work.rows[at] for at in work.pick]
                    again = Check(
                        failures.block_of(rows[0]),
                        Survey(False, True, survey.generation),
                        True,
                        rows,
                    )
                    queue.appendleft(Work(again, folder=work.folder))
                    continue
                if isinstance(done.answer, PipelineError):
                    raise done.answer
                if isinstance(work.payload, Check) and work.payload.rows is None:
                    flow.records_to_come -= work.payload.block.count
                    failures.tried(work.payload.block, done.rows, done.failures)
                rows = [work.rows[at] for at in work.pick] if done.task else []
                if isinstance(work.payload, Check) and work.payload.rows is None:
                    first = work.payload.block.first_row
                    rows = list(range(first, first + work.payload.block.count))
                ended += set(rows).difference(done.rows)
                failed += done.failures
                self._count(done)
            if failed:
                failures.record(failed)
            failures.ended(ended)
            failures.stop_if_all_fail()
            yield

    def _count(self, done: Done) -> None:
        self.summary.failed += len(done.failures)
        for name, count in done.counts.items():
            setattr(self.summary, name, getattr(self.summary, name) + count)
        for label, (asked, matched, hint) in done.joins.items():
            before = self._joins.get(label, (0, 0, ""))
            self._joins[label] = before[0] + asked, before[1] + matched, hint

    def _remark(self) -> None:
        for label, (asked, matched, hint) in self._joins.items():
            if asked and not matched:
                log.warn(
                    f"nothing matched in the join of {label}, "
                    f"for {log.amount(asked, 'item')}. {hint}"
                )
        info, target = self._session.info, self._presence.target
        earlier = self._ledger.source_of(target, info.version)
        if earlier and info.source_hash and earlier != info.source_hash and self.summary.unchanged:
            log.warn(
                f"the job's source changed and its version did not, so "
                f"{log.amount(self.summary.unchanged, 'earlier result')} stayed as they were. "
                "Raise version, or use --force, to recompute them."
            )
        elif earlier != info.source_hash and (earlier is None or self.entry.request.retry is None):
            self._ledger.set_source(target, info.version, info.source_hash)

    def _publish(self) -> None:
        if (now := time.monotonic()) - self._published_at > _PUBLISH_SECONDS:
            self._published_at = now
            self._presence.publish({"run": self.entry.id, **self.report.live()})
