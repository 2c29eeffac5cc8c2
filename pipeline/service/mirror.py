"""Decides when a sync makes a pass over its source, and follows its change stream in between."""

import contextlib
import shutil
import time
from functools import partial

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.errors import StoppedEarly, UsageError
from pipeline.core.summary import COUNTS, Summary
from pipeline.host.loop import SOON, Steps, beside
from pipeline.host.watching import Watcher
from pipeline.inputs.sources import sources_for
from pipeline.protocol.orders import Inspected, Query, Survey
from pipeline.protocol.stages import Stage
from pipeline.runs.bookmark import Bookmark
from pipeline.runs.changes import Changes
from pipeline.runs.failures import Failures
from pipeline.runs.run import ROWS_A_PASS, Run
from pipeline.runs.sources import source_for
from pipeline.runs.sources.collection import Collection, inspected, query_for
from pipeline.service.duty import WIND_DOWN_SECONDS, Service
from pipeline.service.submissions import follow, work_on
from pipeline.state.doorbell import ring
from pipeline.state.ledger import Entry

_REPORT_SECONDS = 1.0
_SHORTEST_REST_SECONDS = 2.0
_REST_FACTOR = 10  # So that rescans take under a tenth of the time.
_REFUSAL_SECONDS = 600  # Until a stream that the server refused is asked for again.


