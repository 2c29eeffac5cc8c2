"""Makes a running sync's passes, and keeps their count."""

import time

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.errors import StoppedEarly, UsageError
from pipeline.core.summary import COUNTS, Summary
from pipeline.host.loop import SOON, Steps
from pipeline.inputs.sources import sources_for
from pipeline.protocol.stages import Stage
from pipeline.runs.run import Run
from pipeline.runs.sources import source_for
from pipeline.runs.sources.base import RecordSource
from pipeline.service.submissions import follow
from pipeline.service.workload import ServiceHost
from pipeline.state.ledger import Entry
from pipeline.syncing.holds import Holds
from pipeline.syncing.shared_pass import SharedCollection
from pipeline.syncing.state import SyncState
from pipeline.syncing.sweeping import Sweeper


class Passes:
    def __init__(
        self,
        service: ServiceHost,
        entry: Entry,
        state: SyncState,
        sweeper: Sweeper,
        is_proven: bool,
    ) -> None:
        self._service, self._place, self._entry = service, service.place, entry
        self._state, self._sweeper = state, sweeper
        self.is_proven = is_proven  # Until the source has been read, a fault in it is a mistake.
        self.total = Summary()
        self.run: Run | None = None
        self._count = 0
        self._said: set[str] = set()

    @property
    def is_enrolled(self) -> bool:
        """Whether a pass has entered the job in the catalog."""
        return self._count > 1 or bool(self.run and self.run.source.standing.stamp.source)

    def make_one(self, holds: Holds | None, drops: str) -> Steps[None]:
        """`holds` are shared with a stream, if one is followed."""
        started, reading_before = time.monotonic(), self._reading_seconds()
        self._count, self.run, has_worked = self._count + 1, None, False
        self._state.pass_began(started)
        try:
            run = yield from self._run(holds, drops)
            while run and run.is_busy and not self._service.must_give_way:
                self._place.session.scheduler.raise_fault()
                yield SOON
            if run and holds and not run.is_busy:
                holds.let_go_of_all(run.source)
            has_worked = run is not None and self._conclude(run)
        finally:
            now = time.monotonic()
            seconds = now - started
            if has_worked:  # The pass also computed results, so time only its reading.
                seconds = min(seconds, self._reading_seconds() - reading_before)
            went_through = bool(self.run and self.run.complete and not self._sweeper.owes_removals)
            self._state.pass_ended(now, went_through, seconds, has_worked)

    def _run(self, holds: Holds | None, drops: str) -> Steps[Run | None]:
        remarks: list[str] = []
        try:
            paths = [source.path for source in self._entry.request.sources]
            sources = sources_for(paths, self._place.session.settings.input, remarks.append)
            entry = replace(self._entry, request=replace(self._entry.request, sources=sources))
            self.run = Run(self._place, entry, self._source(entry, holds), self._count, drops)
            yield from follow(self._service, self.run, "Syncing")
            remarks.append(self._sweeper.withheld if self.run.complete else "")
        except (UsageError, StoppedEarly) as error:
            if not self.is_proven:
                raise
            remarks.append(f"Nothing was removed. {error}")
        for remark in set(filter(None, remarks)) - self._said:
            log.warn(remark)
        self._said, self.is_proven = set(remarks), True
        return self.run

    def _source(self, entry: Entry, holds: Holds | None) -> RecordSource:
        source = source_for(self._place, entry.request)
        if holds and source.query:
            source = SharedCollection(self._place, entry.request, source.query, holds)
        source.sweeper = self._sweeper
        return source

    def _conclude(self, run: Run) -> bool:
        """Add the pass to the total. Returns whether it changed any result."""
        summary, total, is_first = run.summary, self.total, self._count == 1
        run.clean_up()
        counts = {name: getattr(summary, name) for name in (*COUNTS[1:], "removed")}
        if not is_first:  # Records that are met again, and not worked on again, count only once.
            failed = summary.failed - run.failed_before
            counts = {"stored": summary.stored, "failed": failed, "removed": summary.removed}
        for name, count in counts.items():
            setattr(total, name, getattr(total, name) + count)
        total.records = total.finished
        has_worked = bool(counts["stored"] + counts["failed"] + counts["removed"])
        if run.complete and (has_worked or is_first):
            log.say(f"{summary} {summary.verdict}" if is_first and summary.stored else str(summary))
            self._place.session.scheduler.rest()
        if has_worked:
            self._place.ledger.save_progress(self._entry.id, total)
        return has_worked

    def _reading_seconds(self) -> float:
        stages = self._place.session.scheduler.figures().stages
        return next(each.meter.busy for each in stages if each.stage is Stage.INPUT)
