"""Which worker gives way when memory runs short."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Footprint(NamedTuple):
    now: int
    at_start: int
    when_warm: int  # After its first chunk, so that what it loads lazily is no leak.


def relieve(
    workers: Sequence[Footprint], other_bytes: int, limit: int
) -> tuple[int, Literal["recycle", "kill"]] | None:
    """The index of the worker to replace, if any. To recycle it is to let it finish its work."""
    if not workers:
        return None
    total = other_bytes + sum(worker.now for worker in workers)
    numbers = range(len(workers))
    grown = max(numbers, key=lambda n: workers[n].now - workers[n].at_start)
    if total > limit and workers[grown].now - workers[grown].at_start > limit / 4:
        return grown, "kill"
    leaky = max(numbers, key=lambda n: workers[n].now - workers[n].when_warm)
    leaked = workers[leaky].now - workers[leaky].when_warm
    crowded = total > 0.7 * limit and leaked > limit / (8 * len(workers))
    return (leaky, "recycle") if crowded or leaked > limit / 4 else None
