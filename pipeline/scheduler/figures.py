"""Meters the stages' time, and gives outsiders a frozen view of it."""

from msgspec import Struct
from msgspec.structs import replace

from pipeline.protocol.messages import Credit, Device, RemoteFigures, Sampled
from pipeline.protocol.orders import Check, Listen, Prepare
from pipeline.protocol.stages import Priority, Stage
from pipeline.scheduler.flow import Flow
from pipeline.scheduler.groups import Meter, WorkerGroup, WorkerState


class StageFigures(Struct, frozen=True):
    stage: Stage
    slots: int
    processes: int
    queue_fill: float
    meter: Meter
    reason: str
    sampled: Sampled


class Figures(Struct, frozen=True):
    stages: list[StageFigures]
    consumers: list[tuple[Device, Credit]]
    load_seconds: float  # The total time in which every consumer was loading its model.
    waiting_for: str | None
    advice: str

    @property
    def remote(self) -> RemoteFigures | None:
        return next((credit.remote for _, credit in self.consumers if credit.remote), None)


def figures_of(flow: Flow, load_seconds: float, waiting_for: str | None, advice: str) -> Figures:
    groups = flow.groups.values()
    stages = [
        StageFigures(
            group.stage,
            group.slots,
            len(group.workers),
            flow.queue_fill(group),
            replace(group.meter),
            group.reason,
            group.sampled,
        )
        for group in groups
    ]
    workers = [worker for group in groups for worker in group.workers]
    consumers = [(worker.device, worker.credit) for worker in workers if worker.device]
    return Figures(stages, consumers, load_seconds, waiting_for, advice)


def meter(group: WorkerGroup, elapsed: float) -> None:
    busy = _occupancy(group)
    group.meter.elapsed += elapsed
    if group.stage is not Stage.INFER:  # A consumer says itself how busy its device is.
        group.meter.busy += elapsed * busy
    if group.is_blocked:
        group.meter.blocked += elapsed * (1 - busy)
    elif group.queues[Priority.BULK]:
        group.meter.backlog += elapsed


def is_loading(group: WorkerGroup) -> bool:
    return bool(group.workers) and all(each.state is WorkerState.STARTING for each in group.workers)


def _occupancy(group: WorkerGroup) -> float:
    if not group.threaded:
        return min(1.0, sum(bool(each.tasks) for each in group.workers) / group.slots)
    works = [work for work in group.under_way() if not isinstance(work.order, Prepare | Listen)]
    if any(not isinstance(work.order, Check | None) for work in works):
        return 1.0  # The input is being read, and every other stage depends on that.
    return min(1.0, len(works) / group.slots)
