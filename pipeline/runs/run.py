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
from pipeline.runs.profile import add_hot_lines
from pipeline.runs.report import Report
from pipeline.runs.sources.base import Place, RecordSource, Settled
from pipeline.runs.tracker import Tracker
from pipeline.scheduler.feed import Feed, FeedState
from pipeline.state.ledger import Entry

_PUBLISH_SECONDS = 0.5
ROWS_A_PASS = 2**34


class Run:
    """It owns one feed and the scratch folder. Its caller drives `steps`, and may stop anywhere."""

    def __init__(
        self, place: Place, entry: Entry, source: RecordSource, number: int = 0, drops: str = ""
    ) -> None:
        """`number` counts the passes of a sync that goes on, from 1, and `drops` is its file."""
        self._place, self.entry, self._number, self._drops = place, entry, number, drops
        self.summary = Summary()
        self.source = source
        self.report = Report(place.session, self.summary, self.source)
        if entry.request.profile:
            place.session.scheduler.profile()
        self._historian = Historian(place, entry.id, self.summary)
        failures = Failures(place.ledger, entry.id, place.presence.target, number * ROWS_A_PASS)
        if number > 1:
            failures.go_on_regardless()
        self._tracker = Tracker(self.summary, failures)
        self._feed = self._open_feed()
        self.complete = False
        self._found_unchanged = 0
        self._published_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        """Also after its end, while calls that it began have yet to return."""
        return self._feed.is_busy

    @property
    def is_going(self) -> bool:
        return self._feed.state is not FeedState.CANCELLED

    @property
    def failed_before(self) -> int:
        """Of the summary's failed records, those that were not tried again."""
        return self._tracker.failures.standing

    def steps(self) -> Steps[None]:
        self._place.ledger.state.folder(f"scratch/{self._place.presence.target}")
        try:
            with contextlib.closing(self._work()) as work:
                for seconds in work:
                    self._publish()
                    yield seconds
        finally:
            self._feed.cancel()
            self.report.conclude()
            if self.entry.request.profile:
                add_hot_lines(self.summary, self._place.session.scheduler.figures())
            self._historian.look(self.summary.seconds, last=True)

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
        return Store(query if query and query.in_place else None, self.source.standing.stamp)

    def _work(self) -> Steps[None]:
        with contextlib.closing(self._feeding()) as feeding:
            for seconds in feeding:
                yield seconds
                self._follow()
                if not self._is_wanted:
                    break
        while not self._tracker.is_idle if self._is_wanted else self._is_winding_down():
            yield SOON
            self._follow()
        if self._is_wanted:
            assert self.summary.finished == self.summary.records, self.summary
            self._remark()
            request = self.entry.request
            if request.retry is None and self.summary.records != request.limit:
                yield from self._place.session.ask(NoteComplete())
            self.complete = True

    def _follow(self) -> None:
        for check in self._tracker.follow(self._feed):
            self.source.done(check.block)

    def _count(self) -> None:
        summary, source = self.summary, self.source
        summary.records = source.records + self._tracker.unremoved
        summary.unchanged += source.unchanged - self._found_unchanged
        self._found_unchanged = source.unchanged

    def _is_winding_down(self) -> bool:
        return self._feed.state is FeedState.WINDING_DOWN and self._feed.is_busy

    def _feeding(self) -> Steps[None]:
        (session, ledger, presence), request = self._place, self.entry.request
        force = request.force or request.retry is not None
        failures_of = presence.target if ledger.has_failures(presence.target) else ""
        survey: Survey | None = None
        if (
            self.source.needs_server or session.server_is_up()
        ):  # A wrong URI should not wait for a long read.
            survey = yield from self._prepared()
        given = 0
        # Checking a record renews its open failure, which an input that is refused must not do.
        # And a sync must first learn whose the stored results are.
        is_eager = not failures_of and (not request.mirror or bool(survey and survey.empty))
        with contextlib.closing(self.source.blocks(is_eager)) as blocks:
            for step in blocks:
                self._count()
                if isinstance(step, Settled):
                    survey = survey or (yield from self._prepared())
                    if step.afresh:
                        self._feed.cancel()
                        self._tracker.forget()
                        self._feed, given = self._open_feed(), 0
                    else:
                        self._feed.release(step.replaced)
                    self.report.start_rate()
                elif isinstance(step, Block):
                    survey = survey or (yield from self._prepared())
                    self._feed.expected = max(
                        self.source.records - given,
                        self.source.expected - self.source.records,
                        step.count,
                    )
                    while self.source.is_settled and not self._feed.has_room:
                        yield SOON
                    check = Check(
                        step,
                        survey,
                        force,
                        failures_of,
                        None,
                        request.mirror,
                        self.source.standing,
                        self._drops,
                    )
                    self._tracker.put(self._feed, check)
                    given += step.count
                else:
                    if self.source.is_counted:
                        self._feed.expected = 0
                    yield step
        self._count()
        self._feed.expected = 0
        self._feed.close()

    def _prepared(self) -> Steps[Survey]:
        patient = self.entry.kind == "submission" or self._number > 0
        survey = yield from self._place.session.prepared(patient)
        self.source.standing = yield from enrolled(
            self._place, self.entry, self.source.query, survey, is_routine=self._number > 1
        )
        self._feed.destination = self._destination  # It has no records yet.
        return replace(survey, empty=False, parts=None) if self.source.is_shared else survey

    def _remark(self) -> None:
        self._tracker.remark()
        session, ledger, presence = self._place
        info, target = session.info, presence.target
        if self.entry.request.mirror:
            ledger.close_keyless_failures(target, self.entry.id, self._number * ROWS_A_PASS)
        if self._number > 1:
            return
        if waiting := self.source.waiting:
            after = ", ".join(self.entry.request.input.after)
            log.say(f"{log.amount(waiting, 'document')} must wait for {after}.")
        if (
            self.source.query
            and info.built_in
            and info.built_in.input_field
            and self.summary.dropped
        ):
            blank = log.amount(self.summary.dropped, "document")
            log.say(f"Dropped {blank} with nothing in {info.built_in.input_field!r}.")
        earlier = ledger.source_of(target, info.version)
        if earlier and info.source_hash and earlier != info.source_hash and self.summary.unchanged:
            log.warn(
                f"the job's source changed and its version did not, so "
                f"{log.amount(self.summary.unchanged, 'earlier result')} stayed as they were. "
                "Raise version, or use --force, to recompute them."
            )
        elif earlier != info.source_hash and (earlier is None or self.entry.request.retry is None):
            ledger.set_source(target, info.version, info.source_hash)

    def _publish(self) -> None:
        self._historian.look(time.monotonic() - self.report.started)
        if (now := time.monotonic()) - self._published_at > _PUBLISH_SECONDS:
            self._published_at = now
            self._place.presence.publish({"run": self.entry.id, **self.report.live()})
