"""A device's costs, and a consumer that runs batches on it as its real `Pace` tells it to."""

import heapq
import itertools
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

from pipeline.core.settings import Settings
from pipeline.pools.resources import first_batch
from pipeline.protocol.messages import Device, Role
from pipeline.workers.consumers.pace import Pace

GIB = 2**30
SEARCHED_SIZES = {round(1.07**power) for power in range(165)}
FILL = 0.95  # The real share of a batch's padded cost, when lengths are mixed.


def spread(random, low, high):
    """Every order of magnitude is as likely as the others."""
    return math.exp(random.uniform(math.log(low), math.log(high)))


@dataclass(frozen=True)
class Costs:
    """A batch is launched under the interpreter lock, then computed, then copied back."""

    launch_seconds: float
    call_seconds: float  # On the device, whatever the batch's size.
    item_seconds: float
    copy_share: float = 0.0
    cache_items: float = math.inf  # Beyond this, each doubling costs `cache_penalty` more.
    cache_penalty: float = 0.0
    item_bytes: float = 0.0
    free_bytes: float = math.inf
    on_gpu: bool = False
    one_queue: bool = True  # Lanes take turns to compute.
    tells_peak: bool = True  # Else only running out of memory shows the limit.

    @classmethod
    def of_gpu(cls, random, item_seconds):
        free = random.choice([4, 8, 16, 24, 48, 80]) * GIB * random.uniform(0.5, 0.95)
        item_seconds *= spread(random, 0.5, 2)
        return cls(
            launch_seconds=spread(random, 0.001, 0.02),
            call_seconds=spread(random, 0.0005, 0.01),
            item_seconds=item_seconds,
            copy_share=random.uniform(0, 0.6),
            cache_items=spread(random, 0.02, 1) / item_seconds,
            cache_penalty=random.uniform(0, 0.06),
            item_bytes=min(free / 200, item_seconds * spread(random, 10, 200) * GIB),  # One fits.
            free_bytes=free,
            on_gpu=True,
            tells_peak=random.random() < 0.7,
        )

    @classmethod
    def of_cpu(cls, random, item_seconds):
        return cls(
            launch_seconds=spread(random, 0.0002, 0.004),
            call_seconds=spread(random, 0.001, 0.02),
            item_seconds=item_seconds,
            cache_items=spread(random, 2, 64),
            cache_penalty=random.uniform(0.03, 0.2),
            one_queue=False,
        )

    def shifted(self, random):
        """Other input, and a neighbour that takes or frees memory."""
        return replace(
            self,
            call_seconds=self.call_seconds * spread(random, 1 / 3, 3),
            item_seconds=self.item_seconds * spread(random, 1 / 3, 3),
            free_bytes=self.free_bytes * spread(random, 1 / 5, 2),
        )

    def phases(self, items, lanes, threads):
        beyond_cache = math.log2(max(1, items / self.cache_items))
        per_item = items * self.item_seconds
        compute = self.call_seconds + per_item * (1 + self.cache_penalty * beyond_cache)
        compute *= 1 + 0.02 * (lanes - 1) if self.on_gpu else threads**-0.8
        return self.launch_seconds, compute, per_item * self.copy_share

    def fits(self, items, lanes):
        return items * lanes * self.item_bytes <= self.free_bytes

    def rate(self, items, lanes, threads):
        """Padded items a second, with these settings held."""
        launch, compute, copy = self.phases(items, lanes, threads)
        return items / max(launch, compute * self.one_queue, (launch + compute + copy) / lanes)

    def best(self, lane_counts, threads=1):
        """The highest rate of any fixed settings, and its batch size."""
        return max(
            (self.rate(items, lanes, threads), items)
            for lanes in lane_counts
            for items in SEARCHED_SIZES
            if self.fits(items, lanes)
        )


class Cut(NamedTuple):
    """What `Pace` reads of a batch. Real ones would make the simulation a hundred times slower."""

    entries: range
    padded: int
    real: int
    full: bool = True


class Consumer:
    """It has a clock of its own, which stands still while it waits for work."""

    def __init__(self, costs, random, noise, length=1, cores=1, thread_safe=True):
        self.costs, self._random, self._noise, self._length = costs, random, noise, length
        free = int(costs.free_bytes) if costs.on_gpu else 0
        self.device = Device("simulated", "GPU-0" * costs.on_gpu, free, free)
        info = SimpleNamespace(
            hooks={"length"} if length > 1 else set(), lean=False, thread_safe=thread_safe
        )
        start = first_batch(Settings(), self.device).value
        role = Role("infer", Settings(), None, info, True, self.device, cores, start)
        self.pace = Pace(role, one_at_a_time=False, now=0.0)
        self.pace.arrived([(length, 0.0, None, 0)])
        self.fill = FILL if length > 1 else 1.0
        self.now = self._fed = self.finished = self.overflows = 0
        self.budgets, self.streams = [], []  # The sizes that it has held to be best.
        self._running, self._order = [], itertools.count()
        self._host_free = self._device_free = self._looked_at = 0.0

    @property
    def items(self):
        return max(1, self.pace.budget // self._length)

    def run(self, seconds, fed=math.inf):
        """`fed` more items come, as far as its queue has room for them."""
        until, pace = self.now + seconds, self.pace
        self._fed = min(self._fed, self.finished + pace.items_to_hold) + fed
        while True:
            if self.finished >= self._fed:
                pace.starved(until := self.now)
                break
            while len(self._running) < pace.lanes:
                self._launch()
            if self._running[0][0] > until:
                break
            self.now, _, started, batch, asked, fitted = heapq.heappop(self._running)
            self._finish(batch, asked, fitted, self.now - started)
        self.now = until
        self.budgets.append(pace._budget.climb.best)
        self.streams.append(pace._streams.best)

    def _launch(self):
        costs, pace, items = self.costs, self.pace, self.items
        padded = items * self._length
        batch = Cut(range(items), padded, round(padded * self.fill))
        fitted = costs.fits(items, pace.lanes)
        # What overflows wastes its turn, and is then run in halves.
        slowdown = self._random.lognormvariate(-(self._noise**2) / 2, self._noise)
        slowdown *= 1 if fitted else 2.5
        launch, compute, copy = costs.phases(items, pace.lanes, pace.threads)
        self._host_free = max(self.now, self._host_free) + launch * slowdown
        begins = max(self._host_free, self._device_free * costs.one_queue)
        self._device_free = begins + compute * slowdown
        ends = self._device_free + copy * slowdown
        turn = ends, next(self._order), self.now, batch, pace.budget, fitted
        heapq.heappush(self._running, turn)

    def _finish(self, batch, asked, fitted, seconds):
        costs, pace = self.costs, self.pace
        self.finished += len(batch.entries) * self.fill
        if fitted:
            if pace.needs_measuring(batch):
                peak = len(batch.entries) * costs.item_bytes * costs.tells_peak
                pace.measured(batch.padded, peak)
            pace.finished(batch, asked, seconds, self.now)
        else:
            self.overflows += 1
            pace.overflowed(batch)
        if self.now - self._looked_at > 0.25:
            self._looked_at = self.now
            pace.room_is(costs.free_bytes)
