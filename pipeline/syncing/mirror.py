"""Runs a sync: makes the passes that its state asks for, and follows the change stream between."""

import contextlib
import os
import shutil
import time
from functools import partial

from pipeline.core import log
from pipeline.core.errors import StoppedEarly, UsageError
from pipeline.core.summary import Summary
from pipeline.host.loop import SOON, Steps, beside
from pipeline.host.watching import Watcher
from pipeline.inputs.patterns import Pattern
from pipeline.protocol.orders import Identity, Look, Query, Standing, StreamEvents, Survey
from pipeline.runs.enrolment import enrolled
from pipeline.runs.failures import Failures
from pipeline.runs.history import Historian
from pipeline.runs.report import Report
from pipeline.runs.run import ROWS_A_PASS
from pipeline.runs.sources.collection import inspected, query_for
from pipeline.runs.tracker import Tracker
from pipeline.service.submissions import work_on
from pipeline.service.workload import WIND_DOWN_SECONDS, ServiceHost
from pipeline.state.doorbell import ring
from pipeline.state.ledger import Entry
from pipeline.syncing.bookmark import Bookmark
from pipeline.syncing.changes import Changes
from pipeline.syncing.passes import Passes
from pipeline.syncing.refreshing import JoinedCollections
from pipeline.syncing.state import SyncState
from pipeline.syncing.sweeping import Sweeper

_REPORT_SECONDS = 1.0
_LOOK_SECONDS = 10.0  # A command in the same state folder rings the doorbell, to be seen sooner.
_REFUSAL_SECONDS = 600  # How long to wait before asking again for a stream that the server refused.


