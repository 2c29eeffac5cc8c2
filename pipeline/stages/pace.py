"""A consumer's running account: batch size, streams and appetite. The policies decide."""

from msgspec.structs import replace

from pipeline.core.messages import Role
from pipeline.policy import batching, budget
from pipeline.policy.batching import Batch, Entry
from pipeline.policy.climb import Climb, capped

_PERIOD_SECONDS = 1.0
_UNBATCHED_ITEMS = 8


class Pace:
    def __init__(self, role: Role, one_at_a_time: bool, now: float) -> None:
        device = role.settings.device
        self._role, self._on_gpu = role, bool(role.device and role.device.uuid)
        self._mixed = "length" in role.info.hooks
        fixed = _UNBATCHED_ITEMS if one_at_a_time else 0
        self.fixed_items = device.batch_size if isinstance(device.batch_size, int) else fixed
        self._fixed_streams = device.streams if isinstance(device.streams, int) else 0
        self.cores = role.cores
        self._budget: budget.Budget | None = None
        self._streams = Climb(2)
        self._mean_length = 1.0
        self._memory_ceiling = budget.UNLIMITED
        self._bytes_per_cost = 0.0
        self._measured_cost = 0
        self._items = self._item_seconds = 0.0
        self._period_start, self._period_work = now, 0
        self.batch_items = 0.0

    @property
    def lanes(self) -> int:
        if self._fixed_streams:
            return self._fixed_streams
        if self._on_gpu:
            return self._streams.size
        return budget.cpu_lanes(self.cores, self._role.info.thread_safe)

    @property
    def threads(self) -> int:
        """For each lane's libraries."""
        at_once = self.lanes if self._role.info.thread_safe else 1
        return 1 if self._on_gpu else max(1, self.cores // at_once)

    @property
    def budget(self) -> int:
        return self.fixed_items or (self._budget.climb.size if self._budget else 1)

    @property
    def span(self) -> int:
        return batching.sorting_span(self._planned_items, self._rate, self._mixed)

    @property
    def appetite(self) -> int:
        return batching.appetite(self._planned_items, self.span, self.lanes, self._rate)

    @property
    def _planned_items(self) -> float:
        if self.fixed_items or not self._budget:
            return self.fixed_items or self._role.first_batch
        return max(1, self._budget.climb.best, self._budget.climb.trial) / self._mean_length + 0.5

    @property
    def _rate(self) -> float:
        return self.lanes * self._items / self._item_seconds if self._item_seconds else 0.0

    def arrived(self, entries: list[Entry]) -> None:
        if self._mixed:
            mean = sum(entry[0] for entry in entries) / len(entries)
            weight = len(entries) / (len(entries) + 64) if self._budget else 1.0
            self._mean_length += weight * (mean - self._mean_length)
        if not self._budget:
            self._budget = budget.Budget(
                Climb(max(1, round(self._role.first_batch * self._mean_length)))
            )

    def needs_measuring(self, batch: Batch) -> bool:
        """Peak memory is counted per device, so a batch of a new size is measured on its own."""
        return self._on_gpu and batch.padded > 1.5 * self._measured_cost

    def measured(self, padded: int, peak_bytes: int) -> None:
        self._measured_cost, self._bytes_per_cost = padded, peak_bytes / padded

    def room_is(self, room_bytes: float) -> None:
        if self._budget and room_bytes != float("inf"):
            self._memory_ceiling = budget.memory_ceiling(
                room_bytes, self._bytes_per_cost, self.lanes
            )
            climb = capped(self._budget.climb, self._memory_ceiling)
            self._budget = replace(self._budget, climb=climb)

    def overflowed(self, batch: Batch) -> None:
        if self._budget:
            self._budget = budget.after_overflow(self._budget, batch.padded)

    def starved(self, now: float) -> None:
        self._period_start, self._period_work = now, 0

    def finished(self, batch: Batch, asked: int, seconds: float, now: float) -> None:
        count, real, padded = len(batch.entries), batch.real, batch.padded
        self._items, self._item_seconds = (
            0.8 * self._items + count,
            0.8 * self._item_seconds + seconds,
        )
        self.batch_items += (count - self.batch_items) * (0.2 if self.batch_items else 1)
        if batch.full and self._budget and not self.fixed_items and not self._streams.trial:
            in_time = budget.time_ceiling(padded, seconds, self._role.settings.limits.call_seconds)
            ceiling = min(in_time, self._memory_ceiling)
            self._budget = budget.after_batch(
                self._budget, asked, real, padded, seconds, ceiling, self._on_gpu
            )
        self._period_work += real
        elapsed = now - self._period_start
        if self._on_gpu and not self._fixed_streams and elapsed > max(_PERIOD_SECONDS, 4 * seconds):
            if self._streams.trial or not (self._budget and self._budget.climb.trial):
                most = budget.MOST_STREAMS if self._role.info.thread_safe else 2
                self._streams = budget.after_period(
                    self._streams, self.lanes, self._period_work, elapsed, most
                )
            self.starved(now)
