"""The calls that have been accepted: which records go to the desk next, and when it is full."""

import itertools
from collections import deque
from collections.abc import Callable

from pipeline.service.calls.messages import Asked, Outcome, Packed, Tally, Told

# In records: what was answered in so many seconds, but no fewer than these.
_ACCEPTED_SECONDS, _FEWEST_ACCEPTED = 2.0, 512
_SENT_SECONDS, _FEWEST_SENT = 0.25, 128
_SLICE = 64  # Of a large call. Then the next call has its turn.
_MOST_BYTES = 2**27
_MOST_SENT_BYTES = 2**24
_TALLY_SECONDS = 10.0


class Call:
    """A record is None if its outcome is known from the start."""

    def __init__(self, records: list[Packed | None], on_answer: Callable[[], None]) -> None:
        self.unsent = deque((at, each) for at, each in enumerate(records) if each is not None)
        self.outcomes: dict[int, Outcome] = {}
        self.left, self.on_answer = len(self.unsent), on_answer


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


class Line:
    """Few records are at the desk at once, so those of a caller who leaves are seldom computed."""

    def __init__(self) -> None:
        self._calls: deque[Call] = deque()
        self._sent: dict[int, tuple[Call, int, int]] = {}  # By row: a place in a call, and a size.
        self._rows = itertools.count()
        self._unsent = self._sent_bytes = self._answered = self._refused = 0
        self._for_accepting, self._for_sending = _Recent(_ACCEPTED_SECONDS), _Recent(_SENT_SECONDS)
        self._waits: deque[tuple[float, float]] = deque(maxlen=2**12)  # When, and how long.
        self._calls_lately = _Recent(_TALLY_SECONDS)
        self.held_bytes = 0  # Of requests and replies, from their first byte to their last.

    def refuses(self, now: float) -> bool:
        most = max(_FEWEST_ACCEPTED, self._for_accepting.add(0, now))
        is_full = self._unsent + len(self._sent) >= most or self.held_bytes >= _MOST_BYTES
        self._refused += is_full
        return is_full

    def join(self, call: Call) -> None:
        self._calls.append(call)
        self._unsent += len(call.unsent)

    def leave(self, call: Call) -> None:
        if call.unsent:
            self._calls.remove(call)
            self._unsent -= len(call.unsent)
            call.unsent.clear()

    def ask(self, now: float) -> Asked:
        asked, most = Asked([], []), max(_FEWEST_SENT, self._for_sending.add(0, now))
        while self._calls and len(self._sent) < most and self._sent_bytes < _MOST_SENT_BYTES:
            call = self._calls.popleft()
            for _ in range(min(_SLICE, len(call.unsent))):
                (at, record), row = call.unsent.popleft(), next(self._rows)
                self._sent[row] = call, at, len(record)
                self._sent_bytes += len(record)
                asked.rows.append(row)
                asked.records.append(record)
            if call.unsent:
                self._calls.append(call)
        self._unsent -= len(asked.rows)
        return asked

    def hear(self, told: Told, now: float) -> None:
        self._for_accepting.add(len(told.rows), now)
        self._for_sending.add(len(told.rows), now)
        for row, outcome in zip(told.rows, told.outcomes, strict=True):
            call, at, nbytes = self._sent.pop(row)
            self._sent_bytes -= nbytes
            call.outcomes[at] = outcome
            call.left -= 1
            if not call.left:
                call.on_answer()

    def answered(self, seconds: float, now: float) -> None:
        self._answered += 1
        self._calls_lately.add(1, now)
        self._waits.append((now, seconds))

    def tally(self, now: float) -> Tally:
        waits = sorted(seconds for when, seconds in self._waits if now - when < _TALLY_SECONDS)
        median, p99 = (round(waits[int(q * len(waits))], 5) if waits else None for q in (0.5, 0.99))
        rate = self._calls_lately.add(0, now) / _TALLY_SECONDS
        return Tally(
            self._answered, self._refused, self._unsent + len(self._sent), rate, median, p99
        )
