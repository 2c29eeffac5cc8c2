"""A consumer's account of its batch size, streams and read-ahead. The policies decide."""

from collections import deque
from statistics import fmean

from msgspec.structs import replace

from pipeline.policy import batching
from pipeline.policy import budget as policy
from pipeline.policy.batching import Batch, Entry
from pipeline.policy.climb import Climb, capped, moved, without_trial
from pipeline.protocol.messages import Choice, Role

_PERIOD_SECONDS = 0.4
_STALE_SECONDS = 1.5
_UNBATCHED_ITEMS = 8
_LEAN_SPAN = 4096  # The built-in networks sort within a batch, so more would only hold memory.


class Pace:
    def __init__(self, role: Role, one_at_a_time: bool, now: float) -> None:
        device = role.settings.device
        self._role, self._on_gpu = role, bool(role.device and role.device.uuid)
        self.is_mixed = "length" in role.info.hooks
        self.one_at_a_time = one_at_a_time
        self._set_items = device.batch_size if isinstance(device.batch_size, int) else 0
        self._fixed_streams = device.streams if isinstance(device.streams, int) else 0
        self.cores = role.cores
        self._budget: policy.Budget | None = None
        self._streams = Climb(2, bold=False)
        self._mean_length = 1.0
        self._room_bytes = float("inf")
        self._bytes_per_cost = 0.0
        self._measured_cost = 0
        self._items = self._item_seconds = 0.0
        self._period_start, self._period_work = now, 0
        # When each recent batch finished, with its budget and the number of lanes.
        self._finishes: deque[tuple[float, int, int]] = deque(maxlen=128)
        self._rounds: dict[int, list[tuple[int, float]]] = {}  # By budget: work and seconds.
        self._streams_reviewed_at = now
        self.batch_items = 0.0

    @property
    def fixed_items(self) -> int:
        return self._set_items or (_UNBATCHED_ITEMS if self.one_at_a_time else 0)

    @property
    def lanes(self) -> int:
        if self._fixed_streams:
            return self._fixed_streams
        if self._on_gpu:
            return self._streams.size
        return policy.cpu_lanes(self.cores, self._role.info.thread_safe)

    @property
    def threads(self) -> int:
        """How many threads the libraries may use in each lane."""
        at_once = self.lanes if self._role.info.thread_safe else 1
        return 1 if self._on_gpu else max(1, self.cores // at_once)

    @property
    def budget(self) -> int:
        if self.fixed_items or not self._budget:
            return self.fixed_items or 1
        if self._streams.trial and self._is_tight:
            return max(1, self._budget.climb.best * self._streams.best // self.lanes)
        return self._budget.climb.size

    @property
    def span(self) -> int:
        items = self._planned_items
        span = batching.sorting_span(items, self._rate, self.is_mixed)
        return min(span, max(round(items), _LEAN_SPAN)) if self._role.info.lean else span

    @property
    def items_to_hold(self) -> int:
        return batching.items_to_hold(self._planned_items, self.span, self.lanes, self._rate)

    @property
    def choices(self) -> list[Choice]:
        """The best sizes so far, with their reasons. A size on trial is not among them."""
        if self._fixed_streams:
            streams = self.lanes, "set by device.streams"
        elif self._on_gpu:
            streams = self._streams.best, "so that copies overlap the model, as many as is fastest"
        elif self._role.info.thread_safe:
            streams = self.lanes, "one for each spare core"
        else:
            streams = self.lanes, "infer is not thread_safe"
        if self._set_items:
            batch = self._set_items, "set by device.batch_size"
        elif self.one_at_a_time:
            batch = _UNBATCHED_ITEMS, "one call a record"
        elif self._budget:
            items = max(1, round(self._budget.climb.best / self._mean_length))
            batch = items, policy.reason(self._budget, self._memory_ceiling)
        else:
            return []
        return [Choice("batch size", *batch), Choice("streams", *streams)]

    @property
    def _planned_items(self) -> float:
        if self.fixed_items or not self._budget:
            return self.fixed_items or self._role.first_batch
        return max(1, self._budget.climb.best, self._budget.climb.trial) / self._mean_length + 0.5

    @property
    def _rate(self) -> float:
        return self.lanes * self._items / self._item_seconds if self._item_seconds else 0.0

    @property
    def _memory_ceiling(self) -> int:
        lanes = self._fixed_streams or self._streams.best
        ceiling = policy.memory_ceiling(self._room_bytes, self._bytes_per_cost, lanes)
        return max(ceiling, round(self._mean_length))  # A batch holds at least one item anyway.

    @property
    def _is_tight(self) -> bool:
        return bool(self._budget and policy.is_tight(self._budget, self._memory_ceiling))

    def arrived(self, entries: list[Entry]) -> None:
        if self.is_mixed:
            mean = Batch(entries).real / len(entries)
            weight = len(entries) / (len(entries) + 64) if self._budget else 1.0
            self._mean_length += weight * (mean - self._mean_length)
        if not self._budget:
            first_cost = max(1, round(self._role.first_batch * self._mean_length))
            self._budget = policy.Budget(Climb(first_cost))

    def needs_measuring(self, batch: Batch) -> bool:
        """Peak memory is counted per device, so a batch of a new size is measured on its own."""
        return self._on_gpu and batch.padded > 1.5 * self._measured_cost

    def measured(self, padded: int, peak_bytes: int) -> None:
        self._measured_cost, self._bytes_per_cost = padded, peak_bytes / padded

    def room_is(self, room_bytes: float) -> None:
        freed = self._is_tight and room_bytes > 1.25 * self._room_bytes
        self._room_bytes = room_bytes
        if self._budget:
            if freed:
                self._budget = policy.Budget(moved(self._budget.climb, self._budget.climb.best))
            climb = capped(self._budget.climb, self._memory_ceiling)
            self._budget = replace(self._budget, climb=climb)

    def overflowed(self, batch: Batch) -> None:
        if not self._budget:
            return
        padded = batch.padded
        if self._streams.trial:  # The budget is kept in terms of the usual number of streams.
            padded = padded * self.lanes // self._streams.best
        self._budget = policy.after_overflow(self._budget, padded)

    def starved(self, now: float) -> None:
        """Start a new period, as one in which a lane had to wait says nothing about streams."""
        self._period_start, self._period_work = now, 0

    def finished(self, batch: Batch, asked: int, seconds: float, now: float) -> None:
        count, real = len(batch.entries), batch.real
        self._items = 0.8 * self._items + count
        self._item_seconds = 0.8 * self._item_seconds + seconds
        together = 1 if self.one_at_a_time else count
        weight = 0.2 if self.batch_items else 1
        self.batch_items += weight * (together - self.batch_items)
        is_fair = self.lanes == 1 or self._followed_the_same_sizes(asked, now - seconds)
        self._finishes.append((now, asked, self.lanes))
        if is_fair and batch.full and not self.fixed_items and not self._streams.trial:
            self._review_budget(asked, real, batch.padded, seconds)
        if not self._on_gpu or self._fixed_streams:
            return
        if self._streams.trial and now - self._streams_reviewed_at > _STALE_SECONDS + 8 * seconds:
            self._streams = without_trial(self._streams)  # There is too little work to judge it.
        if not is_fair and self._streams.trial:
            self.starved(now)
            return
        self._period_work += real
        if (elapsed := now - self._period_start) > max(_PERIOD_SECONDS, 2 * seconds):
            self._review_streams(elapsed)
            self._streams_reviewed_at = now
            self.starved(now)

    def _followed_the_same_sizes(self, asked: int, started: float) -> bool:
        """A batch may wait behind another lane's, so its time is fair only if that was alike."""
        for finished_at, budget, lanes in reversed(self._finishes):
            if finished_at <= started + 1e-6:
                return budget == asked and lanes == self.lanes
        return False

    def _review_budget(self, asked: int, real: int, padded: int, seconds: float) -> None:
        assert self._budget
        # Lanes on a CPU finish in bursts, the lucky ones first, so a whole round makes one turn.
        round_size = 1 if self._on_gpu or self.lanes <= 2 else self.lanes
        self._rounds.setdefault(asked, []).append((real, seconds))
        if len(self._rounds[asked]) < round_size:
            return
        reals, times = zip(*self._rounds.pop(asked), strict=True)
        real, seconds = round(fmean(reals)), fmean(times)
        climb = self._budget.climb
        self._rounds = {k: v for k, v in self._rounds.items() if k in (climb.best, climb.trial)}
        in_time = policy.time_ceiling(padded, seconds, self._role.settings.limits.call_seconds)
        ceiling = min(in_time, self._memory_ceiling)
        self._budget = policy.after_batch(
            self._budget, asked, real, padded, seconds, ceiling, self._on_gpu
        )

    def _review_streams(self, elapsed: float) -> None:
        assert self._budget
        before, tight = self._streams, self._is_tight
        if self._budget.climb.trial and not before.trial and before.rest <= 0:
            return  # One trial at a time.
        most = policy.MOST_STREAMS if self._role.info.thread_safe else 2
        self._streams = policy.after_period(before, self.lanes, self._period_work, elapsed, most)
        if tight and self._streams.best != before.best:
            self._budget = policy.shared_out(self._budget, before.best, self._streams.best)
