"""Meters the stages' time, and gives outsiders a frozen view of it."""

from msgspec import Struct
from msgspec.structs import replace

from pipeline.protocol.messages import Credit, Device, Sampled
from pipeline.protocol.orders import Check, Listen, Prepare
from pipeline.protocol.stages import Priority, Stage
from pipeline.scheduler.crew import Crew, Meter, WorkerState
from pipeline.scheduler.flow import Flow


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
    load_seconds: float  # In which no consumer was ready, in all.
    waiting_for: str | None
    advice: str


def figures_of(flow: Flow, load_seconds: float, waiting_for: str | None, advice: str) -> Figures:
    crews = flow.crews.values()
    return Figures(
        [
            StageFigures(
                crew.stage,
                crew.slots,
                len(crew.workers),
                flow.queue_fill(crew),
                replace(crew.meter),
                crew.reason,
                crew.sampled,
            )
            for crew in crews
        ],
        [(each.device, each.credit) for crew in crews for each in crew.workers if each.device],
        load_seconds,
        waiting_for,
        advice,
    )


def meter(crew: Crew, elapsed: float) -> None:
    busy = _occupancy(crew)
    crew.meter.elapsed += elapsed
    if crew.stage is not Stage.INFER:  # A consumer says itself how busy its device is.
        crew.meter.busy += elapsed * busy
    if crew.is_blocked:
        crew.meter.blocked += elapsed * (1 - busy)
    elif crew.queues[Priority.BULK]:
        crew.meter.backlog += elapsed


def is_loading(crew: Crew) -> bool:
    return bool(crew.workers) and all(each.state is WorkerState.STARTING for each in crew.workers)


def _occupancy(crew: Crew) -> float:
    if not crew.threaded:
        return min(1.0, sum(bool(each.tasks) for each in crew.workers) / crew.slots)
    works = [work for work in crew.under_way() if not isinstance(work.order, Prepare | Listen)]
    if any(not isinstance(work.order, Check | None) for work in works):
        return 1.0  # All else waits for the reading.
    return min(1.0, len(works) / crew.slots)
