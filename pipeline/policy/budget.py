"""How large a device's batches are, in padded cost, and how many run at once."""

from msgspec import Struct
from msgspec.structs import replace

from pipeline.policy.climb import Climb, capped, observe

UNLIMITED = 2**40
MOST_STREAMS = 4
_MOST_CPU_LANES = 8  # Beyond this, lanes mostly wait for the interpreter lock.
_HEADROOM = 0.85
_FIRST_PATIENCE = 64
_LONGEST_PATIENCE = 512


class Budget(Struct, frozen=True):
    climb: Climb
    overflow: int = UNLIMITED  # The smallest padded cost that ran out of memory.
    fits: int = 0  # The largest below it that did not.
    calm: int = 0  # Batches since then.
    patience: int = _FIRST_PATIENCE  # Calm batches after which the overflow is doubted.


def first_batch_items(free_bytes: int) -> int:
    """Where the search starts. `free_bytes` is 0 on a CPU, whose best batches are small."""
    return min(256, max(8, 4 * free_bytes // 2**30))


def after_batch(
    budget: Budget, asked: int, real: int, padded: int, seconds: float, ceiling: int, on_gpu: bool
) -> Budget:
    """Account for a full batch. `ceiling` is what memory and `call_seconds` allow now."""
    budget = replace(budget, fits=max(budget.fits, padded), calm=budget.calm + 1)
    if budget.overflow < UNLIMITED and (budget.calm > budget.patience or padded >= budget.overflow):
        longer = min(_LONGEST_PATIENCE, 2 * budget.patience)
        budget = Budget(Climb(budget.climb.best), fits=budget.fits, patience=longer)

    def neighbour(best: int, upward: bool) -> int:
        if not upward:
            return max(1, best // 2)
        larger = min(2 * best, ceiling, (best + budget.overflow) // 2)
        return larger if larger > 1.05 * best else best

    # Where larger is no worse it is kept on a GPU, as it leaves the host more time per launch.
    eager = budget.overflow < UNLIMITED or (on_gpu and seconds < 0.1)
    climb = observe(budget.climb, asked, real, seconds, neighbour, 0.97 if eager else 1.02)
    return replace(budget, climb=capped(climb, ceiling))


def after_overflow(budget: Budget, padded: int) -> Budget:
    """Account for a batch that ran out of memory."""
    fits = budget.fits if budget.fits < padded else 0  # Else the device has less room than it had.
    best = max(1, min(budget.climb.best, max(fits, padded // 2)))
    return Budget(Climb(best), min(budget.overflow, padded), fits, 0, budget.patience)


def memory_ceiling(room_bytes: float, bytes_per_cost: float, lanes: int) -> int:
    """The padded cost that fits. Each stream keeps its own peak, so each needs the room."""
    if bytes_per_cost <= 0:
        return UNLIMITED
    return max(1, int(_HEADROOM * room_bytes / (lanes * bytes_per_cost)))


def time_ceiling(padded: int, seconds: float, call_seconds: float) -> int:
    """The padded cost that stays well within the time allowed for one call."""
    return min(UNLIMITED, max(1, int(padded * call_seconds / 3 / max(seconds, 1e-6))))


def after_period(streams: Climb, count: int, work: float, seconds: float, most: int) -> Climb:
    """Account for a period in which `count` streams never waited for work."""

    def neighbour(best: int, upward: bool) -> int:
        return min(most, best + 1) if upward else max(1, best - 1)

    return capped(observe(streams, count, work, seconds, neighbour, 1.04, 1.02), most)


def cpu_lanes(cores: int, thread_safe: bool) -> int:
    """Narrow lanes beat one wide call, where the job allows them."""
    return min(cores, _MOST_CPU_LANES) if thread_safe else 1
