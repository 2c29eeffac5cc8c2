"""Finds the limit past which a server's throughput stops growing."""

from typing import NamedTuple

FIRST_CALLS = 16
_FIRST_FACTOR, _LATER_FACTOR, _DOWN_FACTOR = 8.0, 2.0, 0.7
_SHORTEST_ROUND_SECONDS = 0.2
_FEWEST_IN_A_LATER_ROUND = 24
_ROUNDS_BETWEEN_TRIALS = 3


class _Round(NamedTuple):
    limit: float
    rate: float
    seconds: float


class Trials:
    """A round lasts until as many calls have ended as may run at once."""

    def __init__(self, now: float, most: int, call_seconds: float) -> None:
        self._most, self._call_seconds = most, call_seconds
        self.factor = _FIRST_FACTOR
        self._before: _Round | None = None  # The round that the one on trial is compared with.
        self._rounds_to_wait = 0
        self._next_is_down = False
        self.begin_round(now)

    @property
    def is_climbing(self) -> bool:
        return self.factor == _FIRST_FACTOR

    def begin_round(self, now: float) -> None:
        self._began, self._count = now, 0

    def give_up(self) -> None:
        """A refusal has said more than any trial would."""
        self.factor, self._before = _LATER_FACTOR, None
        self._rounds_to_wait, self._next_is_down = 0, False

    def after_call(self, limit: float, now: float) -> float | None:
        """Returns the limit for the next round, if this call has ended one."""
        self._count += 1
        seconds, before = now - self._began, self._before
        is_whole = self._count >= max(
            int(limit), 0 if self.is_climbing else _FEWEST_IN_A_LATER_ROUND
        )
        is_overdue = before is not None and seconds > 3 * before.seconds
        if seconds < _SHORTEST_ROUND_SECONDS or not (is_whole or is_overdue):
            return None
        ended, self._before = _Round(limit, self._count / seconds, seconds), None
        self.begin_round(now)
        if before is None or _is_better(ended, before):
            return self._next_trial(ended)
        was_climbing, self.factor = self.is_climbing, _LATER_FACTOR
        self._rounds_to_wait, self._next_is_down = _ROUNDS_BETWEEN_TRIALS, limit > before.limit
        # After a wide step the server's capacity lies somewhere between, as the gain shows.
        enough = 2 * before.limit * max(1.0, ended.rate / before.rate)
        return min(limit, enough) if was_climbing else before.limit

    def _next_trial(self, ended: _Round) -> float:
        # Even if every further call only queues, it must be answered well within its time limit.
        ceiling = max(1.0, min(self._most, ended.rate * self._call_seconds / 4))
        self._rounds_to_wait -= 1
        if self._rounds_to_wait >= 0 or ended.limit > ceiling:
            return min(ended.limit, ceiling)
        if self._next_is_down and ended.limit > FIRST_CALLS:
            self._before = ended
            return _DOWN_FACTOR * ended.limit
        self._next_is_down = False
        self._before = ended if ended.limit < ceiling else None
        return min(ceiling, self.factor * ended.limit)


def _is_better(trial: _Round, before: _Round) -> bool:
    """Too many calls only wait, while too few waste the server, so it leans to more."""
    gain, step = trial.rate / before.rate, trial.limit / before.limit
    if step < 1:
        return gain > 0.98
    return bool(gain > step ** (0.5 if step > _LATER_FACTOR else 0.1))
