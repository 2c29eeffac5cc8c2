"""Keeps each stage at its size: starts workers when there is work for them, and retires them."""

import os

from pipeline.core.settings import Settings
from pipeline.definition.spec import JobInfo, JobSpec
from pipeline.pools.pool import Handle, Pool
from pipeline.pools.resources import first_batch
from pipeline.protocol.messages import Device, Role
from pipeline.protocol.orders import Identify
from pipeline.protocol.stages import TRAITS, Stage
from pipeline.scheduler.crew import Crew, Worker, WorkerState

_MOST_IDENTIFIERS = 16
_BLOCKS_AN_IDENTIFIER = 3  # Fewer are identified before another process has started.


class Staffing:
    """It owns the workers, from their start until their death has been heard of."""

    def __init__(
        self,
        pool: Pool,
        crews: dict[Stage, Crew],
        devices: list[Device],
        job: tuple[Settings, JobSpec, JobInfo],
        cores: int,
    ) -> None:
        self._pool, self._crews, self.devices = pool, crews, devices
        self._settings, self._spec, self._info = job
        self._most_identifiers = min(cores, len(os.sched_getaffinity(0)), _MOST_IDENTIFIERS)
        self.workers: dict[Handle, Worker] = {}
        self.keep_warm = False  # Staff every stage even while it has no work.
        self.timid = False  # Consumers start with batches of one.
        self.profiled = False
        self.consumer_cores = 1
        self.model_revision = ""

    def review(self) -> None:
        for crew in self._crews.values():
            if crew.stage is Stage.INFER:
                self._fill_devices(crew)
            else:
                self._resize(crew)
            for worker in crew.workers:
                works = worker.tasks.values()
                unwanted = works and all(work.is_unwanted_in(crew.stage) for work in works)
                # What preprocess has begun is finished, unless its feed was cancelled.
                begun = crew.stage is Stage.PREPROCESS and any(
                    not work.is_unwanted_in(Stage.LOOKUP) for work in works
                )
                wasted = unwanted and TRAITS[crew.stage].disposable and not begun
                if wasted or (worker.state is WorkerState.RETIRING and not works):
                    self.stop(worker)

    def stop(self, worker: Worker) -> None:
        if worker.move(WorkerState.STOPPED):
            worker.tasks.clear()
            gently = worker.crew.stage is Stage.WRITE and self._info.custom_write
            self._pool.stop(worker.handle, gently)

    def forget(self, worker: Worker) -> None:
        del self.workers[worker.handle]
        worker.crew.workers.remove(worker)

    def _fill_devices(self, crew: Crew) -> None:
        # A user's own `preprocess` may drop every record, and then the model is never needed.
        is_coming = self._info.built_in and self._crews[Stage.PREPROCESS].has_queued
        if crew.has_queued or self.keep_warm or is_coming:
            vacant = list(self.devices)
            for worker in crew.workers:  # A retiring one still holds its device's memory.
                if worker.device in vacant:
                    vacant.remove(worker.device)
            for device in vacant:
                self._start(crew, device)

    def _resize(self, crew: Crew) -> None:
        if crew.stage is Stage.INPUT and crew.has_queued:
            blocks = sum(
                isinstance(each.order, Identify) for each in (*crew.queued(), *crew.under_way())
            )
            wanted = min(self._most_identifiers, 1 + blocks // _BLOCKS_AN_IDENTIFIER)
            crew.thread_processes = max(crew.thread_processes, wanted)
            if crew.slots < 2 * wanted:
                crew.slots, crew.reason = 2 * wanted, "much of the input was waiting to be read"
        active = crew.active
        if len(active) > crew.processes:
            min(active, key=lambda worker: len(worker.tasks)).move(WorkerState.RETIRING)
        elif (missing := crew.processes - len(crew.workers if crew.serial else active)) > 0:
            # Later stages start with the first, so that their start-ups overlap.
            soon = self.keep_warm or (
                crew.stage is not Stage.INPUT and self._crews[Stage.PREPROCESS].has_queued
            )
            sliced = crew.stage is Stage.PREPROCESS
            waiting = sum(len(work.pick) if sliced else 1 for work in crew.queued())
            idle = sum(not worker.tasks for worker in active)
            for _ in range(min(missing, max(waiting - idle, soon and not active))):
                self._start(crew, None)

    def _start(self, crew: Crew, device: Device | None) -> None:
        hook = {Stage.INPUT: "setup_db", Stage.WRITE: "write"}.get(crew.stage)
        role = Role(
            crew.stage,
            self._settings,
            self._spec if hook is None or hook in self._info.hooks else None,
            self._info,
            Stage.WRITE in self._crews,
            device,
            self.consumer_cores,
            first_batch(self._settings, device).value if device and not self.timid else 1,
            self.devices.count(device) if device else 1,
            self.profiled,
            self.model_revision,
        )
        worker = Worker(self._pool.start(role), crew, device)
        self.workers[worker.handle] = worker
        crew.workers.append(worker)
