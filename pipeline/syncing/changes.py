"""Follows a collection's change stream, and rereads the changed documents ahead of bulk work."""

import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from pipeline.host.loop import SOON, Steps
from pipeline.protocol.messages import Store
from pipeline.protocol.orders import (
    Check,
    Fetch,
    Fetched,
    Listen,
    Query,
    Standing,
    StreamEvents,
    Survey,
)
from pipeline.protocol.stages import Priority
from pipeline.runs.reusing import reusing_for
from pipeline.runs.sources.base import Place
from pipeline.runs.tracker import Tracker
from pipeline.scheduler.outcomes import Reply
from pipeline.state.ledger import Request
from pipeline.syncing.backlog import Backlog
from pipeline.syncing.holds import Holds
from pipeline.syncing.shared_pass import hold
from pipeline.syncing.state import SyncState

_IDS_A_FETCH = 1024
_MOST_BLOCKS, _MOST_BLOCKS_OF_CALLS = 8, 1024
_MOST_WAITING = 2**16  # Beyond this, changes wait in the oplog.
_QUIET_SECONDS = 2.0


class Changes:
    """The caller drives `listening` and `working`, and keeps `standing` up to date."""

    def __init__(
        self,
        place: Place,
        query: Query,
        standing: Standing,
        state: SyncState,
        tracker: Tracker,
        token: bytes | None,
    ) -> None:
        self._place, self._query, self._state, self._tracker = place, query, state, tracker
        self.standing, self.backlog, self.holds = standing, Backlog(token), Holds()
        self.folder = place.ledger.state.folder(f"scratch/{place.presence.target}-changes")
        in_place = replace(query, since=0) if query.in_place else None
        destination = Store(in_place, standing.stamp, reusing_for(place.session, Request()))
        self.feed = place.session.scheduler.open(Priority.CHANGE, destination)
        self._row = 0

    def listening(self) -> Steps[StreamEvents]:
        """Adds the stream's events to the backlog. Returns the answer that ends the stream."""
        token, scheduler = self.backlog.token, self._place.session.scheduler
        feed = scheduler.open(Priority.CHANGE, Store())
        try:
            while True:
                while self.backlog.waiting >= _MOST_WAITING:
                    yield SOON
                feed.ask(Listen(self._query, token, self.holds.own_fields))
                while not (outcomes := feed.take()):
                    yield _QUIET_SECONDS
                [reply] = outcomes
                assert isinstance(reply, Reply) and isinstance(reply.answer, StreamEvents)
                events = reply.answer
                if events.lost:
                    return events
                token = events.token
                # The upper half of a MongoDB timestamp holds whole seconds, rounded down.
                age = max(0.0, time.time() - (events.time >> 32) - 1) if events.ids else 0.0
                self.backlog.heard(events.ids, token, time.monotonic() - age)
                self._query = replace(self._query, since=max(self._query.since, events.time))
        finally:
            feed.cancel()

    def working(self, survey: Survey, drops: str, must_stop: Callable[[], bool]) -> Steps[None]:
        """Reads the documents in the backlog, and puts them into the feed."""
        survey = replace(survey, empty=False, parts=None)
        while True:
            self.follow()
            if must_stop():
                self.feed.wind_down()
                yield SOON
            elif self._has_room() and self.backlog.has_free(self.holds.held):
                yield from self._fetch(survey, drops)
            else:
                yield _QUIET_SECONDS if self.backlog.oldest_change_at is None else SOON

    def follow(self) -> None:
        for check in self._tracker.follow(self.feed):
            block = check.block.records.file
            os.unlink(block)
            self.holds.let_go(block)
            self.backlog.done(block)
        self._tracker.summary.records = self._tracker.summary.finished

    def _has_room(self) -> bool:
        """A remote model's slow calls, each in a small block, must not hold up later changes."""
        blocks = self.backlog.blocks
        if blocks < _MOST_BLOCKS:
            return True
        is_remote = self._place.session.info.is_async and blocks < _MOST_BLOCKS_OF_CALLS
        return is_remote and self._tracker.unfinished < _MOST_BLOCKS * _IDS_A_FETCH

    def _fetch(self, survey: Survey, drops: str) -> Steps[None]:
        session, ledger, presence = self._place
        with (yield from self.holds.turn(self)):
            order = Fetch(
                self._query,
                str(self.folder / f"changes-{self._row}"),
                self._row,
                self.backlog.begin_reading(self.holds.held, _IDS_A_FETCH),
                busy=frozenset(),
                only_changed=not ledger.has_failures(presence.target),
                standing=self.standing,
                may_remove=self._state.may_remove,
            )
            fetched = yield from session.ask(order)
            assert isinstance(fetched, Fetched)
            hold(self.holds, self, fetched)
        if fetched.spared:  # Some documents are gone, and only a pass may remove their results.
            self._state.doubt(time.monotonic(), is_urgent=False)
        files = (block.records.file for block in fetched.blocks)
        self.backlog.end_reading(dict(zip(files, fetched.ids, strict=True)), fetched.go_on)
        failures_of = presence.target if ledger.has_failures(presence.target) else ""
        for block in fetched.blocks:
            self._row = block.rows.stop
            check = Check(
                block=block,
                survey=survey,
                failures_of=failures_of,
                mirror=True,
                standing=self.standing,
                drops=drops,
            )
            self._tracker.put(self.feed, check)
