"""The calls that have been accepted: which records are sent on next, and when no more fit."""

import itertools
from collections import deque
from collections.abc import Callable

from pipeline.service.calls.messages import CallFigures, Computed, Outcome, Packed, ToCompute

# Each limit is in records: as many as were answered in so many seconds, but no fewer than these.
_ACCEPTED_SECONDS, _FEWEST_ACCEPTED = 2.0, 512
_SENT_SECONDS, _FEWEST_SENT = 0.25, 128
# Small calls have limits of their own and go first, so that no large one can keep them out.
_SMALL_RECORDS = 16
_FEWEST_SENT_BESIDE_SMALL, _SMALL_LATELY_SECONDS = 32, 5.0
_SLICE = 32  # Records of a large call. Then the next call has its turn.
_MOST_SENT_BYTES = 2**24
_FIGURES_SECONDS = 10.0


class Call:
    """A record is None if its outcome is known from the start."""

    def __init__(self, records: list[Packed | None], on_answer: Callable[[], None]) -> None:
        self.unsent = deque((at, each) for at, each in enumerate(records) if each is not None)
        self.outcomes: dict[int, Outcome] = {}
        self.left, self.on_answer = len(self.unsent), on_answer
        self.is_small = len(records) <= _SMALL_RECORDS


class _OfOneSize:
    """The small calls, or the large ones."""

    def __init__(self) -> None:
        self.calls: deque[Call] = deque()  # Those that have unsent records.
        self.unsent = self.sent = self.sent_bytes = 0


class _Recent:
    """A sum over the last few seconds."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._sum = seconds, 0
        self._counts: deque[tuple[float, int]] = deque()

    def add(self, count: int, now: float) -> int:
        if count:
            self._counts.append((now, count))
            self._sum += count
        while self._counts and self._counts[0][0] < now - self._seconds:
            self._sum -= self._counts.popleft()[1]
        return self._sum


class CallQueue:
    """Few records are sent on at once, so those of a caller who leaves are seldom computed."""

    def __init__(self) -> None:
        self._small, self._large = _OfOneSize(), _OfOneSize()
        self._small_seen_at = float("-inf")
        self._sent: dict[int, tuple[Call, int, int]] = {}  # By row: a place in a call, and a size.
        self._rows = itertools.count()
        self._answered = self.refused = 0
        self._for_accepting, self._for_sending = _Recent(_ACCEPTED_SECONDS), _Recent(_SENT_SECONDS)
        self._waits: deque[tuple[float, float]] = deque(maxlen=2**12)  # When, and how long.
        self._calls_lately = _Recent(_FIGURES_SECONDS)

    def has_room_for(self, call: Call, now: float) -> bool:
        alike = self._alike(call)
        return alike.unsent + alike.sent < max(_FEWEST_ACCEPTED, self._for_accepting.add(0, now))

    def join(self, call: Call) -> None:
        alike = self._alike(call)
        alike.calls.append(call)
        alike.unsent += len(call.unsent)

    def leave(self, call: Call) -> None:
        if call.unsent:
            alike = self._alike(call)
            alike.calls.remove(call)
            alike.unsent -= len(call.unsent)
            call.unsent.clear()

    def ask(self, now: float) -> ToCompute:
        asked, lately = ToCompute([], []), self._for_sending.add(0, now)
        if self._small.calls:
            self._small_seen_at = now
        is_shared = now - self._small_seen_at < _SMALL_LATELY_SECONDS
        fewest_of_large = _FEWEST_SENT_BESIDE_SMALL if is_shared else _FEWEST_SENT
        self._take(self._small, max(_FEWEST_SENT, lately), asked)
        self._take(self._large, max(fewest_of_large, lately), asked)
        return asked

    def hear(self, computed: Computed, now: float) -> None:
        self._for_accepting.add(len(computed.rows), now)
        self._for_sending.add(len(computed.rows), now)
        for row, outcome in zip(computed.rows, computed.outcomes, strict=True):
            call, at, nbytes = self._sent.pop(row)
            alike = self._alike(call)
            alike.sent -= 1
            alike.sent_bytes -= nbytes
            call.outcomes[at] = outcome
            call.left -= 1
            if not call.left:
                call.on_answer()

    def answered(self, seconds: float, now: float) -> None:
        self._answered += 1
        self._calls_lately.add(1, now)
        self._waits.append((now, seconds))

    def figures(self, now: float) -> CallFigures:
        waits = sorted(seconds for when, seconds in self._waits if now - when < _FIGURES_SECONDS)
        median, p99 = (round(waits[int(q * len(waits))], 5) if waits else None for q in (0.5, 0.99))
        rate = self._calls_lately.add(0, now) / _FIGURES_SECONDS
        waiting = self._small.unsent + self._large.unsent + len(self._sent)
        return CallFigures(self._answered, self.refused, waiting, rate, median, p99)

    def _alike(self, call: Call) -> _OfOneSize:
        return self._small if call.is_small else self._large

    def _take(self, alike: _OfOneSize, most: int, asked: ToCompute) -> None:
        while alike.calls and alike.sent < most and alike.sent_bytes < _MOST_SENT_BYTES:
            call = alike.calls.popleft()
            for _ in range(min(_SLICE, len(call.unsent))):
                (at, record), row = call.unsent.popleft(), next(self._rows)
                self._sent[row] = call, at, len(record)
                alike.unsent -= 1
                alike.sent += 1
                alike.sent_bytes += len(record)
                asked.rows.append(row)
                asked.records.append(record)
            if call.unsent:
                alike.calls.append(call)
