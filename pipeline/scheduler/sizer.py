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
from pipeline.scheduler.crew import Crew, Meter

_PERIOD_SECONDS = 0.4
_LONGEST_PERIOD_SECONDS = 5.0
_PERIODS_OF_CROWDING = 12  # In a single one, a checkpoint in MongoDB looks like spare cores.
_PERIODS_BEFORE_A_SIBLING = 8  # Its model takes seconds to load, so a short run gains nothing.
_MOST_CONSUMERS_A_GPU = 4
_FEWEST_THREADS = 3
_MOST_THREADS = 256


class Sizer:
    def __init__(
        self,
        crews: dict[Stage, Crew],
        chosen: WorkerSettings,
        cores: int,
        memory_bytes: int,
        elastic: bool,
        clock: Callable[[], float] = time.monotonic,
        idle_clock: Callable[[], float] = idle_seconds,
    ) -> None:
        self._clock, self._idle_clock = clock, idle_clock
        self._crews, self._chosen = crews, chosen
        self._cores, self._memory_bytes, self._elastic = cores, memory_bytes, elastic
        self._sizes = {stage: sizing.Size(crew.slots) for stage, crew in crews.items()}
        self._planned = {stage: crew.slots for stage, crew in crews.items()}
        self.consumer_cores = (
            max(1, cores // crews[Stage.INFER].slots) if Stage.INFER in crews else 1
        )
        self._has_lanes = False
        self._held_back: dict[Device, int] = {}  # For how many periods in a row.
        self._beside_infer = 0.0  # The cores that the other stages use, smoothed.
        self.restart()

    def restart(self) -> None:
        """Forget the time since the last period, in which the load said nothing about sizes."""
        self._marks = {stage: replace(crew.meter) for stage, crew in self._crews.items()}
        self._cpu_marks = {stage: crew.meter.cpu_seconds for stage, crew in self._crews.items()}
        self._started, self._idle_mark = self._clock(), self._idle_clock()
        self._used_and_idle: deque[tuple[float, float]] = deque(maxlen=_PERIODS_OF_CROWDING)

    def review(self) -> None:
        if (elapsed := self._clock() - self._started) < _PERIOD_SECONDS:
            return
        cpu = {stage: crew.meter.cpu_seconds for stage, crew in self._crews.items()}
        used = {stage: (cpu[stage] - self._cpu_marks[stage]) / elapsed for stage in cpu}
        idle_now = self._idle_clock()
        idle = min((idle_now - self._idle_mark) / elapsed, self._cores - sum(used.values()))
        self._started, self._idle_mark, self._cpu_marks = self._clock(), idle_now, cpu
        self._used_and_idle.append((sum(used.values()), idle))
        for stage, crew in self._crews.items():
            if stage is Stage.INFER:
                self._review_consumers(crew, used, idle)
                self._review_siblings(crew, used[stage], idle)
            elif crew.workers and not crew.serial:
                self._review(
                    crew,
                    crew.meter.since(self._marks[stage]),
                    used[stage],
                    idle if self._elastic else 0,
                )

    def take_sibling(self) -> Device | None:
        """A GPU that should get another consumer."""
        for device, periods in self._held_back.items():
            if periods >= _PERIODS_BEFORE_A_SIBLING:
                self._held_back = {}
                return device
        return None

    def _review_siblings(self, crew: Crew, used: float, idle: float) -> None:
        period, self._marks[crew.stage] = (
            crew.meter.since(self._marks[crew.stage]),
            replace(crew.meter),
        )
        is_settled = self._elastic and len(crew.workers) == crew.slots and not crew.is_starting
        devices = [worker.device for worker in crew.workers]
        self._held_back = {
            device: self._held_back.get(device, 0) + 1
            for device, credit in ((worker.device, worker.credit) for worker in crew.workers)
            if device and is_settled and period.backlog > period.elapsed / 2
            if devices.count(device) < _MOST_CONSUMERS_A_GPU
            if sizing.needs_sibling(
                used / crew.slots, idle, credit.device_load, credit.free_bytes, credit.held_bytes
            )
        }

    def _review_consumers(self, crew: Crew, used: dict[Stage, float], idle: float) -> None:
        ours = sum(used.values())
        others = ours - used[Stage.INFER]
        self._has_lanes |= any(worker.credit.streams > 1 for worker in crew.workers)
        if self._elastic and not self._has_lanes:
            # One wide call is as slow as its slowest thread, so it also yields to other programs.
            others += min(self._cores - ours - idle, (self._cores - others) / 2)
        self._beside_infer += (others - self._beside_infer) / 4
        self.consumer_cores = sizing.consumer_cores(
            self._cores, self._beside_infer, crew.slots, self.consumer_cores
        )

    def _review(self, crew: Crew, period: Meter, used: float, idle: float) -> None:
        affordable = self._affordable(crew)
        if crew.threaded and self._elastic:
            before = crew.processes
            crew.thread_processes = sizing.thread_processes(before, used, idle, affordable)
            if crew.processes > before:  # What more threads could not do, they now may.
                self._sizes[crew.stage] = sizing.afresh(self._sizes[crew.stage], crew.slots)
                self._marks[crew.stage] = replace(crew.meter)
                return
        starting = crew.is_starting
        telling = period.tasks >= crew.slots or (
            period.elapsed > _LONGEST_PERIOD_SECONDS and period.tasks
        )
        if starting or telling:
            self._marks[crew.stage] = replace(crew.meter)
        if starting or not telling or isinstance(getattr(self._chosen, crew.stage, None), int):
            return
        busy = period.busy / period.elapsed
        rate = busy * crew.slots * period.records / max(period.task_seconds, 1e-9)
        # Threads that queue for a core look busy, and more of them would only hold more chunks.
        used_lately, idle_lately = map(statistics.fmean, zip(*self._used_and_idle, strict=True))
        crowded = sizing.is_short_of_cores(self._cores, used_lately, idle_lately, crew.bulk)
        queueing = crew.threaded and self._elastic and crowded
        backlog = 0 if queueing else period.backlog / period.elapsed
        load = sizing.Load(busy, backlog, rate)
        size = replace(self._sizes[crew.stage], slots=crew.slots)
        resized = sizing.resize(size, load, bounds := self._bounds(crew, used, idle, affordable))
        if resized.slots != size.slots:
            crew.reason = sizing.reason(size, resized, bounds)
        self._sizes[crew.stage], crew.slots = resized, resized.slots

    def _bounds(self, crew: Crew, used: float, idle: float, affordable: int) -> sizing.Bounds:
        planned, stride = self._planned[crew.stage], sizing.stride(used, idle)
        if crew.threaded:
            ceiling = min(_MOST_THREADS, sizing.MOST_THREADS * affordable)
            return sizing.Bounds(_FEWEST_THREADS, ceiling, planned, stride)
        if not self._elastic:
            return sizing.Bounds(planned, planned, planned)
        ceiling = sizing.process_ceiling(crew.slots, self._cores, used, idle, affordable)
        # On full cores, a process for each is slow but in nobody's way.
        usual = planned if ceiling <= crew.slots else min(planned, 2)
        return sizing.Bounds(1, ceiling, usual, stride)

    def _affordable(self, crew: Crew) -> int:
        """How many of this stage's processes the memory limit has room for."""
        total = sum(each.usage.memory_bytes for one in self._crews.values() for each in one.workers)
        sizes = sorted(worker.usage.memory_bytes for worker in crew.workers)
        typical = max(sizes[(len(sizes) - 1) // 2], 16 * 2**20)
        return max(1, len(sizes) + int((0.7 * self._memory_bytes - total) // typical))
