"""Finds the size at which work goes fastest, using real work as the probe.

The best size so far and a neighbour take turns. Turns that follow each other see like items and
a like machine, so the comparison survives mixed lengths and busy cores.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

_TURNS = 5  # Each, before a close call is decided.
_CLEAR_GAIN = 1.2
_FIRST_REST = 16
_LONGEST_REST = 256


class Tally(Struct, frozen=True):
    work: float = 0.0
    seconds: float = 0.0
    turns: int = 0

    def plus(self, work: float, seconds: float) -> "Tally":
        return Tally(self.work + work, self.seconds + seconds, self.turns + 1)

    @property
    def rate(self) -> float:
        return self.work / max(self.seconds, 1e-9)


class Climb(Struct, frozen=True):
    best: int
    trial: int = 0  # 0 while resting.
    of_best: Tally = Tally()
    of_trial: Tally = Tally()
    upward: bool = True
    rest: int = 0  # Turns until the next trial.
    next_rest: int = _FIRST_REST

    @property
    def size(self) -> int:
        """The size to use next."""
        return self.trial if self.trial and self.of_trial.turns < self.of_best.turns else self.best


def observe(
    climb: Climb,
    size: int,
    work: float,
    seconds: float,
    neighbour: Callable[[int, bool], int],
    gain_to_grow: float = 1.02,
    gain_to_shrink: float = 1.05,
) -> Climb:
    """Account for one turn at `size`. `neighbour(best, upward)` gives the size to try next."""
    if not climb.trial:
        if climb.rest > 0:
            return replace(climb, rest=climb.rest - 1)
        trial = neighbour(climb.best, climb.upward)
        return _turn_back(climb) if trial == climb.best else replace(climb, trial=trial)
    if size == climb.best:
        climb = replace(climb, of_best=climb.of_best.plus(work, seconds))
    elif size == climb.trial:
        climb = replace(climb, of_trial=climb.of_trial.plus(work, seconds))
    turns = min(climb.of_best.turns, climb.of_trial.turns)
    if not turns:
        return climb
    gain = climb.of_trial.rate / climb.of_best.rate
    clear = gain > _CLEAR_GAIN if climb.upward else gain > _CLEAR_GAIN and turns > 1
    hopeless = turns > 1 and gain < 1 / _CLEAR_GAIN
    if clear or (turns >= _TURNS and gain >= (gain_to_grow if climb.upward else gain_to_shrink)):
        trial = neighbour(climb.trial, climb.upward)
        return Climb(climb.trial, trial if trial != climb.trial else 0, upward=climb.upward)
    return _turn_back(climb) if hopeless or turns >= _TURNS else climb


def capped(climb: Climb, ceiling: int) -> Climb:
    """Bring the best size and the trial under a limit that has just been learnt."""
    ceiling = max(1, ceiling)
    if max(climb.best, climb.trial) <= ceiling:
        return climb
    return Climb(min(climb.best, ceiling))


def _turn_back(climb: Climb) -> Climb:
    longer = min(_LONGEST_REST, climb.next_rest * 2)
    return Climb(climb.best, upward=not climb.upward, rest=climb.next_rest, next_rest=longer)
