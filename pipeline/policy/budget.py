"""How large a device's batches are, in padded cost, and how many run at once."""

import math

from msgspec import Struct
from msgspec.structs import replace

from pipeline.policy.climb import Climb, ClimbRules, capped, moved, observe, without_trial

UNLIMITED = 2**40
MOST_STREAMS = 4
_MOST_CPU_LANES = 64
_HEADROOM = 0.96
_FIRST_PATIENCE_SECONDS = 2.0
_LONGEST_PATIENCE_SECONDS = 16.0
_LONGEST_CALM_SECONDS = 0.05  # The most that one batch adds, as slow ones overflow at more cost.

# Quick batches grow unless that is worse, as each costs the host time that is not measured here.
# Slow ones shrink unless that is worse, as they hold memory and make the end of a run uneven.
_QUICK = ClimbRules(to_grow=0.97, to_shrink=1.05)
_EVEN = ClimbRules(to_grow=1.01, to_shrink=1.02)
_SLOW = ClimbRules(to_grow=1.03, to_shrink=0.995, most_turns=10)
_VERY_SLOW = ClimbRules(to_grow=1.05, to_shrink=0.98, most_turns=3)
_STREAMS = ClimbRules(to_grow=1.025, to_shrink=1.02, most_turns=8)


class Budget(Struct, frozen=True):
    climb: Climb
    overflow: int = UNLIMITED  # The smallest padded cost that ran out of memory.
    fits: int = 0  # The largest padded cost below that which did fit.
    calm: float = 0.0  # Seconds of work since the overflow.
    patience: float = _FIRST_PATIENCE_SECONDS  # After this much calm, that cost is tried again.


def first_batch_items(free_bytes: int) -> int:
    """Where the search starts. `free_bytes` is 0 on a CPU, whose best batches are small."""
    return min(256, max(8, 4 * free_bytes // 2**30))


def after_batch(
    budget: Budget, asked: int, real: int, padded: int, seconds: float, ceiling: int, on_gpu: bool
) -> Budget:
    """Account for a full batch. `ceiling` is what memory and `call_seconds` allow now."""
    calm = budget.calm + min(seconds, _LONGEST_CALM_SECONDS)
    budget = replace(budget, fits=max(budget.fits, padded), calm=calm)
    if padded >= budget.overflow:  # There is more room than there was.
        budget = Budget(budget.climb, fits=padded)
    doubted = budget.overflow < UNLIMITED and budget.calm > budget.patience
    rules = _rules(budget, seconds, on_gpu)

    def neighbour(best: int, upward: bool) -> int:
        if not upward:
            return max(1, best // (4 if seconds > 4 else 2))
        short_of_overflow = budget.overflow * 5 // 4 if doubted else (best + budget.overflow) // 2
        larger = min(2 * best, ceiling, short_of_overflow)
        # A slow batch that overflows wastes more than a small step could gain.
        worthwhile = 1.2 if rules in (_SLOW, _VERY_SLOW) else 1.03
        return larger if larger > worthwhile * best else best

    climb = budget.climb
    if rules is _VERY_SLOW and climb.bold and not climb.trial:
        climb = replace(climb, upward=False)  # A smaller batch is cheaper to try, and likelier.
    if doubted and not climb.trial and neighbour(climb.best, True) >= budget.overflow:
        climb = replace(climb, upward=True, rest=0.0)
        budget = replace(budget, calm=0.0, patience=min(_LONGEST_PATIENCE_SECONDS, 2 * calm))
    climb = observe(climb, asked, real, seconds, neighbour, rules)
    return replace(budget, climb=capped(climb, ceiling))


def _rules(budget: Budget, seconds: float, on_gpu: bool) -> ClimbRules:
    climb = budget.climb
    smaller = climb.of_best if climb.upward else climb.of_trial
    seconds = smaller.seconds / smaller.turns if smaller.turns else seconds
    quick, slow = (0.05, 0.2) if on_gpu else (0.005, 0.04)
    if budget.overflow < UNLIMITED:  # Steps are then too small to show their gain.
        quick = slow = 0.2
    if seconds > 1:
        return _VERY_SLOW
    if seconds >= slow:
        return _SLOW
    return _QUICK if seconds < quick else _EVEN


def after_overflow(budget: Budget, padded: int) -> Budget:
    """Account for a batch that ran out of memory."""
    fits = budget.fits
    if fits >= padded:  # This cost used to fit, so the device has less room than it had.
        fits = int(0.95 * padded) if budget.calm and padded > 0.9 * fits else 0
    climb = moved(budget.climb, min(budget.climb.best, max(fits, padded // 2)))
    if climb.best == budget.climb.best and padded >= budget.overflow:  # Nothing has changed.
        climb = replace(without_trial(budget.climb), rest=budget.climb.next_rest)
    return Budget(climb, min(budget.overflow, padded), fits, 0.0, budget.patience)


def is_tight(budget: Budget, ceiling: int) -> bool:
    """Whether memory holds the budget down, so that streams have to share it."""
    return 2 * budget.climb.best >= min(budget.overflow, ceiling)


def reason(budget: Budget, ceiling: int) -> str:
    if 2 * budget.climb.best >= budget.overflow:
        return "a larger batch ran out of memory"
    if is_tight(budget, ceiling):
        return "the device's free memory holds little more"
    return "the fastest of the sizes tried so far"


def shared_out(budget: Budget, lanes_before: int, lanes: int) -> Budget:
    """The budget at which another number of streams would use the same memory."""
    climb = moved(budget.climb, budget.climb.best * lanes_before // lanes)
    if budget.overflow == UNLIMITED:
        return Budget(climb)
    overflow, fits = (each * lanes_before // lanes for each in (budget.overflow, budget.fits))
    return replace(budget, climb=climb, overflow=overflow, fits=fits)


def memory_ceiling(room_bytes: float, bytes_per_cost: float, lanes: int) -> int:
    """The padded cost that fits. Each stream keeps its own peak, so each needs the room."""
    if bytes_per_cost <= 0:
        return UNLIMITED
    return max(1, int(min(UNLIMITED, _HEADROOM * room_bytes / (lanes * bytes_per_cost))))


def time_ceiling(padded: int, seconds: float, call_seconds: float) -> int:
    """The padded cost that stays well within the time allowed for one call."""
    return min(UNLIMITED, max(1, int(padded * call_seconds / 3 / max(seconds, 1e-6))))


def after_period(streams: Climb, count: int, work: float, seconds: float, most: int) -> Climb:
    """Account for a period in which `count` streams never waited for work."""

    def neighbour(best: int, upward: bool) -> int:
        return min(most, best + 1) if upward else max(1, best - 1)

    return capped(observe(streams, count, work, seconds, neighbour, _STREAMS), most)


def cpu_lanes(cores: int, thread_safe: bool) -> int:
    """Many lanes of few threads each beat one call on all cores, if the job is thread-safe."""
    if not thread_safe:
        return 1
    if cores <= _MOST_CPU_LANES:
        return cores
    counts = range(_MOST_CPU_LANES // 2, _MOST_CPU_LANES + 1)
    return max(counts, key=lambda lanes: lanes * math.pow(cores // lanes, 0.8))