class Mirror:
    """Works in rounds. Each follows one change stream until it ends, or else makes one pass.

    All the work of a round is finished before the next round begins.
    """

    def __init__(self, service: ServiceHost, entry: Entry, has_read_source: bool) -> None:
        self._service, self._place, self._entry = service, service.place, entry
        session, ledger, presence = service.place
        self._settings = settings = session.settings
        self._paths = [source.path for source in entry.request.sources]
        self._query = None if self._paths else query_for(settings.input, settings, session.info)
        self._state = SyncState(time.monotonic(), settings.sync.rescan_seconds)
        self._passes = Passes(service, entry, self._state, Sweeper(self._judged), has_read_source)
        self._stop_by = float("inf")
        self._report, self._historian = Report(session), Historian(service.place, entry.id)
        self._historian.history.is_continuous = True
        self._drops = ledger.state.folder("scratch") / f"{presence.target}-drops"
        self._joined = JoinedCollections(session) if settings.input.refresh else None
        self._streams = 0
        self._changes: Changes | None = None
        self._bookmark: Bookmark | None = None
        self._identity = Identity(b"", b"", b"")
        self._watcher: Watcher | None = None
        self._look_at = self._stream_at = 0.0
        self._has_retry = False
        self._mode = ""

    def steps(self) -> Steps[None]:
        _, ledger, presence = self._place
        self._drops.unlink(missing_ok=True)
        with contextlib.ExitStack() as stack:
            stack.callback(self._drops.unlink, missing_ok=True)
            stack.callback(lambda: self._historian.record(self.sum_up(), is_last=True))
            if self._paths:
                matters = partial(self._matters, Pattern(self._settings.input))
                self._watcher = Watcher(self._paths, matters, partial(ring, ledger.state))
                stack.callback(self._watcher.close)
            while not self._service.must_give_way:
                self._has_retry = False
                if (retry := self._retry()) and ledger.claim(retry, presence.target):
                    yield from work_on(self._service, retry)
                else:
                    yield from beside(self._round(), self._reporting())

    def sum_up(self) -> Summary:
        """The counts, stages and verdict of the whole sync so far."""
        summary = self._passes.total_so_far()
        self._report.sum_up(summary)
        return summary

    def _round(self) -> Steps[None]:
        opening = yield from beside(self._opening(), self._until_giving_way())
        self._mode = "stream" if opening else "rescan"
        if opening:
            yield from self._follow_stream(*opening)
        elif not self._service.must_give_way:
            yield from beside(self._rescan(), self._looking())

    def _opening(self) -> Steps[tuple[Query, Survey, Standing] | None]:
        """Returns the arguments of `_follow_stream`, or None if the source has no change stream."""
        session, query = self._place.session, self._query
        if not query or not query.is_keyed_by_id or time.monotonic() < self._stream_at:
            return None
        survey = yield from session.prepared(patient=True)
        with contextlib.suppress(UsageError):  # The pass will say what is wrong.
            query, found = yield from inspected(session, query, self._settings.input)
            if found.has_stream:
                is_routine = bool(self._streams)
                standing = yield from enrolled(self._place, self._entry, query, survey, is_routine)
                yield from self._look()
                return query, survey, standing
        return None

    def _until_giving_way(self) -> Steps[None]:
        while not self._service.must_give_way:
            yield _REPORT_SECONDS

    def _rescan(self) -> Steps[None]:
        """Makes a pass if one is due, and then waits until the next is due."""
        self._state.has_stream = False
        if self._is_pass_due():
            yield from self._pass()
        while not (self._is_interrupted() or self._is_pass_due()):
            yield self._state.pass_due_at - time.monotonic()

    def _follow_stream(self, query: Query, survey: Survey, standing: Standing) -> Steps[None]:
        assert self._query is not None
        (_, ledger, presence), state = self._place, self._state
        self._bookmark = bookmark = Bookmark(self._place, self._query)
        if token := bookmark.token(self._identity):
            log.say(f"Following {query.collection} from where the last sync stopped.")
            self._passes.has_read_source = True
        elif bookmark.exists:
            log.say(
                "Rescanning: the job, the filter or the results have changed since the last sync."
            )
        state.stream_began(time.monotonic(), is_resumed=bool(token))
        if self._passes.owes_refresh:  # No bookmark vouches for what `lookup` reads.
            state.doubt(time.monotonic())
        self._streams += 1
        base_row = -self._streams * ROWS_A_PASS  # The passes use the positive rows.
        failures = Failures(ledger, self._entry.id, presence.target, base_row, may_stop_early=False)
        tracker = Tracker(self._passes.total, failures)
        self._changes = changes = Changes(self._place, query, standing, state, tracker, token)
        working = changes.working(survey, str(self._drops), self._is_giving_way)
        try:
            end = yield from beside(changes.listening(), working, self._passing(), self._looking())
        except (UsageError, StoppedEarly) as error:
            if not self._passes.has_read_source:
                raise
            end = StreamEvents(ids=[], token=None, time=0, lost=str(error).rstrip("."))
        finally:
            changes.feed.wind_down()
        if end:
            log.warn(f"rescanning {query.collection}, because {end.lost}.")
            state.stream_lost(time.monotonic())
            if end.is_refused and not token:
                self._stream_at = time.monotonic() + _REFUSAL_SECONDS
        yield from self._drained(changes)
        self._save_bookmark()
        self._changes = self._bookmark = None
        shutil.rmtree(changes.folder, ignore_errors=True)

    def _passing(self) -> Steps[None]:
        """Makes the passes that fall due while the stream is followed."""
        while not self._is_interrupted():
            if self._is_pass_due():
                self._save_bookmark()
                yield from self._pass()
                yield from self._look()  # The pass may have made the results' collection.
            yield _REPORT_SECONDS

    def _pass(self) -> Steps[None]:
        holds = self._changes.holds if self._changes else None
        yield from self._passes.make_one(holds, str(self._drops))
        self._historian.history.withheld = self._passes.withheld
        self._historian.save(self.sum_up())

    def _judged(self, standing: Standing, is_refused: bool) -> None:
        self._state.judged(is_refused, standing.is_filter_changed)
        if self._changes:
            self._changes.standing = standing

    def _drained(self, changes: Changes) -> Steps[None]:
        """Waits until the work that the stream and the latest pass have started is finished."""
        scheduler = self._place.session.scheduler
        while changes.feed.is_busy or (self._passes.run and self._passes.run.is_busy):
            if self._is_giving_way() and (
                scheduler.waits.reason or time.monotonic() > self._stop_by
            ):
                break
            yield SOON
            changes.follow()
        changes.feed.cancel()

    def _is_giving_way(self) -> bool:
        """The pass and the stream share one time limit, which starts when this is first true."""
        if self._service.must_give_way:
            self._stop_by = min(self._stop_by, time.monotonic() + WIND_DOWN_SECONDS)
        return self._service.must_give_way

    def _looking(self) -> Steps[None]:
        """Checks now and then for changes that send no event, such as dropped results."""
        while True:
            self._hear_bell()
            # Wait until the job is in the catalog, or its entry would look like an outside change.
            is_enrolled = self._changes or self._passes.is_enrolled
            if is_enrolled and time.monotonic() >= self._look_at:
                yield from self._look()
            if self._joined and (yield from self._joined.have_changed()):
                self._passes.owes_refresh = True
                self._state.doubt(time.monotonic(), is_urgent=False)
            yield _REPORT_SECONDS

    def _look(self) -> Steps[None]:
        self._look_at = time.monotonic() + _LOOK_SECONDS
        order = Look(self._query, tuple(self._settings.input.after))
        identity = yield from self._place.session.ask(order)
        assert isinstance(identity, Identity)
        if self._state.saw(identity, time.monotonic()):
            log.say("Rescanning: a collection was dropped, or another command has changed results.")
            self._drops.unlink(missing_ok=True)
        self._identity = identity

    def _is_pass_due(self) -> bool:
        if self._watcher and self._watcher.has_changed:
            self._watcher.has_changed = False
            self._state.doubt(time.monotonic())
        return self._state.is_pass_due(time.monotonic())

    def _matters(self, pattern: Pattern, path: str, is_only_written: bool) -> bool:
        """Whether a path that the kernel reports may be, or may have held, one of the records."""
        if f"{path}/".startswith(f"{self._settings.state_dir}/"):
            return False
        if not self._settings.input.files or path == self._paths[0]:
            return True
        inner = os.path.relpath(path, self._paths[0])
        may_be_a_folder = not is_only_written and not os.path.isfile(path)
        return pattern.matches(inner) or (may_be_a_folder and pattern.enters(inner))

    def _save_bookmark(self) -> None:
        if self._bookmark and self._changes:
            self._bookmark.save(self._identity, self._state.bookmark(self._changes.backlog.token))

    def _retry(self) -> Entry | None:
        """The oldest submission that `pipeline retry` has queued for this sync."""
        _, ledger, presence = self._place
        submissions = (each for each in ledger.unfinished() if each.kind == "submission")
        return next((each for each in submissions if each.request.target == presence.target), None)

    def _hear_bell(self) -> None:
        if self._service.is_rung:
            self._has_retry = self._retry() is not None
            self._look_at = 0.0

    def _is_interrupted(self) -> bool:
        self._hear_bell()
        return self._service.must_give_way or self._has_retry

    def _reporting(self) -> Steps[None]:
        """Saves the bookmark and the history, and publishes the status, about once a second."""
        due, mode = 0.0, ""
        while True:
            self._place.session.scheduler.raise_fault()
            if (now := time.monotonic()) >= due or mode != self._mode:
                due, mode = now + _REPORT_SECONDS, self._mode
                self._save_bookmark()
                self._show(now)
            if self._historian.is_due(self._report.seconds):
                self._historian.record(self.sum_up())
            yield due - now

    def _show(self, now: float) -> None:
        oldest = self._changes.backlog.oldest_change_at if self._changes else None
        lag = self._state.lag_seconds(now, oldest)
        source = ", ".join(self._entry.request.names)
        shown = {"source": source, "mode": self._mode, "lag_seconds": round(lag, 1)}
        self._place.presence.note(sync=shown if self._mode else None)
        if not (self._passes.run and self._passes.run.is_going):
            self._service.show(f"Following {source}")
