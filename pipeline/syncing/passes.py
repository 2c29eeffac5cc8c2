"""Makes a continuous sync's passes, and adds up their counts."""

import copy
import dataclasses
import time

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.errors import StoppedEarly, UsageError
from pipeline.core.summary import COUNTS, OUTSIDE_THE_SUM, Summary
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
        has_read_source: bool,
    ) -> None:
        self._service, self._place, self._entry = service, service.place, entry
        self._state, self._sweeper = state, sweeper
        # Until the source has been read once, an error in it is a mistake that ends the sync.
        self.has_read_source = has_read_source
        self.total = Summary()  # The counts of the stream, and of the passes that have ended.
        self.run: Run | None = None  # The latest pass.
        self.withheld = ""  # Why the latest pass kept results whose records may be gone.
        self.owes_refresh = entry.request.input.refresh  # Other passes skip what is unchanged.
        self._count = 0
        self._is_under_way = False
        self._warned: set[str] = set()

    @property
    def is_enrolled(self) -> bool:
        """Whether a pass has entered the job in the catalog."""
        return self._count > 1 or bool(self.run and self.run.source.standing.stamp.source)

    def total_so_far(self) -> Summary:
        """A copy of `total` that includes the pass under way."""
        total = copy.copy(self.total)
        if self._is_under_way:
            _add(total, self._new_counts())
        return total

    def make_one(self, holds: Holds | None, drops_file: str) -> Steps[None]:
        """`holds` are shared with the change stream, if one is being followed."""
        started, reading_before = time.monotonic(), self._reading_seconds()
        self._count += 1
        self.run, self._is_under_way = None, True
        self._state.pass_began(started)
        is_refresh, self.owes_refresh = self.owes_refresh, False
        try:
            run = yield from self._run(holds, drops_file, is_refresh)
            while run and run.is_busy and not self._service.must_give_way:
                self._place.session.scheduler.raise_fault()
                yield SOON
            if run and holds and not run.is_busy:
                holds.let_go_of_all(run.source)
            if run:
                self._conclude(run)
        finally:
            _add(self.total, self._new_counts())
            self._is_under_way = False
            now, has_worked = time.monotonic(), self._has_worked()
            seconds = now - started
            if has_worked:  # The pass also computed results, so time only its reading.
                seconds = min(seconds, self._reading_seconds() - reading_before)
            went_through = bool(self.run and self.run.complete and not self._sweeper.owes_removals)
            self.owes_refresh |= is_refresh and not (self.run and self.run.complete)
            self._state.pass_ended(now, went_through, seconds, has_worked)

    def _run(self, holds: Holds | None, drops_file: str, is_refresh: bool) -> Steps[Run | None]:
        warnings: list[str] = []
        try:
            paths = [source.path for source in self._entry.request.sources]
            sources = sources_for(paths, self._place.session.settings.input, warnings.append)
            input = replace(self._entry.request.input, refresh=is_refresh)
            request = replace(self._entry.request, sources=sources, input=input)
            entry = replace(self._entry, request=request)
            self.run = Run(self._place, entry, self._source(entry, holds), self._count, drops_file)
            yield from follow(self._service, self.run, "Syncing")
            if self.run.complete:
                self.withheld = self._sweeper.withheld
        except (UsageError, StoppedEarly) as error:
            if not self.has_read_source:
                raise
            self.withheld = f"Nothing was removed. {error}"
        self.has_read_source = True
        if self.withheld:
            warnings.append(self.withheld)
        for warning in set(warnings) - self._warned:  # Each is given once, while it stays true.
            log.warn(warning)
        self._warned = set(warnings)
        return self.run

    def _source(self, entry: Entry, holds: Holds | None) -> RecordSource:
        source = source_for(self._place, entry.request)
        if holds and source.query:
            source = SharedCollection(self._place, entry.request, source.query, holds)
        source.sweeper = self._sweeper
        return source

    def _conclude(self, run: Run) -> None:
        summary, is_first = run.summary, self._count == 1
        run.clean_up()
        if run.complete and (is_first or self._has_worked()):
            log.say(f"{summary} {summary.verdict}" if is_first and summary.stored else str(summary))
            self._place.session.scheduler.rest()

    def _new_counts(self) -> Summary:
        """What the latest pass adds to the total. A record that is only met again adds nothing."""
        if self.run is None:
            return Summary()
        summary = self.run.summary
        if self._count == 1:
            return summary
        failed = summary.failed - self.run.failed_before
        return dataclasses.replace(summary, unchanged=0, dropped=0, duplicate=0, failed=failed)

    def _has_worked(self) -> bool:
        counts = self._new_counts()
        return bool(counts.stored or counts.failed or counts.removed)

    def _reading_seconds(self) -> float:
        stages = self._place.session.scheduler.figures().stages
        return next(each.meter.busy for each in stages if each.stage is Stage.INPUT)


def _add(total: Summary, more: Summary) -> None:
    for name in (*COUNTS, *OUTSIDE_THE_SUM):
        setattr(total, name, getattr(total, name) + getattr(more, name))
    total.records = total.finished
    if more.tokens:
        total.add_tokens(more.tokens)
