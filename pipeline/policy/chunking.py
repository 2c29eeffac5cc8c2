"""How many records travel together, and how much may wait between two stages."""

from collections.abc import Mapping

from msgspec import Struct

from pipeline.protocol.stages import TRAITS, Stage

MOST_RECORDS = 4096
_CHUNK_BYTES = 24 * 2**20
_UNMEASURED_RECORDS = 64
_SHORTEST_SECONDS = 0.03


class Cost(Struct, frozen=True):
    """Recent sums for one stage; older chunks count for less."""

    records: float = 0.0
    seconds: float = 0.0
    nbytes: float = 0.0
    largest: int = 0
    quickest_call: float = float("inf")

    @property
    def tasks_are_quick(self) -> bool:
        return self.records > 0 and self.seconds < 1.0

    def plus(self, records: int, seconds: float, nbytes: int) -> "Cost":
        keep = 0.7
        return Cost(
            keep * self.records + records,
            keep * self.seconds + seconds,
            keep * self.nbytes + nbytes,
            max(self.largest, records),
            min(self.quickest_call, seconds),
        )


def chunk_records(costs: Mapping[Stage, Cost], left: int, workers: int, call_seconds: float) -> int:
    """The size of the next chunk, given that `left` records have yet to be preprocessed."""
    first = costs[Stage.PREPROCESS]
    # Chunks shrink toward the end, so that the workers finish together.
    share = max(
        8, left / (2 * workers), _SHORTEST_SECONDS * first.records / max(first.seconds, 1e-9)
    )
    size = min(MOST_RECORDS, 8 * first.largest, share)
    for stage, cost in costs.items():
        if not cost.records:
            # Chunks stay small until a stage is measured. infer cuts its own batches anyway.
            size = min(size, _UNMEASURED_RECORDS * (8 if stage is Stage.INFER else 1))
            continue
        seconds = TRAITS[stage].target_seconds
        if TRAITS[stage].threaded:  # Much of a call may be latency, whatever its size.
            seconds = max(seconds, 4 * cost.quickest_call)
        seconds = min(seconds, call_seconds / 4)
        size = min(
            size,
            seconds * cost.records / max(cost.seconds, 1e-9),
            _CHUNK_BYTES * cost.records / max(cost.nbytes, 1),
        )
    return max(1, int(size))


def queue_fill(chunks: int, items: int, nbytes: int, slots: int, memory_bytes: int) -> float:
    """How full the queue is in front of a stage that works on `slots` at once. 1 is full."""
    large_chunks = 1 + slots // 4
    return max(
        chunks / (8 + slots),
        items / ((2 + large_chunks) * MOST_RECORDS),
        nbytes / min(memory_bytes // 16, large_chunks * _CHUNK_BYTES),
    )
