"""One input from start to end: its source's blocks go into a feed, and the outcomes are counted."""

import contextlib
import shutil
import time

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.summary import Summary
from pipeline.host.loop import SOON, Steps
from pipeline.protocol.messages import Store
from pipeline.protocol.orders import Block, Check, NoteComplete, Survey
from pipeline.protocol.stages import Priority
from pipeline.runs.enrolment import enrolled
from pipeline.runs.failures import Failures
from pipeline.runs.history import Historian
from pipeline.runs.report import Report
from pipeline.runs.reusing import reusing_for
from pipeline.runs.sources.base import Place, RecordSource, Settled
from pipeline.runs.tracker import Tracker
from pipeline.scheduler.feed import Feed, FeedState
from pipeline.state.ledger import Entry

_PUBLISH_SECONDS = 0.5
ROWS_A_PASS = 2**34  # A sync's passes share one run id, so each numbers its failures apart.


class Run:
    """Owns one feed and the scratch folder. The caller drives `steps`, and may stop at any step."""

    def __init__(
        self,
        place: Place,
        entry: Entry,
        source: RecordSource,
        pass_number: int = 0,
        drops_file: str = "",
    ) -> None:
        """A continuous sync numbers its passes from 1, and notes dropped records in a file."""
        self._place, self.entry, self.source = place, entry, source
        self._pass_number, self._drops_file = pass_number, drops_file
        self._is_later_pass = pass_number > 1
        self.summary = Summary()
        self.report = Report(place.session, entry.request.profile)
        if entry.request.profile:
            place.session.scheduler.profile()
        # A continuous sync keeps one history for all its passes.
        self._historian = None if pass_number else Historian(place, entry.id)
        target, base_row = place.presence.target, pass_number * ROWS_A_PASS
        failures = Failures(
            place.ledger, entry.id, target, base_row, may_stop_early=not self._is_later_pass
        )
        self._tracker = Tracker(self.summary, failures)
        self._reusing = reusing_for(place.session, entry.request)
        self._feed = self._open_feed()
        self.complete = False
        self._unchanged_in_source = 0
        self._published_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        """Whether any of its work is under way, which may be so even after its steps have ended."""
        return self._feed.is_busy

    @property
    def is_going(self) -> bool:
        return self._feed.state is not FeedState.CANCELLED

    @property
    def failed_before(self) -> int:
        """How many of the failed records failed in an earlier try, and were not tried again."""
        return self._tracker.failures.carried_over

    def steps(self) -> Steps[None]:
        self._place.ledger.state.folder(f"scratch/{self._place.presence.target}")
        try:
            with contextlib.closing(self._work()) as work:
                for seconds in work:
                    self._publish()
                    yield seconds
        finally:
            self._feed.cancel()
            self._sum_up(is_last=True)

    def wind_down(self) -> None:
        """Finish only the records that have been started."""
        self._feed.wind_down()

    def clean_up(self) -> None:
        shutil.rmtree(self._place.presence.scratch, ignore_errors=True)
        self._place.presence.publish({})

    @property
    def _is_wanted(self) -> bool:
        return self._feed.state in (FeedState.HELD, FeedState.OPEN, FeedState.CLOSED)

    def _open_feed(self) -> Feed:
        held = not self.source.is_settled
        return self._place.session.scheduler.open(Priority.BULK, self._destination, held)

    @property
    def _destination(self) -> Store:
        query = self.source.query
        in_place = query if query and query.in_place else None
        return Store(in_place, self.source.standing.stamp, self._reusing)

    def _work(self) -> Steps[None]:
        with contextlib.closing(self._feeding()) as feeding:
            for seconds in feeding:
                yield seconds
                self._take_outcomes()
                if not self._is_wanted:
                    break
        while self._awaits_outcomes():
            yield SOON
            self._take_outcomes()
        if not self._is_wanted:
            return
        assert self.summary.finished == self.summary.records, self.summary
        self._tracker.warn_of_empty_joins()
        self._tracker.warn_of_unread_text()
        (session, ledger, presence), request = self._place, self.entry.request
        if request.mirror:
            first_row = self._pass_number * ROWS_A_PASS
            ledger.close_keyless_failures(presence.target, self.entry.id, first_row)
        if not self._is_later_pass:
            self._explain_skipped_documents()
            self._check_job_version()
        if request.retry is None and self.summary.records != request.limit:
            yield from session.ask(NoteComplete())
        self.complete = True

    def _awaits_outcomes(self) -> bool:
        if self._is_wanted:
            return not self._tracker.is_idle
        return self._feed.state is FeedState.WINDING_DOWN and self._feed.is_busy

    def _take_outcomes(self) -> None:
        for check in self._tracker.follow(self._feed):
            self.source.done(check.block)

    def _take_counts_from_source(self) -> None:
        summary, source = self.summary, self.source
        summary.records = source.records + self._tracker.failed_removals
        summary.unchanged += source.unchanged - self._unchanged_in_source
        self._unchanged_in_source = source.unchanged

    def _feeding(self) -> Steps[None]:
        """Put each of the source's blocks into the feed."""
        (session, ledger, presence), request = self._place, self.entry.request
        failures_of = presence.target if ledger.has_failures(presence.target) else ""
        survey: Survey | None = None
        # Connect before reading where possible, so that a wrong URI is reported at once.
        if self.source.needs_server or session.server_is_up():
            survey = yield from self._prepared()
        # Blocks may start before the whole input is known to be sound, with two exceptions.
        # Checking a record updates its open failure, which an input that is refused must not do.
        # And a sync must first learn which of the stored results belong to its source.
        must_judge = request.mirror and not (survey and survey.empty)
        is_eager = not failures_of and not must_judge
        given = 0
        with contextlib.closing(self.source.blocks(is_eager)) as blocks:
            for step in blocks:
                self._take_counts_from_source()
                if isinstance(step, Settled):
                    survey = survey or (yield from self._prepared())
                    if step.afresh:
                        self._feed.cancel()
                        self._tracker.forget()
                        self._feed, given = self._open_feed(), 0
                    else:
                        self._feed.release(step.replaced)
                    self.report.restart_rate()
                elif isinstance(step, Block):
                    survey = survey or (yield from self._prepared())
                    if step.gone:
                        yield from self._until_records_are_stored()
                    self._feed.expected = max(
                        self.source.records - given,
                        self.source.expected - self.source.records,
                        step.count,
                    )
                    while self.source.is_settled and not self._feed.has_room:
                        yield SOON
                    check = Check(
                        block=step,
                        survey=survey,
                        force=request.runs_every_record,
                        failures_of=failures_of,
                        mirror=request.mirror,
                        standing=self.source.standing,
                        drops=self._drops_file,
                    )
                    self._tracker.put(self._feed, check)
                    given += step.count
                else:
                    if self.source.is_counted:
                        self._feed.expected = 0
                    yield step
        self._take_counts_from_source()
        self._feed.expected = 0
        self._feed.close()

    def _until_records_are_stored(self) -> Steps[None]:
        """A renamed file's old results stay until then, for searches and to be reused."""
        self._feed.expected = 0
        while self._tracker.has_records_under_way:
            yield SOON

    def _prepared(self) -> Steps[Survey]:
        """Wait for MongoDB, and enter the job and the source in the catalog."""
        is_in_service = self.entry.kind == "submission" or self._pass_number > 0
        survey = yield from self._place.session.prepared(patient=is_in_service)
        self.source.standing = yield from enrolled(
            self._place, self.entry, self.source.query, survey, is_routine=self._is_later_pass
        )
        if self._reusing:  # With several consumers, one may have stored what another looks for.
            is_alone = len(self._place.session.scheduler.devices) == 1
            self._reusing = replace(self._reusing, was_empty=survey.empty and is_alone)
        self._feed.destination = self._destination  # This is safe, as the feed is still empty.
        return replace(survey, empty=False, parts=None) if self.source.is_shared else survey

    def _explain_skipped_documents(self) -> None:
        if waiting := self.source.waiting:
            after = ", ".join(self.entry.request.input.after)
            log.say(f"{log.amount(waiting, 'document')} must wait for {after}.")
        fields = self._place.session.info.input_fields
        if self.source.query and self.summary.dropped and fields:
            blank = log.amount(self.summary.dropped, "document")
            log.say(f"Dropped {blank} with nothing in {' or '.join(map(repr, fields))}.")

    def _check_job_version(self) -> None:
        """Warn if the job's code has changed and its version has not, or else note the code."""
        session, ledger, presence = self._place
        version, current = session.info.version, session.info.source_hash
        earlier = ledger.code_hash(presence.target, version)
        if earlier == current:
            return
        if earlier and current and self.summary.unchanged:
            log.warn(
                f"the job's source changed and its version did not, so "
                f"{log.amount(self.summary.unchanged, 'earlier result')} stayed as they were. "
                "Raise version, or use --force, to recompute them."
            )
        elif earlier is None or self.entry.request.retry is None:
            ledger.set_code_hash(presence.target, version, current)

    def _publish(self) -> None:
        if self._historian and self._historian.is_due(self.report.seconds):
            self._sum_up()
        if (now := time.monotonic()) - self._published_at > _PUBLISH_SECONDS:
            self._published_at = now
            figures = self.report.live(self.summary, self.source.is_counted)
            self._place.presence.publish({"run": self.entry.id, **figures})

    def _sum_up(self, is_last: bool = False) -> None:
        self.report.sum_up(self.summary, self.source.reading_seconds)
        if self._historian:
            history, sweeper = self._historian.history, self.source.sweeper
            history.is_counted = self.source.is_counted or self.complete
            history.withheld = sweeper.withheld if sweeper else ""
            self._historian.record(self.summary, is_last)
