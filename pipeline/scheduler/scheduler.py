"""The scheduler: opens feeds, hears from the workers, and keeps the work moving."""

import time
from collections.abc import Callable, Iterable
from typing import assert_never

from pipeline.core import log
from pipeline.core.errors import CannotFinish, PipelineError, StoppedEarly
from pipeline.core.settings import Settings
from pipeline.definition.spec import JobInfo, JobSpec
from pipeline.host.gpus import CPU
from pipeline.host.vitals import idle_seconds
from pipeline.pools.pool import Handle, Pool
from pipeline.protocol import messages as said
from pipeline.protocol.messages import Destination, Event
from pipeline.protocol.orders import Check, Refused
from pipeline.protocol.stages import Priority, Stage, stages_of
from pipeline.scheduler import figures, replays
from pipeline.scheduler.feed import Feed, FeedState
from pipeline.scheduler.flow import Flow
from pipeline.scheduler.groups import Worker, WorkerGroup, WorkerState
from pipeline.scheduler.outcomes import Found, Lost, Reply
from pipeline.scheduler.plan import make_plan
from pipeline.scheduler.sizer import Sizer
from pipeline.scheduler.staffing import Staffing
from pipeline.scheduler.waits import Waits

_STALL_SECONDS = 20
_AboutTask = said.Processed | said.Early | said.Answered | said.Staged | said.Vanished


