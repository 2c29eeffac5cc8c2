"""Says when the next call may start."""

import math
from collections import deque
from typing import NamedTuple

from pipeline.policy.concurrency.pacing import Pacing
from pipeline.policy.concurrency.trials import FIRST_CALLS, Trials
from pipeline.protocol.messages import Bound

MOST_CALLS = 4096
_RAMP_PER_SECOND = 8.0  # A higher limit is approached, so that a refusal can stop it halfway.
_SUCCESSES_A_PROBE, _SECONDS_A_PROBE = 40, 10.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 2.0
_OUTAGE_SECONDS = 1.5
_PEERS_FOR_A_SIGN, _SIGN_SECONDS, _SIGNS_OF_A_CAP = 3, 10.0, 4
_RECENT_SECONDS, _FEW_STARTS = 1.0, 16

REASONS = {
    Bound.UNKNOWN: "more calls at once have been faster so far",
    Bound.THROUGHPUT: "the server answers no faster with more calls at once",
    Bound.REFUSALS: "the server refuses more calls at once",
    Bound.RATE: "the server refuses calls that come faster",
    Bound.CALLS_AT_ONCE: "limits.calls_at_once allows no more",
    Bound.CALLS_PER_MINUTE: "limits.calls_per_minute allows no more",
}


class Ticket(NamedTuple):
    number: int
    started_at: float
    company: int  # The calls in flight, this one included.
    peers: int = 0  # How many of the calls just before it started in at least as much company.


