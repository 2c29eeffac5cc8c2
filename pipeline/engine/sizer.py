"""Measures the stages while they run, and applies the sizing policy to them."""

import time

from msgspec.structs import replace

from pipeline.core.settings import WorkerSettings
from pipeline.engine.stage import Meter, Stage
from pipeline.host.limits import idle_seconds
from pipeline.policy import sizing

_PERIOD_SECONDS = 0.4
_LONGEST_PERIOD_SECONDS = 5.0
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
    ) -> None:
        self._stages, self._chosen = stages, chosen
        self._cores, self._memory_bytes, self._elastic = cores, memory_bytes, elastic
        self._sizes = {name: sizing.Size(stage.slots) for name, stage in stages.items()}
        self._planned = {name: stage.slots for name, stage in stages.items()}
        self.consumer_cores = max(1, cores // stages["infer"].slots) if "infer" in stages else 1
        self.restart()

    def restart(self) -> None:
        """Forget the time since the last period, in which the load said nothing about sizes."""
        self._marks = {name: replace(stage.meter) for name, stage in self._stages.items()}
        self._cpu_marks = {name: stage.meter.cpu_seconds for name, stage in self._stages.items()}
        self._started, self._idle_mark = time.monotonic(), idle_seconds()

    def review(self) -> None:
        if (elapsed := time.monotonic() - self._started) < _PERIOD_SECONDS:
            return
        cpu = {name: stage.meter.cpu_seconds for name, stage in self._stages.items()}
        used = {name: (cpu[name] - self._cpu_marks[name]) / elapsed for name in cpu}
        idle_now = idle_seconds()
        idle = min((idle_now - self._idle_mark) / elapsed, self._cores - sum(used.values()))
        self._started, self._idle_mark, self._cpu_marks = time.monotonic(), idle_now, cpu
        for name, stage in self._stages.items():
            if name == "infer":
                others = sum(used.values()) - used[name]
                self.consumer_cores = sizing.consumer_cores(
                    self._cores, others, stage.slots, self.consumer_cores
                )
            elif stage.workers:
                self._review(
                    stage,
                    stage.meter.since(self._marks[name]),
                    used[name],
                    idle if self._elastic else 0,
                )

    def _review(self, stage: Stage, period: Meter, used: float, idle: float) -> None:
        affordable = self._affordable(stage)
        if stage.threaded and self._elastic:
            stage.thread_processes = sizing.thread_processes(
                stage.processes, used, idle, affordable
            )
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
        load = sizing.Load(busy, period.backlog / period.elapsed, rate)
        if stage.threaded:
            floor, ceiling = _FEWEST_THREADS, min(_MOST_THREADS, sizing.MOST_THREADS * affordable)
        elif self._elastic:
            floor, ceiling = (
                1,
                sizing.process_ceiling(stage.slots, self._cores, used, idle, affordable),
            )
        else:
            floor = ceiling = self._planned[stage.name]
        size = replace(self._sizes[stage.name], slots=stage.slots)
        self._sizes[stage.name] = sizing.resize(size, load, floor, ceiling)
        stage.slots = self._sizes[stage.name].slots

    def _affordable(self, stage: Stage) -> int:
        """How many of this stage's processes the memory limit has room for."""
        total = sum(
            each.usage.memory_bytes for one in self._stages.values() for each in one.workers
        )
        sizes = sorted(worker.usage.memory_bytes for worker in stage.workers)
        typical = max(sizes[(len(sizes) - 1) // 2], 16 * 2**20)
        return max(1, len(sizes) + int((0.7 * self._memory_bytes - total) // typical))
