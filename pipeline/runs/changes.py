"""Follows a collection's change stream: what has changed is read afresh, ahead of bulk work."""

import contextlib
import itertools
import time
from collections import deque
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.summary import Summary
from pipeline.host.loop import SOON, Steps
from pipeline.protocol.messages import Store
from pipeline.protocol.orders import Check, Fetch, Fetched, Heard, Id, Listen, Query, Survey
from pipeline.protocol.stages import Priority
from pipeline.runs.failures import Failures
from pipeline.runs.sources.base import Place
from pipeline.runs.tracker import Tracker
from pipeline.runs.traffic import Traffic
from pipeline.scheduler.outcomes import Reply

_IDS_A_FETCH = 1024
_MOST_BLOCKS = 8
_MOST_WAITING = 2**16  # Beyond this, changes wait in the oplog.
_QUIET_SECONDS = 2.0


class _Step(Struct):
    """One answer of the stream's, and how many of its changes have no outcome yet."""

    heard: Heard
    since: float
    left: int = 0


class Changes:
    """Its caller drives `listening` and `working`. `token` never passes an undone change."""

    def __init__(
        self, place: Place, query: Query, failures: Failures, summary: Summary, folder: Path
    ) -> None:
        self._place, self._query, self._summary, self._folder = place, query, summary, folder
        self._tracker = Tracker(summary, failures)
        destination = Store(replace(query, since=0) if query.in_place else None)
        self.feed = place.session.scheduler.open(Priority.CHANGE, destination)
        self.traffic = Traffic()
        self.token: bytes | None = None
        self.found_empty = self.needs_pass = False
        self._steps: deque[_Step] = deque()
        self._waiting: dict[Id, _Step] = {}  # With the earliest step that named it.
        self._under_way: dict[str, list[_Step]] = {}  # By the file of a block.
        self._row = 0

    @property
    def lag_seconds(self) -> float:
        return time.monotonic() - self._steps[0].since if self._steps else 0.0

    def listening(self) -> Steps[str]:
        """Returns why the stream cannot go on."""
        token, scheduler = self.token, self._place.session.scheduler
        with contextlib.ExitStack() as stack:
            stack.callback((feed := scheduler.open(Priority.CHANGE, Store())).cancel)
            while True:
                while len(self._waiting) >= _MOST_WAITING:
                    yield SOON
                feed.ask(Listen(self._query, token, self.traffic.own_fields))
                while not (outcomes := feed.take()):
                    yield _QUIET_SECONDS
                [reply] = outcomes
                assert isinstance(reply, Reply) and isinstance(reply.answer, Heard)
                if (heard := reply.answer).lost:
                    return heard.lost
                token = heard.token
                self._note(heard)

    def working(self, survey: Survey) -> Steps[None]:
        while True:
            self.follow()
            held = self.traffic.held
            if len(self._under_way) < _MOST_BLOCKS and any(i not in held for i in self._waiting):
                yield from self._fetch(replace(survey, empty=False, parts=None))
            else:
                yield SOON if self._steps else _QUIET_SECONDS

    def follow(self) -> None:
        for check in self._tracker.follow(self.feed):
            self.traffic.leave(check.block)
            for step in self._under_way.pop(check.block.records.file):
                step.left -= 1
        self._summary.records = self._summary.finished
        while self._steps and not self._steps[0].left:
            self.token = self._steps.popleft().heard.token

    def _note(self, heard: Heard) -> None:
        behind = max(0.0, time.time() - (heard.time >> 32) - 1) if heard.ids else 0.0
        self._steps.append(step := _Step(replace(heard, ids=[]), time.monotonic() - behind))
        fresh = dict.fromkeys((each for each in heard.ids if each not in self._waiting), step)
        self._waiting |= fresh
        step.left = len(fresh)
        self._query = replace(self._query, since=max(self._query.since, heard.time))

    def _fetch(self, survey: Survey) -> Steps[None]:
        session, ledger, presence = self._place
        with (yield from self.traffic.turn(self)):
            free = (each for each in self._waiting if each not in self.traffic.held)
            ids = list(itertools.islice(free, _IDS_A_FETCH))
            steps = {each: self._waiting.pop(each) for each in ids}
            file = str(self._folder / f"changes-{self._row}")
            only_changed = not ledger.has_failures(presence.target)
            order = Fetch(self._query, file, self._row, ids, None, 0, frozenset(), only_changed)
            fetched = yield from session.ask(order)
            assert isinstance(fetched, Fetched)
            self.traffic.enter(self, fetched)
        # Results whose records went while the source was empty are left for a pass to judge.
        self.needs_pass |= self.found_empty and bool(fetched.blocks or fetched.unchanged)
        self.found_empty = fetched.is_empty or (self.found_empty and not self.needs_pass)
        for each in fetched.go_on:
            if later := self._waiting.get(each):
                later.left -= 1
            self._waiting[each] = steps.pop(each)
        failures_of = presence.target if ledger.has_failures(presence.target) else ""
        for block, own in zip(fetched.blocks, fetched.ids, strict=True):
            self._row = block.rows.stop
            self._under_way[block.records.file] = [steps.pop(i) for i in own if i in steps]
            self._tracker.put(self.feed, Check(block, survey, False, failures_of, mirror=True))
        for step in steps.values():
            step.left -= 1
