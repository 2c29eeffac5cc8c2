"""Finds the size at which work goes fastest, using real work as the probe.

The best size so far and a neighbour take turns. Turns that follow each other see like items and
a like machine, so the comparison survives mixed lengths and busy cores. A trial ends as soon as
the difference stands out from the noise: after one turn each if it is large.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

_LONGEST_TURN_SECONDS = 0.5  # A slower turn counts as this much, so that a rest spans several.
# A trial must lead by this many standard errors at its first turn, falling to none at its last.
_CERTAINTY = 2.5
_CERTAINTY_UPHILL = 1.25  # It is added in one direction, so that noise cannot swing a size about.
_CLEAR_GAIN = 0.15
_GAIN_PER_TURNABOUT = 0.025
_FIRST_REST_SECONDS = 0.1
_LONGEST_REST_SECONDS = 4.0
_REST_PER_SECOND_LOST = 60


class ClimbRules(NamedTuple):
    """The factors by which a larger and a smaller size must be faster, to be adopted.

    The direction with the higher factor is "uphill", and also needs more certainty.
    """

    to_grow: float
    to_shrink: float
    most_turns: int = 24  # For each size. A long trial costs little, as both are about as fast.


class Measurements(Struct, frozen=True):
    """Sums of the logarithms of the turns' rates, which one stalled turn cannot swamp."""

    turns: int = 0
    total: float = 0.0
    squares: float = 0.0
    seconds: float = 0.0

    def plus(self, work: float, seconds: float) -> "Measurements":
        rate = math.log(work / max(seconds, 1e-9))
        return Measurements(
            self.turns + 1, self.total + rate, self.squares + rate**2, self.seconds + seconds
        )

    @property
    def mean(self) -> float:
        return self.total / self.turns

    @property
    def scatter(self) -> float:
        return max(0.0, self.squares - self.total * self.mean)


class Climb(Struct, frozen=True):
    best: int
    trial: int = 0  # The size on trial, or 0 between trials.
    of_best: Measurements = Measurements()
    of_trial: Measurements = Measurements()
    upward: bool = True
    rest: float = 0.0  # Seconds of work until the next trial.
    next_rest: float = _FIRST_REST_SECONDS
    bold: bool = True  # Until it first meets a close call, a large gain is taken on trust.
    rose: bool = True  # Whether the best size last moved upward.
    turnabouts: float = 0.0  # Recent changes of direction. Each makes the next one harder.
    variance: float = 0.08**2  # The variance of one turn, as the last trial found it.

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
    rules: ClimbRules,
) -> Climb:
    """Account for one turn at `size`. `neighbour(best, upward)` gives the size to try next."""
    if not climb.trial:
        if climb.rest > 0:
            return replace(climb, rest=climb.rest - min(seconds, _LONGEST_TURN_SECONDS))
        for upward in (climb.upward, not climb.upward):
            if (trial := neighbour(climb.best, upward)) != climb.best:
                return replace(climb, trial=trial, upward=upward)
        return climb
    if size == climb.best:
        climb = replace(climb, of_best=climb.of_best.plus(work, seconds))
    elif size == climb.trial:
        climb = replace(climb, of_trial=climb.of_trial.plus(work, seconds))
    best, tried = climb.of_best, climb.of_trial
    if not (turns := min(best.turns, tried.turns)):
        return climb

    # The earlier variance counts as two turns' worth.
    variance = (2 * climb.variance + best.scatter + tried.scatter) / (best.turns + tried.turns)
    error = math.sqrt(variance * (1 / best.turns + 1 / tried.turns))
    gain = tried.mean - best.mean
    needed = rules.to_grow if climb.upward else rules.to_shrink
    uphill = needed > min(rules.to_grow, rules.to_shrink)
    turnabout = climb.upward != climb.rose
    lead = gain - math.log(needed)
    if turnabout:
        lead -= climb.turnabouts * _GAIN_PER_TURNABOUT
    doubt = error * _CERTAINTY * max(0.0, 1 - turns / rules.most_turns)
    if climb.bold and climb.upward and gain > _CLEAR_GAIN:
        trial = neighbour(climb.trial, True)
        return Climb(climb.trial, trial if trial != climb.trial else 0, variance=climb.variance)
    lead_to_win = doubt + error * _CERTAINTY_UPHILL if uphill else doubt
    if lead > lead_to_win and (climb.upward or turns > 1):
        trial = neighbour(climb.trial, climb.upward)
        trial = trial if trial != climb.trial else 0
        won = Climb(climb.trial, trial, bold=False, variance=variance)
        won = replace(won, upward=climb.upward, rose=climb.upward)
        if gain - 2 * error > _CLEAR_GAIN:
            return won
        turnabouts = min(3, climb.turnabouts + turnabout)
        return replace(won, turnabouts=turnabouts, next_rest=climb.next_rest)
    if turns >= rules.most_turns or (lead < -doubt and (turns > 1 or not climb.upward)):
        lost = tried.seconds * (1 - math.exp(min(0.0, gain)))
        return replace(
            without_trial(climb),
            bold=False,
            upward=not climb.upward,
            turnabouts=0.85 * climb.turnabouts,
            rest=max(climb.next_rest, min(_REST_PER_SECOND_LOST * lost, 16 * climb.next_rest)),
            next_rest=min(_LONGEST_REST_SECONDS, 2 * climb.next_rest),
            variance=variance,
        )
    return climb


def moved(climb: Climb, best: int) -> Climb:
    """Search afresh from a size, as what was learnt no longer holds."""
    return Climb(max(1, best), bold=False, variance=climb.variance)


def capped(climb: Climb, ceiling: int) -> Climb:
    """Bring the best size and the trial under a limit that has just been learnt."""
    if max(climb.best, climb.trial) <= max(1, ceiling):
        return climb
    return replace(without_trial(climb), best=max(1, min(climb.best, ceiling)))


def without_trial(climb: Climb) -> Climb:
    return replace(climb, trial=0, of_best=Measurements(), of_trial=Measurements())