class Scheduler:
    """It runs no user code, does no work for each record, and never waits.

    Its owner's loop calls `advance` before it waits, and `hear` with the pool's events after.
    Nothing outside this package sees a stage, a queue or a worker, except through `figures`.
    """

    def __init__(
        self,
        pool: Pool,
        job: tuple[Settings, JobSpec, JobInfo],
        stores: bool,
        clock: Callable[[], float] = time.monotonic,
        idle_clock: Callable[[], float] = idle_seconds,
    ) -> None:
        settings, _, info = job
        self._pool, self._settings, self._clock = pool, settings, clock
        plan = make_plan(settings, pool.resources(info.needs_device), info)
        self.resources = plan.resources
        cores, memory = plan.resources.cores.value, plan.resources.memory.value
        groups = [
            WorkerGroup(stage, plan.slots_of(stage))
            for stage in (Stage.INPUT, *stages_of(info.hooks))
        ]
        if stores:
            slots = plan.slots_of(Stage.WRITE)
            groups.append(WorkerGroup(Stage.WRITE, slots, info.custom_write, info.serial_write))
        for group in groups:
            if group.stage in plan.slots:
                group.reason = plan.slots[group.stage].reason
        self._flow = Flow(pool, groups, memory, settings.limits.call_seconds)
        self._groups = self._flow.groups
        self._staffing = Staffing(pool, self._groups, list(plan.devices), job, cores)
        self._sizer = Sizer(
            self._groups, settings.workers, cores, memory, pool.elastic, clock, idle_clock
        )
        self._staffing.consumer_cores = self._sizer.consumer_cores
        self.waits = Waits(clock)
        self._siblings: list[said.Device] = []  # The device of each consumer that we have added.
        # Under a memory_fraction, a GPU's first consumer already has all that the job may use.
        self._may_add_siblings = settings.device.memory_fraction == 1
        self._is_sizing = False
        self._advice = ""
        self._load_seconds = 0.0
        self._metered_at = self._progress_at = clock()
        self._stall_seconds = _STALL_SECONDS
        self._notices: set[str] = set()

    @property
    def devices(self) -> list[said.Device]:
        return self._staffing.devices

    @property
    def joined_collections(self) -> frozenset[str]:
        """The full names of those that the job's `join` has read."""
        return frozenset(self._flow.joined_collections)

    @property
    def is_ready(self) -> bool:
        return all(group.active and not group.is_starting for group in self._groups.values())

    @property
    def has_workers(self) -> bool:
        return bool(self._staffing.workers)

    def open(self, priority: Priority, destination: Destination, held: bool = False) -> Feed:
        """The caller must cancel the feed when it is done with it."""
        feed = Feed(self._flow, priority, destination, held)
        self._flow.feeds.append(feed)
        return feed

    def keep_warm(self) -> None:
        """Start every worker now, and replace those that die even while there is no work."""
        self._staffing.keep_warm = True

    def pin_model(self, revision: str, is_another: bool) -> None:
        """Have new workers load this revision. If it `is_another` than the running workers
        have loaded, they are replaced."""
        self._staffing.model_revision = revision
        if not is_another:
            return
        for worker in self._staffing.workers.values():
            if worker.group.stage in (Stage.PREPROCESS, Stage.INFER):
                worker.move(WorkerState.RETIRING)

    def profile(self) -> None:
        """Workers that start from now on say which of the job's lines take their time."""
        self._staffing.profiled = True

    def raise_fault(self) -> None:
        if self._flow.fault:
            raise self._flow.fault

    def figures(self) -> figures.Figures:
        self._meter()
        return figures.figures_of(self._flow, self._load_seconds, self.waits.reason, self._advice)

    def rest(self) -> None:
        """One input has ended: give memory back, and warn afresh for the next."""
        self._notices.clear()
        self._pool.rest()

    def dismiss(self) -> None:
        """Cancel every feed, and end all the workers. They start again if more work comes."""
        self._staffing.keep_warm, self._flow.fault = False, None
        for feed in list(self._flow.feeds):
            feed.cancel()
        for worker in self._staffing.workers.values():
            self._staffing.stop(worker)
            worker.group.early_deaths = 0

    def advance(self) -> None:
        self._meter()
        if not self._flow.fault:
            self._staffing.review()
            self._flow.dispatch()

    def hear(self, events: Iterable[tuple[Handle, Event]]) -> None:
        self._meter()
        for handle, event in events:
            if worker := self._staffing.workers.get(handle):
                try:
                    self._hear(worker, event)
                except PipelineError as error:
                    self.fail(error)
        self.waits.remind()
        busy = [group for group in self._groups.values() if group.has_work]
        self._review_sizes(bool(busy))
        self._report_a_stall(busy)

    def fail(self, error: PipelineError) -> None:
        """Stop every feed, until `dismiss`."""
        self._flow.fault = self._flow.fault or error

    def _hear(self, worker: Worker, event: Event) -> None:
        if worker.state is WorkerState.STOPPED and not isinstance(event, said.Died):
            return
        match event:
            case (
                said.Processed() | said.Early() | said.Answered() | said.Staged() | said.Vanished()
            ):
                self._progress_at, self._stall_seconds = self._clock(), _STALL_SECONDS
                # A task that is not there has been answered already.
                if event.task in worker.tasks:
                    self._about_task(worker, event)
            case said.Credit():
                self._credit(worker, event)
            case said.Usage():
                self._usage(worker, event)
            case said.Sampled():
                worker.group.sampled = worker.group.sampled.plus(event)
            case said.Ready():
                worker.move(WorkerState.READY)
                worker.group.early_deaths, worker.group.was_ready = 0, True
                self._advice = event.advice or self._advice
            case said.Waiting() | said.Resumed():
                worker.is_refused = isinstance(event, said.Waiting) and event.refused_seconds > 0
                self.waits.heard(worker, event)
            case said.Notice():
                self._warn_once(event.text)
            case said.Unusable():
                self._unusable(worker, event.reason)
            case said.Fatal():
                self._fatal(worker, event.error)
            case said.Died():
                self._died(worker, event)
            case _:
                assert_never(event)

    def _about_task(self, worker: Worker, event: _AboutTask) -> None:
        if isinstance(event, said.Early):
            self._flow.processed_early(worker, event)
            return
        if isinstance(event, said.Staged):
            worker.tasks[event.task].feed.deliver(Found(event.block))
            return
        work = worker.tasks.pop(event.task)
        if isinstance(event, said.Processed):
            self._flow.processed(worker.group, work, event)
        elif isinstance(event, said.Vanished):
            worker.sent_items -= work.items
            work.feed.deliver(Lost([work.rows[at] for at in work.pick]))
        elif isinstance(event.answer, Refused):
            work.feed.error = event.answer.error
        else:
            assert not isinstance(work.order, Check | None)
            work.feed.deliver(Reply(work.order, event.answer))

    def _credit(self, worker: Worker, credit: said.Credit) -> None:
        group = worker.group
        busy = credit.busy_seconds - worker.credit.busy_seconds
        if finished := credit.finished - worker.credit.finished:
            spent = credit.busy_seconds - worker.busy_when_finished
            group.cost = group.cost.plus(finished, spent, 0)
            worker.busy_when_finished = credit.busy_seconds
            self._progress_at = self._clock()
        group.meter.busy += busy / group.slots
        worker.credit = credit

    def _usage(self, worker: Worker, usage: said.Usage) -> None:
        if before := worker.usage.cpu_seconds:
            worker.group.meter.cpu_seconds += max(0.0, usage.cpu_seconds - before)
        worker.usage = usage
        if usage.bloated and worker.move(WorkerState.RETIRING):
            size = log.size(usage.memory_bytes)
            log.say(f"Recycling a {worker.group.stage} worker that has grown to {size}.")

    def _fatal(self, worker: Worker, error: PipelineError) -> None:
        if not isinstance(error, StoppedEarly) or not self._flow.feeds:
            raise error
        for feed in [work.feed for work in worker.tasks.values()] or self._flow.feeds:
            feed.error = feed.error or error
        self._staffing.stop(worker)

    def _died(self, worker: Worker, death: said.Died) -> None:
        group = worker.group
        self._staffing.forget(worker)
        self.waits.forget(worker)
        if worker.state is WorkerState.STOPPED:
            return
        if worker.state is WorkerState.STARTING:
            group.early_deaths += replays.DEATH_WEIGHTS[death.cause]
            if group.early_deaths >= replays.MOST_DEATH_WEIGHT:
                if worker.device:
                    what = "The model would not load"
                else:
                    what = f"A {group.stage} worker would not start"
                raise CannotFinish(f"{what}: {death.error}.\n{death.traceback}")
        self._warn_once(f"replacing a worker in {group.stage}: " + death.error.partition("\n")[0])
        if worker.device and death.cause in ("hung", "memory"):
            self._staffing.starts_small = True  # The batch's size may have been the cause.
        replays.replay(self._flow, worker, death)

    def _unusable(self, worker: Worker, reason: str) -> None:
        assert worker.device is not None
        label, is_sibling = worker.device.label, worker.device in self._siblings
        if self._settings.device.use != "auto" and not is_sibling:
            raise CannotFinish(f"Cannot use {label}: {reason}.")
        self._staffing.stop(worker)
        self.devices.remove(worker.device)
        if is_sibling:  # A card in exclusive mode allows one process.
            self._siblings.remove(worker.device)
            self._may_add_siblings = False
            log.say(f"Going on without the further consumer on {label}: {reason}.")
        else:
            instead = "" if self.devices else " The model runs on the CPU, which is far slower."
            log.warn(f"{label} IS NOT BEING USED: {reason}.{instead}")
        self._staffing.devices = self.devices or [CPU]
        worker.group.slots = len(self.devices)

    def _warn_once(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            log.warn(text)

    def _meter(self) -> None:
        now = self._clock()
        elapsed, self._metered_at = now - self._metered_at, now
        for group in self._groups.values():
            figures.meter(group, elapsed)
        if Stage.INFER in self._groups and figures.is_loading(self._groups[Stage.INFER]):
            self._load_seconds += elapsed

    def _review_sizes(self, has_work: bool) -> None:
        sizing = any(
            feed.priority is not Priority.CALL and feed.state is not FeedState.HELD
            for feed in self._flow.feeds
            if feed.expected or any(work.pick for work in self._flow.work_of(feed))
        )
        if sizing and not self._is_sizing:
            self._sizer.restart()
        self._is_sizing = sizing
        if sizing and has_work and not self.waits.reason:
            self._sizer.review()
        if self._may_add_siblings and (device := self._sizer.take_sibling()):
            self._siblings.append(device)
            log.say(f"Adding a consumer on {device.label}, which waits for the job's Python.")
            self.devices.append(device)
            self._groups[Stage.INFER].slots = len(self.devices)
            self._groups[Stage.INFER].reason = f"{device.label} waited for the job's Python"
        if self._staffing.consumer_cores != self._sizer.consumer_cores:
            self._staffing.consumer_cores = cores = self._sizer.consumer_cores
            for worker in self._groups[Stage.INFER].active:
                self._pool.send(worker.handle, said.Cores(cores))

    def _report_a_stall(self, busy: list[WorkerGroup]) -> None:
        now = self._clock()
        if self.waits.reason or not busy:
            self._progress_at = now
        elif now - self._progress_at > self._stall_seconds:
            self._stall_seconds *= 2
            what = f"the {busy[-1].stage} stage"
            if figures.is_loading(busy[-1]):
                what += " to load"
            moved = log.duration(now - self._progress_at)
            log.say(f"Waiting for {what}: no record has moved for {moved}.")
