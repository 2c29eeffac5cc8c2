"""Keeps each stage at its size: starts workers when there is work for them, and retires them."""

import os

from pipeline.core.settings import Settings
from pipeline.definition.spec import JobInfo, JobSpec
from pipeline.host.gpus import REMOTE
from pipeline.pools.pool import Handle, Pool
from pipeline.pools.resources import first_batch
from pipeline.protocol.messages import Device, Role
from pipeline.protocol.orders import Identify
from pipeline.protocol.stages import TRAITS, Stage
from pipeline.scheduler.feed import FeedState
from pipeline.scheduler.groups import Worker, WorkerGroup, WorkerState

_MOST_IDENTIFIERS = 16
_BLOCKS_AN_IDENTIFIER = 3  # Fewer are identified before another process has started.


class Staffing:
    """It owns the workers, from their start until their death has been heard of."""

    def __init__(
        self,
        pool: Pool,
        groups: dict[Stage, WorkerGroup],
        devices: list[Device],
        job: tuple[Settings, JobSpec, JobInfo],
        cores: int,
    ) -> None:
        self._pool, self._groups, self.devices = pool, groups, devices
        self._settings, self._spec, self._info = job
        self._most_identifiers = min(cores, len(os.sched_getaffinity(0)), _MOST_IDENTIFIERS)
        self.workers: dict[Handle, Worker] = {}
        self.keep_warm = False  # Staff every stage even while it has no work.
        self.starts_small = False  # Consumers start with batches of one.
        self.profiled = False
        self.consumer_cores = 1
        self.model_revision = ""

    def review(self) -> None:
        for group in self._groups.values():
            if group.stage is Stage.INFER:
                self._fill_devices(group)
            else:
                self._resize(group)
            for worker in group.workers:
                has_retired = worker.state is WorkerState.RETIRING and not worker.tasks
                if has_retired or _is_wasting_its_time(worker):
                    self.stop(worker)

    def stop(self, worker: Worker) -> None:
        if worker.move(WorkerState.STOPPED):
            worker.tasks.clear()
            gently = worker.group.stage is Stage.WRITE and self._info.custom_write
            self._pool.stop(worker.handle, gently)

    def forget(self, worker: Worker) -> None:
        del self.workers[worker.handle]
        worker.group.workers.remove(worker)

    def _fill_devices(self, group: WorkerGroup) -> None:
        # A user's own `preprocess` may drop every record, and then the model is never needed.
        is_coming = self._info.built_in and self._groups[Stage.PREPROCESS].has_queued
        if group.has_queued or self.keep_warm or is_coming:
            vacant = list(self.devices)
            for worker in group.workers:  # A retiring one still holds its device's memory.
                if worker.device in vacant:
                    vacant.remove(worker.device)
            for device in vacant:
                self._start(group, device)

    def _resize(self, group: WorkerGroup) -> None:
        if group.stage is Stage.INPUT and group.has_queued:
            blocks = sum(
                isinstance(each.order, Identify) for each in (*group.queued(), *group.under_way())
            )
            wanted = min(self._most_identifiers, 1 + blocks // _BLOCKS_AN_IDENTIFIER)
            group.thread_processes = max(group.thread_processes, wanted)
            if group.slots < 2 * wanted:
                group.slots, group.reason = 2 * wanted, "much of the input was waiting to be read"
        active = group.active
        if len(active) > group.processes:
            min(active, key=lambda worker: len(worker.tasks)).move(WorkerState.RETIRING)
            return
        missing = group.processes - len(group.workers if group.serial else active)
        if missing > 0:
            for _ in range(min(missing, self._workers_wanted(group))):
                self._start(group, None)

    def _workers_wanted(self, group: WorkerGroup) -> int:
        """How many more workers would find something to do, now or soon."""
        if group.stage is Stage.PREPROCESS:  # Its work can be sliced down to single records.
            waiting = sum(len(work.pick) for work in group.queued())
        else:
            waiting = sum(1 for _ in group.queued())
        active = group.active
        idle = sum(not worker.tasks for worker in active)
        # Later stages start with the first, so that their start-ups overlap.
        is_coming = group.stage is not Stage.INPUT and self._groups[Stage.PREPROCESS].has_queued
        fewest = 1 if not active and (self.keep_warm or is_coming) else 0
        return max(waiting - idle, fewest)

    def _start(self, group: WorkerGroup, device: Device | None) -> None:
        hook = {Stage.INPUT: "setup_db", Stage.WRITE: "write"}.get(group.stage)
        role = Role(
            group.stage,
            self._settings,
            self._spec if hook is None or hook in self._info.hooks else None,
            self._info,
            Stage.WRITE in self._groups,
            device,
            self.consumer_cores,
            first_batch(self._settings, device).value if device and not self.starts_small else 1,
            self.devices.count(device) if device else 1,
            self.profiled,
            self.model_revision,
            group.was_ready,
        )
        worker = Worker(self._pool.start(role), group, device)
        self.workers[worker.handle] = worker
        group.workers.append(worker)


def _is_wasting_its_time(worker: Worker) -> bool:
    """Whether no feed wants any of its work, and it may be killed in the middle of that."""
    stage = worker.group.stage
    if not worker.tasks:
        return False
    is_cancelled = all(work.feed.state is FeedState.CANCELLED for work in worker.tasks.values())
    if not TRAITS[stage].disposable:  # A hook that is refused may never finish.
        return is_cancelled and worker.is_refused and worker.device != REMOTE
    if stage is Stage.PREPROCESS:  # What it has begun is finished, unless the feed was cancelled.
        return is_cancelled
    return all(work.is_unwanted_in(stage) for work in worker.tasks.values())
