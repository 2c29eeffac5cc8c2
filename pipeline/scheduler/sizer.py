"""Measures the stages while they run, and applies the sizing policy to them."""

import statistics
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from pipeline.core.settings import WorkerSettings
from pipeline.host.limits import idle_seconds
from pipeline.policy import sizing
from pipeline.scheduler.stage import Meter, Stage

_PERIOD_SECONDS = 0.4
_LONGEST_PERIOD_SECONDS = 5.0
_PERIODS_OF_CROWDING = 12  # In a single one, a checkpoint in MongoDB looks like spare cores.
_FEWEST_THREADS = 3
_MOST_THREADS = 256


class Sizer:
    def __init__(
        self,
        stages: dict[str, Stage],
        chosen: WorkerSettings,
        cores: int,
        memory_bytes: int,
        elastic: bool,
        clock: Callable[[], float] = time.monotonic,
        idle_clock: Callable[[], float] = idle_seconds,
    ) -> None:
        self._clock, self._idle_clock = clock, idle_clock
        self._stages, self._chosen = stages, chosen
        self._cores, self._memory_bytes, self._elastic = cores, memory_bytes, elastic
        self._sizes = {name: sizing.Size(stage.slots) for name, stage in stages.items()}
        self._planned = {name: stage.slots for name, stage in stages.items()}
        self.consumer_cores = max(1, cores // stages["infer"].slots) if "infer" in stages else 1
        self._has_lanes = False
        self._beside_infer = 0.0  # The cores that the other stages use, smoothed.
        self.restart()

    def restart(self) -> None:
        """Forget the time since the last period, in which the load said nothing about sizes."""
        self._marks = {name: replace(stage.meter) for name, stage in self._stages.items()}
        self._cpu_marks = {name: stage.meter.cpu_seconds for name, stage in self._stages.items()}
        self._started, self._idle_mark = self._clock(), self._idle_clock()
        self._used_and_idle: deque[tuple[float, float]] = deque(maxlen=_PERIODS_OF_CROWDING)

    def review(self) -> None:
        if (elapsed := self._clock() - self._started) < _PERIOD_SECONDS:
            return
        cpu = {name: stage.meter.cpu_seconds for name, stage in self._stages.items()}
        used = {name: (cpu[name] - self._cpu_marks[name]) / elapsed for name in cpu}
        idle_now = self._idle_clock()
        idle = min((idle_now - self._idle_mark) / elapsed, self._cores - sum(used.values()))
        self._started, self._idle_mark, self._cpu_marks = self._clock(), idle_now, cpu
        self._used_and_idle.append((sum(used.values()), idle))
        for name, stage in self._stages.items():
            if name == "infer":
                self._review_consumers(stage, used, idle)
            elif stage.workers and not stage.serial:
                self._review(
                    stage,
                    stage.meter.since(self._marks[name]),
                    used[name],
                    idle if self._elastic else 0,
                )

    def _review_consumers(self, stage: Stage, used: dict[str, float], idle: float) -> None:
        ours = sum(used.values())
        others = ours - used["infer"]
        self._has_lanes |= any(worker.appetite.streams > 1 for worker in stage.workers)
        if self._elastic and not self._has_lanes:
            # One wide call is as slow as its slowest thread, so it also yields to other programs.
            others += min(self._cores - ours - idle, (self._cores - others) / 2)
        self._beside_infer += (others - self._beside_infer) / 4
        self.consumer_cores = sizing.consumer_cores(
            self._cores, self._beside_infer, stage.slots, self.consumer_cores
        )

    def _review(self, stage: Stage, period: Meter, used: float, idle: float) -> None:
        affordable = self._affordable(stage)
        if stage.threaded and self._elastic:
            before = stage.processes
            stage.thread_processes = sizing.thread_processes(before, used, idle, affordable)
            if stage.processes > before:  # What more threads could not do, they now may.
                self._sizes[stage.name] = sizing.afresh(self._sizes[stage.name], stage.slots)
                self._marks[stage.name] = replace(stage.meter)
                return
        starting = not all(worker.ready for worker in stage.workers)
        telling = period.tasks >= stage.slots or (
            period.elapsed > _LONGEST_PERIOD_SECONDS and period.tasks
        )
        if starting or telling:
            self._marks[stage.name] = replace(stage.meter)
        if starting or not telling or isinstance(getattr(self._chosen, stage.name, None), int):
            return
        busy = period.busy / period.elapsed
        rate = busy * stage.slots * period.records / max(period.task_seconds, 1e-9)
        # Threads that queue for a core look busy, and more of them would only hold more chunks.
        used_lately, idle_lately = map(statistics.fmean, zip(*self._used_and_idle, strict=True))
        crowded = sizing.is_short_of_cores(self._cores, used_lately, idle_lately, stage.bulk)
        queueing = stage.threaded and self._elastic and crowded
        backlog = 0 if queueing else period.backlog / period.elapsed
        load = sizing.Load(busy, backlog, rate)
        size = replace(self._sizes[stage.name], slots=stage.slots)
        size = sizing.resize(size, load, self._bounds(stage, used, idle, affordable))
        self._sizes[stage.name], stage.slots = size, size.slots

    def _bounds(self, stage: Stage, used: float, idle: float, affordable: int) -> sizing.Bounds:
        planned, stride = self._planned[stage.name], sizing.stride(used, idle)
        if stage.threaded:
            ceiling = min(_MOST_THREADS, sizing.MOST_THREADS * affordable)
            return sizing.Bounds(_FEWEST_THREADS, ceiling, planned, stride)
        if not self._elastic:
            return sizing.Bounds(planned, planned, planned)
        ceiling = sizing.process_ceiling(stage.slots, self._cores, used, idle, affordable)
        # On full cores, a process for each is slow but in nobody's way.
        usual = planned if ceiling <= stage.slots else min(planned, 2)
        return sizing.Bounds(1, ceiling, usual, stride)

    def _affordable(self, stage: Stage) -> int:
        """How many of this stage's processes the memory limit has room for."""
        total = sum(
            each.usage.memory_bytes for one in self._stages.values() for each in one.workers
        )
        sizes = sorted(worker.usage.memory_bytes for worker in stage.workers)
        typical = max(sizes[(len(sizes) - 1) // 2], 16 * 2**20)
        return max(1, len(sizes) + int((0.7 * self._memory_bytes - total) // typical))