class Mirror:
    """A round is one stream's life, or one rescan. Nothing of a round is under way in the next."""

    def __init__(self, service: Service, entry: Entry, is_proven: bool) -> None:
        self._service, self._place, self._entry = service, service.place, entry
        self._is_proven = is_proven  # Until the source has been read, a fault in it is a mistake.
        self._paths = [source.path for source in entry.request.sources]
        self.total = Summary()
        self._passes = self._streams = 0
        self._run: Run | None = None
        self._changes: Changes | None = None
        self._bookmark: Bookmark | None = None  # While the results are whole but for the changes.
        self._watcher: Watcher | None = None
        self._current_at = time.monotonic()  # The results hold all that the source held then.
        self._pass_at = self._stream_at = 0.0
        self._said: set[str] = set()
        self._mode = ""

    def steps(self) -> Steps[None]:
        session, ledger, _ = self._place
        settings = session.settings
        query = query_for(settings.input, settings, session.info) if not self._paths else None
        with contextlib.ExitStack() as stack:
            if self._paths:
                self._watcher = Watcher(
                    self._paths, settings.state_dir, partial(ring, ledger.state)
                )
                stack.callback(self._watcher.close)
            while not self._service.must_give_way:
                if (retry := self._retry()) and ledger.claim(retry, self._place.presence.target):
                    yield from work_on(self._service, retry)
                else:
                    yield from beside(self._round(query), self._reporting())

    def _round(self, query: Query | None) -> Steps[None]:
        opening = None
        if query and query.is_keyed_by_id and time.monotonic() >= self._stream_at:
            with contextlib.suppress(UsageError):  # The pass will say what is wrong.
                opening = yield from beside(self._opening(query), self._until_giving_way())
        self._mode = "stream" if opening and opening[1].has_stream else "rescan"
        if query and opening and opening[1].has_stream:
            yield from self._follow_stream(query, *opening)
            return
        if time.monotonic() >= self._pass_at or (self._watcher and self._watcher.has_changed):
            yield from self._pass()
        while not (self._is_interrupted() or (self._watcher and self._watcher.has_changed)):
            if (left := self._pass_at - time.monotonic()) <= 0:
                break
            yield left

    def _opening(self, query: Query) -> Steps[tuple[Survey, Inspected] | None]:
        survey = yield from self._place.session.prepared(patient=True)
        return survey, (yield from inspected(self._place.session, query))

    def _until_giving_way(self) -> Steps[None]:
        while not self._service.must_give_way:
            yield _REPORT_SECONDS

    def _follow_stream(self, query: Query, survey: Survey, found: Inspected) -> Steps[None]:
        _, ledger, presence = self._place
        self._streams += 1
        failures = Failures(ledger, self._entry.id, presence.target, -self._streams * ROWS_A_PASS)
        failures.go_on_regardless()
        folder = ledger.state.folder(f"scratch/{presence.target}-changes")
        since = replace(query, since=found.now)
        self._changes = changes = Changes(self._place, since, failures, self.total, folder)
        bookmark = Bookmark(self._place, query, found.identity)
        if bookmark.is_outdated:
            log.say("Rescanning: the job or the filter changed, or a collection was dropped.")
        if bookmark.token:
            log.say(f"Following {query.collection} from where the last sync stopped.")
            changes.token, self._bookmark, self._is_proven = bookmark.token, bookmark, True
        changes.needs_pass, lost = not bookmark.token, None
        try:
            lost = yield from beside(
                changes.listening(), changes.working(survey), self._passing(query, bookmark)
            )
        except (UsageError, StoppedEarly) as error:
            if not self._is_proven:
                raise
            lost = str(error).rstrip(".")
        finally:
            changes.feed.wind_down()
        yield from self._drained(changes)
        if lost:
            log.warn(f"rescanning {query.collection}, because {lost}.")
            self._pass_at = 0.0
            if "refused" in lost and not bookmark.token and not self._bookmark:
                self._stream_at = time.monotonic() + _REFUSAL_SECONDS
        (self._bookmark or bookmark).move(changes.token if self._bookmark and not lost else None)
        self._changes = self._bookmark = None
        shutil.rmtree(folder, ignore_errors=True)

    def _passing(self, query: Query, bookmark: Bookmark) -> Steps[None]:
        """Beside a stream, until a stop, a reload or a retry."""
        changes = self._changes
        assert changes is not None
        while not self._is_interrupted():
            if changes.needs_pass and time.monotonic() >= self._pass_at:
                changes.needs_pass, self._bookmark = False, None
                bookmark.move(None)
                run = yield from self._pass()
                changes.needs_pass |= run is None
                changes.found_empty |= run is not None and not run.summary.records
                if run and not run.source.withheld:  # The results' collection may be new.
                    found = yield from inspected(self._place.session, query)
                    self._bookmark = bookmark = Bookmark(self._place, query, found.identity)
            yield _REPORT_SECONDS

    def _drained(self, changes: Changes) -> Steps[None]:
        scheduler, deadline = self._place.session.scheduler, time.monotonic() + WIND_DOWN_SECONDS
        while changes.feed.is_busy or (self._run and self._run.is_busy):
            if self._service.must_give_way and (
                scheduler.waits.reason or time.monotonic() > deadline
            ):
                break
            yield SOON
            changes.follow()
        changes.feed.cancel()

    def _pass(self) -> Steps[Run | None]:
        """Returns the pass if it went through."""
        session, ledger, _ = self._place
        started, before, remarks = time.monotonic(), self._reading_seconds(), list[str]()
        if self._watcher:
            self._watcher.has_changed = False
        self._passes, run = self._passes + 1, None
        try:
            sources = sources_for(self._paths, session.settings.input, remarks.append)
            source = source_for(
                self._place, request := replace(self._entry.request, sources=sources)
            )
            if self._changes and isinstance(source, Collection):
                source.share(self._changes.traffic)
            entry = replace(self._entry, request=request)
            self._run = run = Run(self._place, entry, source, self._passes)
            yield from follow(self._service, run, "Syncing")
            remarks.append(source.withheld)
        except (UsageError, StoppedEarly) as error:
            if not self._is_proven:
                raise
            remarks.append(f"Nothing was removed. {error}")
        for remark in set(filter(None, remarks)) - self._said:
            log.warn(remark)
        self._said, self._is_proven = set(remarks), True
        while run and run.is_busy and not self._service.must_give_way:
            session.scheduler.raise_fault()
            yield SOON
        has_worked = run is not None and self._conclude(run, started)
        seconds = time.monotonic() - started
        if has_worked:  # Most of that was no rescan's.
            seconds = min(seconds, self._reading_seconds() - before)
            ledger.save_progress(self._entry.id, self.total)
        rest = session.settings.sync.rescan_seconds
        rest = max(_SHORTEST_REST_SECONDS, _REST_FACTOR * seconds) if rest == "auto" else rest
        self._pass_at = time.monotonic() + rest
        return run if run and run.complete else None

    def _conclude(self, run: Run, started: float) -> bool:
        summary, total, is_first = run.summary, self.total, self._passes == 1
        run.clean_up()
        if run.complete:
            self._current_at = started
        summary.failed -= 0 if is_first else run.failed_before
        for name in (*COUNTS[1:], "removed") if is_first else ("stored", "failed", "removed"):
            setattr(total, name, getattr(total, name) + getattr(summary, name))
        total.records, has_worked = (
            total.finished,
            summary.stored + summary.failed + summary.removed,
        )
        summary.failed += 0 if is_first else run.failed_before
        if run.complete and (has_worked or is_first):
            log.say(f"{summary} {summary.verdict}" if is_first and summary.stored else str(summary))
            self._place.session.scheduler.rest()
        return bool(has_worked)

    def _reading_seconds(self) -> float:
        stages = self._place.session.scheduler.figures().stages
        return next(each.meter.busy for each in stages if each.stage is Stage.INPUT)

    def _retry(self) -> Entry | None:
        _, ledger, presence = self._place
        return next(
            (
                entry
                for entry in ledger.unfinished()
                if entry.kind == "submission" and entry.request.target == presence.target
            ),
            None,
        )

    def _is_interrupted(self) -> bool:
        return self._service.must_give_way or bool(self._service.is_rung and self._retry())

    def _reporting(self) -> Steps[None]:
        session, ledger, presence = self._place
        due, saved, mode = 0.0, 0, ""
        while True:
            session.scheduler.raise_fault()
            if (now := time.monotonic()) >= due or mode != self._mode:
                mode = self._mode
                due, changes, lag = now + _REPORT_SECONDS, self._changes, now - self._current_at
                if changes and self._bookmark:
                    self._bookmark.move(None if changes.found_empty else changes.token)
                if changes and (self._bookmark or not (self._run and self._run.is_going)):
                    lag = changes.lag_seconds
                if saved != (saved := self.total.records + self.total.removed):
                    ledger.save_progress(self._entry.id, self.total)
                source = ", ".join(self._entry.request.names)
                shown = {"source": source, "mode": self._mode, "lag_seconds": round(lag, 1)}
                presence.note(sync=shown if self._mode else None)
                if not (self._run and self._run.is_going):
                    self._service.show(f"Following {source}")
            yield due - now