class Limiter:
    def __init__(
        self, now: float, most: int | None, per_minute: float | None, call_seconds: float
    ) -> None:
        self._most, self._set_rate = most or MOST_CALLS, per_minute / 60 if per_minute else math.inf
        self._trials = Trials(now, self._most, call_seconds)
        self._pacing: Pacing | None = None
        self._target = float(min(FIRST_CALLS, self._most))
        self.limit = min(4.0, self._target)
        self.in_flight = self.refusals = self._started = 0
        self._ramped_at = self._next_start_at = now
        self._latency = 0.0  # A running mean.
        self._starts: deque[float] = deque()  # Of the latest calls that were not refused.
        # What is known since the latest refusal:
        self._refusal = Ticket(-1, -math.inf, 0)
        self._refusing_since: float | None = None  # If no call has been accepted after it.
        self._pause = self._highest_rate = 0.0
        self._successes = self._most_company = 0
        self._limit_before = self.limit
        self._companies: deque[int] = deque(maxlen=32)
        self._sign_of_a_rate_at, self._signs_of_a_cap = -math.inf, 0

    @property
    def bound(self) -> Bound:
        if self._pacing and self._pacing.rate < self._set_rate:
            return Bound.RATE
        if self._set_rate * self._latency < self.limit:
            return Bound.CALLS_PER_MINUTE
        if self.limit >= self._most:
            return Bound.CALLS_AT_ONCE
        if self._is_near_a_cap:
            return Bound.REFUSALS
        return Bound.UNKNOWN if self._trials.is_climbing else Bound.THROUGHPUT

    @property
    def planned(self) -> int:
        """How many calls there may soon be at once."""
        return math.ceil(min(self._most, self._target * self._trials.factor))

    def seconds_until_start(self, now: float) -> float:
        """0 if a call may start now. It is infinite if one must end first."""
        if is_ramping := self.limit < self._target:
            growth = math.exp(_RAMP_PER_SECOND * min(now - self._ramped_at, 0.05))
            self.limit = min(self._target, self.limit * growth)
            self._trials.begin_round(now)
        self._ramped_at = now
        if self.in_flight >= int(self.limit):
            return 0.01 if is_ramping else math.inf
        return max(0.0, self._next_start_at - now)

    def start(self, now: float) -> Ticket:
        self.in_flight += 1
        self._started += 1
        self._starts.append(now)
        while self._starts[0] < now - self._recent_seconds(len(self._starts)):
            self._starts.popleft()
        gap = 1 / min(self._set_rate, self._pacing.rate if self._pacing else math.inf)
        self._next_start_at = max(self._next_start_at, now - 0.02) + gap  # Timers are late.
        peers = sum(map(self.in_flight.__le__, self._companies))
        self._companies.append(self.in_flight)
        return Ticket(self._started, now, self.in_flight, peers)

    def starved(self, now: float) -> None:
        """There is room for a call and no work, so this round says nothing of the server."""
        self._trials.begin_round(now)

    def answered(self, ticket: Ticket, now: float) -> None:
        """With a result, or with an error about its record."""
        was_full = self.in_flight >= int(self.limit)
        self.in_flight -= 1
        self._latency += (now - ticket.started_at - self._latency) * (0.05 if self._latency else 1)
        self._successes += 1
        if ticket.number > self._refusal.number:
            self._most_company = max(self._most_company, ticket.company)
            self._end_refusals(ticket, now)
        if self._pacing:
            self._follow_pace(self._pacing, now)
        elif self._is_near_a_cap:
            self._probe_the_cap(was_full, now)
        elif self.in_flight >= self.limit:  # The limit has been lowered, and has yet to show.
            self._trials.begin_round(now)
        elif (limit := self._trials.after_call(self.limit, now)) is not None:
            self.limit, self._target = min(self.limit, limit), limit

    def abandoned(self) -> None:
        """A call has ended in a way that says nothing of the server's limits."""
        self.in_flight -= 1

    def refused(self, ticket: Ticket, now: float) -> None:
        self.in_flight -= 1
        self.refusals += 1
        if self._starts:
            self._starts.pop()
        if ticket.number > self._refusal.number + 1:  # The call before it was accepted.
            self._weigh_the_cause(ticket, now)
            self._refusing_since, self._pause, self._limit_before = now, 0.0, self.limit
        if self._pause or self._pacing or not self.in_flight:
            if ticket.started_at >= self._next_start_at - 1 / self._rate:
                self._pause = min(_LONGEST_PAUSE_SECONDS, 1.5 * self._pause + _FIRST_PAUSE_SECONDS)
            self._next_start_at = max(self._next_start_at, now + self._pause - _FIRST_PAUSE_SECONDS)
        if self._pacing is None:
            self.limit = self._target = max(1.0, min(self.limit, self.in_flight))
        self._refusal = ticket._replace(number=max(ticket.number, self._refusal.number))
        self._successes = 0
        self._companies.clear()
        self._trials.give_up()

    @property
    def _rate(self) -> float:
        return self._pacing.rate if self._pacing else math.inf

    @property
    def _accepted(self) -> int:
        return self._started - self.refusals

    @property
    def _is_near_a_cap(self) -> bool:
        return self.limit < 4 * self._refusal.company

    def _recent_seconds(self, count: int) -> float:
        """A low rate is measured over a longer time, or a single burst would double it."""
        return max(self._latency, _RECENT_SECONDS if count > _FEW_STARTS else _SIGN_SECONDS)

    def _end_refusals(self, ticket: Ticket, now: float) -> None:
        since, self._refusing_since = self._refusing_since, None
        if since is not None and ticket.started_at - since > _OUTAGE_SECONDS and self._pause:
            self._target = max(self._target, self._limit_before)
            if self._pacing:
                self._pacing.resume(self._accepted, now)

    def _weigh_the_cause(self, ticket: Ticket, now: float) -> None:
        """Under a cap, no call is refused in the company in which others were just accepted."""
        is_sign = ticket.peers >= min(_PEERS_FOR_A_SIGN, 1 + ticket.company // 8)
        # Nor do refusals go on while the calls in flight become far fewer.
        is_sign |= self._pacing is None and 0 < self._refusal.company < 0.8 * self._limit_before
        self._signs_of_a_cap = 0 if ticket.peers else self._signs_of_a_cap + 1
        self._most_company = 0
        span = max(_RECENT_SECONDS, self._latency, now - self._starts[0] if self._starts else 0)
        rate = (1 + len(self._starts)) / span
        self._highest_rate = max(rate, self._highest_rate if is_sign else 0.9 * self._highest_rate)
        if self._pacing and self._signs_of_a_cap < _SIGNS_OF_A_CAP:
            self._pacing.refused(self._accepted, now)
        elif is_sign and now - self._sign_of_a_rate_at < _SIGN_SECONDS:  # One may be a lowered cap.
            self._pacing = Pacing(self._highest_rate, self._accepted, now)
            self._follow_pace(self._pacing, now)
        else:
            self._pacing = None
        self._sign_of_a_rate_at = now if is_sign else self._sign_of_a_rate_at

    def _follow_pace(self, pacing: Pacing, now: float) -> None:
        if self._next_start_at > now - 0.1:  # Otherwise it is not the rate that holds calls back.
            pacing.grow(self._accepted, now)
        self.limit = self._target = min(self._most, 4 + 3 * pacing.rate * self._latency)

    def _probe_the_cap(self, was_full: bool, now: float) -> None:
        if not was_full or self.limit < self._target:
            return
        if self._most_company >= self._refusal.company:  # The cap has risen.
            self.limit = self._target = min(self._most, self.limit + 2)
        elif (
            self._successes >= _SUCCESSES_A_PROBE
            or now - self._refusal.started_at > _SECONDS_A_PROBE
        ):
            self.limit = self._target = min(self._most, self.limit + 1)
            self._successes = 0
        self._trials.begin_round(now)
