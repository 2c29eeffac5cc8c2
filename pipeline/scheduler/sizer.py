"""Measures the stages while they run, and applies the sizing policy to them."""

import statistics
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from pipeline.core.settings import WorkerSettings
from pipeline.host.vitals import idle_seconds
from pipeline.policy import sizing
from pipeline.protocol.messages import Device
from pipeline.protocol.stages import Stage
from pipeline.scheduler.groups import Meter, WorkerGroup

_PERIOD_SECONDS = 0.4
_LONGEST_PERIOD_SECONDS = 5.0
_PERIODS_OF_CROWDING = 12  # In a single period, a checkpoint in MongoDB looks like spare cores.
_PERIODS_BEFORE_A_SIBLING = 8  # Its model takes seconds to load, so a short run gains nothing.
_MOST_CONSUMERS_A_GPU = 4
_FEWEST_THREADS = 3
_MOST_THREADS = 256


class Sizer:
    def __init__(
        self,
        groups: dict[Stage, WorkerGroup],
        chosen: WorkerSettings,
        cores: int,
        memory_bytes: int,
        elastic: bool,
        clock: Callable[[], float] = time.monotonic,
        idle_clock: Callable[[], float] = idle_seconds,
    ) -> None:
        self._clock, self._idle_clock = clock, idle_clock
        self._groups, self._chosen = groups, chosen
        self._cores, self._memory_bytes, self._elastic = cores, memory_bytes, elastic
        self._sizes = {stage: sizing.Size(group.slots) for stage, group in groups.items()}
        self._planned = {stage: group.slots for stage, group in groups.items()}
        self.consumer_cores = (
            max(1, cores // groups[Stage.INFER].slots) if Stage.INFER in groups else 1
        )
        self._has_lanes = False
        self._held_back: dict[
            Device, int
        ] = {}  # Periods in a row in which a GPU waited for Python.
        self._beside_infer = 0.0  # The cores that the other stages use, smoothed.
        self.restart()

    def restart(self) -> None:
        """Forget the time since the last period, in which the load said nothing about sizes."""
        self._marks = {stage: replace(group.meter) for stage, group in self._groups.items()}
        self._cpu_marks = {stage: group.meter.cpu_seconds for stage, group in self._groups.items()}
        self._started, self._idle_mark = self._clock(), self._idle_clock()
        self._used_and_idle: deque[tuple[float, float]] = deque(maxlen=_PERIODS_OF_CROWDING)

    def review(self) -> None:
        if (elapsed := self._clock() - self._started) < _PERIOD_SECONDS:
            return
        cpu = {stage: group.meter.cpu_seconds for stage, group in self._groups.items()}
        used = {stage: (cpu[stage] - self._cpu_marks[stage]) / elapsed for stage in cpu}
        idle_now = self._idle_clock()
        idle = min((idle_now - self._idle_mark) / elapsed, self._cores - sum(used.values()))
        self._started, self._idle_mark, self._cpu_marks = self._clock(), idle_now, cpu
        self._used_and_idle.append((sum(used.values()), idle))
        for stage, group in self._groups.items():
            if stage is Stage.INFER:
                self._review_consumers(group, used, idle)
                self._review_siblings(group, used[stage], idle)
            elif group.workers and not group.serial:
                period = group.meter.since(self._marks[stage])
                self._review(group, period, used[stage], idle if self._elastic else 0)

    def take_sibling(self) -> Device | None:
        """A GPU that should get another consumer."""
        for device, periods in self._held_back.items():
            if periods >= _PERIODS_BEFORE_A_SIBLING:
                self._held_back = {}
                return device
        return None

    def _review_siblings(self, group: WorkerGroup, used: float, idle: float) -> None:
        period = group.meter.since(self._marks[group.stage])
        self._marks[group.stage] = replace(group.meter)
        before, self._held_back = self._held_back, {}
        is_settled = self._elastic and len(group.workers) == group.slots and not group.is_starting
        if not is_settled or period.backlog <= period.elapsed / 2:
            return
        devices = [worker.device for worker in group.workers]
        for worker in group.workers:
            device, credit = worker.device, worker.credit
            if device is None or devices.count(device) >= _MOST_CONSUMERS_A_GPU:
                continue
            if sizing.needs_sibling(
                used / group.slots, idle, credit.device_load, credit.free_bytes, credit.held_bytes
            ):
                self._held_back[device] = before.get(device, 0) + 1

    def _review_consumers(self, group: WorkerGroup, used: dict[Stage, float], idle: float) -> None:
        ours = sum(used.values())
        others = ours - used[Stage.INFER]
        self._has_lanes |= any(worker.credit.streams > 1 for worker in group.workers)
        if self._elastic and not self._has_lanes:
            # One wide call is as slow as its slowest thread, so it also yields to other programs.
            others += min(self._cores - ours - idle, (self._cores - others) / 2)
        self._beside_infer += (others - self._beside_infer) / 4
        self.consumer_cores = sizing.consumer_cores(
            self._cores, self._beside_infer, group.slots, self.consumer_cores
        )

    def _review(self, group: WorkerGroup, period: Meter, used: float, idle: float) -> None:
        affordable = self._affordable(group)
        if group.threaded and self._elastic:
            before = group.processes
            group.thread_processes = sizing.thread_processes(before, used, idle, affordable)
            if group.processes > before:  # With another process, more threads may now pay.
                self._sizes[group.stage] = sizing.afresh(self._sizes[group.stage], group.slots)
                self._marks[group.stage] = replace(group.meter)
                return
        is_long = period.elapsed > _LONGEST_PERIOD_SECONDS
        has_enough_tasks = period.tasks >= (1 if is_long else group.slots)
        if not (group.is_starting or has_enough_tasks):
            return  # The period goes on.
        self._marks[group.stage] = replace(group.meter)
        is_set_by_user = isinstance(getattr(self._chosen, group.stage, None), int)
        if group.is_starting or is_set_by_user:
            return
        busy = period.busy / period.elapsed
        rate = busy * group.slots * period.records / max(period.task_seconds, 1e-9)
        # Threads that queue for a core look busy, and more of them would only hold more chunks.
        used_lately, idle_lately = map(statistics.fmean, zip(*self._used_and_idle, strict=True))
        crowded = sizing.is_short_of_cores(self._cores, used_lately, idle_lately, group.bulk)
        queueing = group.threaded and self._elastic and crowded
        backlog = 0 if queueing else period.backlog / period.elapsed
        load = sizing.Load(busy, backlog, rate)
        size = replace(self._sizes[group.stage], slots=group.slots)
        bounds = self._bounds(group, used, idle, affordable)
        resized = sizing.resize(size, load, bounds)
        if resized.slots != size.slots:
            group.reason = sizing.reason(size, resized, bounds)
        self._sizes[group.stage], group.slots = resized, resized.slots

    def _bounds(
        self, group: WorkerGroup, used: float, idle: float, affordable: int
    ) -> sizing.Bounds:
        planned, stride = self._planned[group.stage], sizing.stride(used, idle)
        if group.threaded:
            ceiling = min(_MOST_THREADS, sizing.MOST_THREADS * affordable)
            return sizing.Bounds(_FEWEST_THREADS, ceiling, planned, stride)
        if not self._elastic:
            return sizing.Bounds(planned, planned, planned)
        ceiling = sizing.process_ceiling(group.slots, self._cores, used, idle, affordable)
        # When the cores are full, a process for each core is slow, but fewer would be no faster.
        usual = planned if ceiling <= group.slots else min(planned, 2)
        return sizing.Bounds(1, ceiling, usual, stride)

    def _affordable(self, group: WorkerGroup) -> int:
        """How many of this stage's processes the memory limit has room for."""
        total = sum(
            each.usage.memory_bytes for one in self._groups.values() for each in one.workers
        )
        sizes = sorted(worker.usage.memory_bytes for worker in group.workers)
        typical = max(sizes[(len(sizes) - 1) // 2], 16 * 2**20)
        return max(1, len(sizes) + int((0.7 * self._memory_bytes - total) // typical))
