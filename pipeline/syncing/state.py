"""Whether a sync's results are whole, and when a pass is due. This has no I/O and no clock."""

from enum import Enum, auto
from typing import Literal

from pipeline.protocol.orders import Identity


class Phase(Enum):
    OWED = auto()  # The results may lack something that no event will tell of.
    CATCHING_UP = auto()  # The pass that was owed is under way.
    OVERTAKEN = auto()  # A pass is under way, but a doubt has come since it began.
    WHOLE = auto()  # The results lack only the stream's backlog, or changes since the last pass.
    CHECKING = auto()  # A pass is under way, though none was owed.


class Event(Enum):
    DOUBT = auto()
    PASS_BEGAN = auto()
    PASS_WENT_THROUGH = auto()
    PASS_FELL_SHORT = auto()  # It was stopped, it failed, or it withheld removals.


TABLE = {
    (Phase.OWED, Event.DOUBT): Phase.OWED,
    (Phase.OWED, Event.PASS_BEGAN): Phase.CATCHING_UP,
    (Phase.CATCHING_UP, Event.DOUBT): Phase.OVERTAKEN,
    (Phase.CATCHING_UP, Event.PASS_WENT_THROUGH): Phase.WHOLE,
    (Phase.CATCHING_UP, Event.PASS_FELL_SHORT): Phase.OWED,
    (Phase.OVERTAKEN, Event.DOUBT): Phase.OVERTAKEN,
    (Phase.OVERTAKEN, Event.PASS_WENT_THROUGH): Phase.OWED,
    (Phase.OVERTAKEN, Event.PASS_FELL_SHORT): Phase.OWED,
    (Phase.WHOLE, Event.DOUBT): Phase.OWED,
    (Phase.WHOLE, Event.PASS_BEGAN): Phase.CHECKING,
    (Phase.CHECKING, Event.DOUBT): Phase.OVERTAKEN,
    (Phase.CHECKING, Event.PASS_WENT_THROUGH): Phase.WHOLE,
    (Phase.CHECKING, Event.PASS_FELL_SHORT): Phase.OWED,
}

_SHORTEST_REST_SECONDS = 2.0
_REST_FACTOR = 10  # So that rescans take under a tenth of the time.
_SHORTEST_CHECK_SECONDS = 60.0
_CHECK_FACTOR = 1000  # So that the passes beside a stream take a thousandth of the time.
_CHECK_AFTER_RESUMING_SECONDS = 10.0  # The server may have been restored from a backup meanwhile.
_LEAST_LAG_SECONDS = 0.1


class SyncState:
    def __init__(self, now: float, rescan_seconds: float | Literal["auto"]) -> None:
        self.phase = Phase.OWED
        self.has_stream = False
        self.may_remove = False  # Whether the stream may remove results.
        self.pass_due_at = now
        self._rescan_seconds = rescan_seconds
        self._identity: Identity | None = None
        self._whole_at = self._pass_began_at = self._rested_at = now

    @property
    def is_whole(self) -> bool:
        return self.phase in (Phase.WHOLE, Phase.CHECKING)

    def is_pass_due(self, now: float) -> bool:
        return self.phase in (Phase.OWED, Phase.WHOLE) and now >= self.pass_due_at

    def bookmark(self, token: bytes | None) -> bytes | None:
        return token if self.is_whole else None

    def lag_seconds(self, now: float, oldest_change_at: float | None) -> float:
        """How far the results may be behind the source. This is 0 only when no work is owed."""
        since = self._whole_at
        if self.has_stream and self.is_whole:
            if oldest_change_at is None:
                return 0.0
            since = oldest_change_at
        return max(_LEAST_LAG_SECONDS, now - since)

    def doubt(self, now: float, is_urgent: bool = True) -> None:
        """Owe a pass. A doubt that is not urgent may recur, so its pass waits the usual pause."""
        if self.has_stream and self.is_whole:
            self._whole_at = now
        self._hear(Event.DOUBT)
        self.pass_due_at = min(self.pass_due_at, now if is_urgent else self._rested_at)

    def saw(self, identity: Identity, now: float) -> bool:
        """Returns whether something changed behind the sync's back, so that a pass is owed."""
        before, self._identity = self._identity, identity
        if before is None:
            return False
        is_same = (before.source, before.epochs) == (identity.source, identity.epochs)
        # If the results' collection did not exist before, our own writes have made it.
        if is_same and before.results in (b"", identity.results):
            return False
        self.doubt(now)
        return True

    def stream_began(self, now: float, is_resumed: bool) -> None:
        """A stream that is not resumed from a valid bookmark has missed the earlier changes."""
        if not is_resumed:
            self.doubt(now)
        elif not self.is_whole:
            self.phase, self.may_remove = Phase.WHOLE, True
            self.pass_due_at = now + _CHECK_AFTER_RESUMING_SECONDS
        self.has_stream = True

    def stream_lost(self, now: float) -> None:
        self.doubt(now)
        self.has_stream = False

    def pass_began(self, now: float) -> None:
        self._hear(Event.PASS_BEGAN)
        self._pass_began_at, self.pass_due_at = now, float("inf")

    def judged(self, is_refused: bool, is_filter_changed: bool) -> None:
        """A filter that the guard refuses must not remove results one event at a time."""
        self.may_remove = not (is_refused and is_filter_changed)

    def pass_ended(
        self, now: float, went_through: bool, reading_seconds: float, has_worked: bool
    ) -> None:
        was_whole = self.is_whole
        self._hear(Event.PASS_WENT_THROUGH if went_through else Event.PASS_FELL_SHORT)
        if went_through or was_whole:
            self._whole_at = self._pass_began_at
        rest = self._configured_or(max(_SHORTEST_REST_SECONDS, _REST_FACTOR * reading_seconds))
        self._rested_at = now + rest
        if self.has_stream and self.is_whole:
            # A pass that also computed results says little of how long mere reading takes.
            is_timed = self._rescan_seconds == "auto" and not has_worked
            factor = _CHECK_FACTOR if is_timed else _REST_FACTOR
            rest = max(self._configured_or(_SHORTEST_CHECK_SECONDS), factor * reading_seconds)
        self.pass_due_at = min(self.pass_due_at, now + rest)

    def _configured_or(self, automatic_seconds: float) -> float:
        return automatic_seconds if self._rescan_seconds == "auto" else self._rescan_seconds

    def _hear(self, event: Event) -> None:
        self.phase = TABLE[self.phase, event]
