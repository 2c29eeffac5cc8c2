"""The supervisor: keeps each stage staffed, hears from the workers, and meters their time.

It runs no user code and does no work per record, and it never blocks for long: its caller drives
it with `step`, and does its own housekeeping in between.
"""

import time
from typing import Any

from pipeline.core import log
from pipeline.core.errors import CannotFinish, PipelineError
from pipeline.core.settings import Settings
from pipeline.definition.spec import JobInfo, JobSpec
from pipeline.host.gpus import CPU
from pipeline.pools.pool import Handle, Pool
from pipeline.pools.resources import first_batch
from pipeline.protocol.messages import (
    Cores,
    Credit,
    Device,
    Died,
    Done,
    Fatal,
    Lost,
    Notice,
    Ready,
    Role,
    Unusable,
    Usage,
    Waiting,
)
from pipeline.protocol.orders import Block, Check, Prepare
from pipeline.scheduler.flow import Flow, Outcome
from pipeline.scheduler.plan import make_plan
from pipeline.scheduler.sizer import Sizer
from pipeline.scheduler.stage import Stage, Work, Worker
from pipeline.scheduler.waits import Waits

STEP_SECONDS = 0.1
_EARLY_DEATHS = {"innocent": 0, "killed": 1, "memory": 6, "crashed": 6, "hung": 12}
_MOST_EARLY_DEATHS = 12
_STALL_SECONDS = 20


class Supervisor:
    def __init__(
        self, pool: Pool, settings: Settings, spec: JobSpec, info: JobInfo, stores: bool
    ) -> None:
        self.pool, self.settings, self.info = pool, settings, info
        self._spec, self._stores = spec, stores
        serial_write = info.serial_write
        needs_device = "infer" in info.hooks
        self.plan = make_plan(settings, pool.resources(needs_device), needs_device, serial_write)
        self.devices = list(self.plan.devices)
        stages = [
            Stage(name, len(self.devices), threaded=False)
            if name == "infer"
            else Stage(
                name,
                self.plan.slots[name].value,
                name != "preprocess" and not (name == "write" and serial_write),
                bulk=name == "input" or (name == "write" and not info.custom_write),
            )
            for name in ("input", *info.stages, *["write"] * stores)
        ]
        if stores:
            stages[-1].serial = serial_write
        self.cores, memory = self.plan.resources.cores.value, self.plan.resources.memory.value
        self.flow = Flow(pool, stages, memory, settings.limits.call_seconds)
        self.stages = self.flow.stages
        self.sizer = Sizer(self.stages, settings.workers, self.cores, memory, pool.elastic)
        self.waits = Waits()
        self.keep_warm = False  # Staff every stage even while it has no work.
        self.sizing = False
        self.load_seconds = 0.0
        self._workers: dict[Handle, Worker] = {}
        self._consumer_cores = self.sizer.consumer_cores
        self._timid_start = False
        self._metered_at = self._progress_at = time.monotonic()
        self._stall_seconds = _STALL_SECONDS
        self._notices: set[str] = set()

    @property
    def is_ready(self) -> bool:
        return all(
            stage.workers and all(each.ready for each in stage.workers)
            for stage in self.stages.values()
        )

    @property
    def on_gpu(self) -> bool:
        return any(device.uuid for device in self.devices)

    def announce_devices(self) -> None:
        inventory = self.plan.resources.inventory
        if self.devices and inventory.alarming and not self.on_gpu:
            log.warn(f"a GPU IS NOT BEING USED: {inventory.absence}. The model runs on the CPU.")
        elif self.devices:
            why = (
                f" ({inventory.absence})"
                if self.settings.device.use == "auto" and not self.on_gpu
                else ""
            )
            log.say(
                f"The model runs on: {', '.join(device.label for device in self.devices)}{why}."
            )

    def step(self, seconds: float = STEP_SECONDS) -> list[Outcome]:
        self.meter()
        for stage in self.stages.values():
            self._staff(stage)
        self.flow.dispatch()
        events = self.pool.wait(seconds)
        self.meter()
        fatal = None
        for handle, message in events:
            if worker := self._workers.get(handle):
                try:
                    self._hear(worker, message)
                except PipelineError as error:  # Hear the others out: a daemon may go on.
                    fatal = fatal or error
        if fatal:
            raise fatal
        self._watch(time.monotonic())
        outcomes, self.flow.outcomes = self.flow.outcomes, []
        return outcomes

    def abandon(self, everything: bool) -> None:
        """Start no more records. With `everything`, also let go of those that have been started."""
        self.flow.abandoned, self.flow.more_is_coming = everything, False
        for stage in self.stages.values():
            if everything or stage.name in ("input", "preprocess"):
                stage.queue.clear()
            # A write must end before later work starts, and a model is too dear to load again.
            if stage.name == "input" or (everything and stage.name not in ("infer", "write")):
                for worker in stage.workers:
                    if worker.tasks:
                        worker.tasks.clear()
                        self._stop(worker)

    def dismiss(self) -> None:
        """End all the workers. They are started again if more work comes."""
        self.keep_warm = False
        for worker in self._workers.values():
            worker.tasks.clear()
            self._stop(worker)
        for stage in self.stages.values():
            stage.queue.clear()
            stage.early_deaths = 0

    @property
    def has_workers(self) -> bool:
        return bool(self._workers)

    def rest(self) -> None:
        self.flow.abandoned = self.sizing = False
        self._notices.clear()
        self.pool.rest()

    def _staff(self, stage: Stage) -> None:
        active = stage.active
        if stage.name == "infer":
            if stage.queue or self.keep_warm:
                vacant = list(self.devices)
                for worker in stage.workers:  # A retiring one still holds its device's memory.
                    if worker.device in vacant:
                        vacant.remove(worker.device)
                for device in vacant:
                    self._start(stage, device)
        elif len(active) > stage.processes:
            min(active, key=lambda worker: len(worker.tasks)).retiring = True
        elif len(stage.workers if stage.serial else active) < stage.processes:
            # Later stages start with the first, so that their start-ups overlap.
            soon = self.keep_warm or (
                stage.name != "input" and bool(self.stages["preprocess"].queue)
            )
            waiting = sum(
                len(work.pick) if stage.name == "preprocess" else 1 for work in stage.queue
            )
            spare = sum(not worker.tasks for worker in active)
            for _ in range(
                min(stage.processes - len(active), max(waiting - spare, soon and not active))
            ):
                self._start(stage, None)
        for worker in stage.workers:
            if worker.retiring and not worker.tasks:
                self._stop(worker)

    def _start(self, stage: Stage, device: Device | None) -> None:
        hook = {"input": "setup_db", "write": "write"}.get(stage.name)
        spec = self._spec if hook is None or hook in self.info.hooks else None
        batch = first_batch(self.settings, device).value if device and not self._timid_start else 1
        role = Role(
            stage.name,
            self.settings,
            spec,
            self.info,
            self._stores,
            device,
            self._consumer_cores,
            batch,
            self.devices.count(device) if device else 1,
        )
        worker = Worker(self.pool.start(role), stage, device)
        self._workers[worker.handle] = worker
        stage.workers.append(worker)

    def _stop(self, worker: Worker) -> None:
        if not worker.stopped:
            worker.retiring = worker.stopped = True
            self.pool.stop(
                worker.handle, gently=worker.stage.name == "write" and self.info.custom_write
            )

    def _hear(self, worker: Worker, message: Any) -> None:
        stage = worker.stage
        match message:
            case Died():
                self._died(worker, message)
            case _ if worker.stopped:
                pass
            case Done():
                self._progress_at, self._stall_seconds = time.monotonic(), _STALL_SECONDS
                self.flow.completed(worker, message)
            case Block():
                self._progress_at = time.monotonic()
                self.flow.outcomes.append(Outcome(stage.name, Work(None), Done(0, answer=message)))
            case Credit():
                busy = message.busy_seconds - worker.appetite.busy_seconds
                if finished := message.finished - worker.appetite.finished:
                    stage.cost = stage.cost.plus(finished, busy, 0)
                    self._progress_at = time.monotonic()
                stage.meter.busy += busy / stage.slots
                worker.appetite = message
            case Usage():
                stage.meter.cpu_seconds += max(
                    0.0, message.cpu_seconds - worker.usage.cpu_seconds
                ) * (worker.usage.cpu_seconds > 0)
                worker.usage = message
                if message.bloated and not worker.retiring:
                    log.say(
                        f"Recycling a {stage.name} worker that has grown to "
                        f"{log.size(message.memory_bytes)}."
                    )
                    worker.retiring = True
            case Ready():
                worker.ready, stage.early_deaths = True, 0
            case Lost():
                self.flow.lost(worker, message.task)
            case Waiting():
                self.waits.heard(worker, message)
            case Notice() if message.text not in self._notices:
                self._notices.add(message.text)
                log.warn(message.text)
            case Unusable():
                self._unusable(worker, message.reason)
            case Fatal():
                raise message.error

    def _died(self, worker: Worker, death: Died) -> None:
        stage = worker.stage
        del self._workers[worker.handle]
        stage.workers.remove(worker)
        self.waits.forget(worker)
        if worker.stopped:
            return
        if not worker.ready:
            stage.early_deaths += _EARLY_DEATHS[death.cause]
            if stage.early_deaths >= _MOST_EARLY_DEATHS:
                what = (
                    "The model would not load"
                    if worker.device
                    else f"A {stage.name} worker would not start"
                )
                raise CannotFinish(f"{what}: {death.error}.\n{death.traceback}")
        if death.error not in self._notices:
            self._notices.add(death.error)
            log.warn(f"replacing a worker in {stage.name}: {death.error.splitlines()[0]}")
        if worker.device and death.cause in ("hung", "memory"):
            self._timid_start = True  # The batch's size may have been the cause.
        self.flow.died(worker, death)

    def _unusable(self, worker: Worker, reason: str) -> None:
        assert worker.device is not None
        if self.settings.device.use != "auto":
            raise CannotFinish(f"Cannot use {worker.device.label}: {reason}.")
        self._stop(worker)
        self.devices.remove(worker.device)
        instead = "" if self.devices else " The model runs on the CPU, which is far slower."
        log.warn(f"{worker.device.label} IS NOT BEING USED: {reason}.{instead}")
        self.devices = self.devices or [CPU]
        worker.stage.slots = len(self.devices)

    def meter(self) -> None:
        now = time.monotonic()
        elapsed, self._metered_at = now - self._metered_at, now
        for stage in self.stages.values():
            meter, busy = stage.meter, self._occupancy(stage)
            meter.elapsed += elapsed
            if stage.name != "infer":
                meter.busy += elapsed * busy
            elif stage.workers and not any(worker.ready for worker in stage.workers):
                self.load_seconds += elapsed
            if stage.is_blocked:
                meter.blocked += elapsed * (1 - busy)
            elif stage.queue:
                meter.backlog += elapsed

    @staticmethod
    def _occupancy(stage: Stage) -> float:
        if stage.name == "input":
            orders = {
                type(work.payload) for worker in stage.workers for work in worker.tasks.values()
            }
            if not orders <= {Check}:  # Until the input has been read through, all else waits.
                return float(orders != {Prepare})
        occupied = (
            stage.under_way if stage.threaded else sum(bool(each.tasks) for each in stage.workers)
        )
        return min(1.0, occupied / stage.slots)

    def _watch(self, now: float) -> None:
        self.waits.check(now)
        if self.sizing and not self.waits.reason:
            self.sizer.review()
        if self._consumer_cores != self.sizer.consumer_cores:
            self._consumer_cores = self.sizer.consumer_cores
            for worker in self.stages["infer"].active:
                self.pool.send(worker.handle, Cores(self._consumer_cores))
        if self.waits.reason or not self.flow.has_work:
            self._progress_at = now
        elif now - self._progress_at > self._stall_seconds:
            self._stall_seconds *= 2
            last = [stage for stage in self.stages.values() if stage.has_work][-1]
            loading = not any(worker.ready for worker in last.workers)
            what = f"the {last.name} stage" + (" to load" if loading else "")
            log.say(
                f"Waiting for {what}: no record has moved for "
                f"{log.duration(now - self._progress_at)}."
            )
