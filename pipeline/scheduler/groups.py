"""A stage as the scheduler sees it: a queue for each priority, its workers, and a meter."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace

from pipeline.policy.blame import Replay
from pipeline.policy.chunking import Cost
from pipeline.policy.sizing import MOST_THREADS
from pipeline.pools.pool import Handle
from pipeline.protocol.messages import Credit, Device, Parcel, Sampled, Usage
from pipeline.protocol.orders import Check, Listen, Order
from pipeline.protocol.stages import TRAITS, Priority, Stage
from pipeline.scheduler.feed import Feed, FeedState

_MOST_OVERTAKEN = 8  # Then the work that waits behind urgent work has a turn.


class Work(Struct, frozen=True):
    """Some records of a chunk, or an order for the input stage. It is kept until it is done."""

    feed: Feed
    order: Order | None = None
    parcel: Parcel = None
    rows: Sequence[int] = ()  # The rows of the whole chunk, into which `pick` points.
    pick: Sequence[int] = ()
    folder: str = ""
    items: int = 0
    nbytes: int = 0
    isolated: bool = False
    singly: bool = False
    strikes: int = 0
    withdrawn_as: FeedState | None = None  # Its feed's state, as its consumer has been told it.

    @property
    def priority(self) -> Priority:
        """A question never waits behind records, which may be waiting for its answer."""
        return self.feed.priority if isinstance(self.order, Check | None) else Priority.CALL

    @property
    def is_waiting(self) -> bool:
        """Whether it only waits for changes, and so is no sign of load or of a stall."""
        return isinstance(self.order, Listen)

    def is_unwanted_in(self, stage: Stage) -> bool:
        unstarted = stage in (Stage.INPUT, Stage.PREPROCESS)
        state = self.feed.state
        return state is FeedState.CANCELLED or (state is FeedState.WINDING_DOWN and unstarted)

    def part(self, replay: Replay) -> Self:
        share = len(replay.pick) / len(self.pick)
        items, nbytes = round(self.items * share), round(self.nbytes * share)
        return replace(self, items=items, nbytes=nbytes, withdrawn_as=None, **replay._asdict())

    def narrowed(self, pick: Sequence[int]) -> Self:
        return self.part(Replay(pick, self.isolated, self.singly, self.strikes))


class WorkerState(Enum):
    STARTING = "it imports the job, or loads the model"
    READY = "it takes work"
    RETIRING = "it takes no more, and is stopped when it has none"
    STOPPED = "we have ended it: only its death is still of interest"


_MOVES = {
    WorkerState.STARTING: {WorkerState.READY, WorkerState.RETIRING, WorkerState.STOPPED},
    WorkerState.READY: {WorkerState.RETIRING, WorkerState.STOPPED},
    WorkerState.RETIRING: {WorkerState.STOPPED},
    WorkerState.STOPPED: set(),
}


class Worker(Struct, eq=False):
    handle: Handle
    group: "WorkerGroup"
    device: Device | None = None
    state: WorkerState = WorkerState.STARTING
    tasks: dict[int, Work] = field(default_factory=dict)
    usage: Usage = Usage()
    is_refused: bool = False  # All its calls have raised RetryLater for a while.
    # For a consumer:
    credit: Credit = Credit()
    sent_items: int = 0
    busy_when_finished: float = 0.0  # Its credit's busy seconds when an item last finished.
    draining: bool = False

    @property
    def is_available(self) -> bool:
        return self.state is WorkerState.READY and not any(
            work.isolated for work in self.tasks.values()
        )

    def move(self, state: WorkerState) -> bool:
        """Returns False, and does nothing, if the worker is already in or past that state."""
        allowed = state in _MOVES[self.state]
        if allowed:
            self.state = state
        return allowed


class Meter(Struct):
    """Running totals. The first three are seconds, weighted by the share of the stage's slots."""

    busy: float = 0.0
    blocked: float = 0.0
    backlog: float = 0.0
    elapsed: float = 0.0
    cpu_seconds: float = 0.0
    tasks: int = 0
    records: int = 0
    task_seconds: float = 0.0

    def since(self, earlier: "Meter") -> "Meter":
        return Meter(
            *(getattr(self, name) - getattr(earlier, name) for name in self.__struct_fields__)
        )


class WorkerGroup:
    """A stage's queues and workers. `slots` is how many tasks of one priority it does at once."""

    def __init__(self, stage: Stage, slots: int, own_hook: bool = False, serial: bool = False):
        self.stage, self.slots = stage, slots
        self.reason = "one for each device"  # Why it has that many slots.
        self.serial = serial  # Its hook never runs in more processes than it has slots.
        self.threaded = TRAITS[stage].threaded and not serial
        self.bulk = TRAITS[stage].bulk and not own_hook
        self.thread_processes = 1
        self.spare = 0  # Processes that bulk work leaves free, once urgent work has been seen.
        self.queues: dict[Priority, deque[Work]] = {priority: deque() for priority in Priority}
        self.overtaken = dict.fromkeys(Priority, 0)
        self.workers: list[Worker] = []
        self.meter = Meter()
        self.cost = Cost()
        self.sampled = Sampled()
        self.is_blocked = False
        self.early_deaths = 0
        self.was_ready = False

    @property
    def processes(self) -> int:
        if not self.threaded:
            return self.slots + self.spare
        return min(self.slots, max(self.thread_processes, math.ceil(self.slots / MOST_THREADS)))

    @property
    def active(self) -> list[Worker]:
        states = WorkerState.STARTING, WorkerState.READY
        return [worker for worker in self.workers if worker.state in states]

    @property
    def is_starting(self) -> bool:
        return any(worker.state is WorkerState.STARTING for worker in self.workers)

    @property
    def has_queued(self) -> bool:
        return any(self.queues.values())

    @property
    def has_work(self) -> bool:
        return self.has_queued or not all(work.is_waiting for work in self.under_way())

    def queued(self) -> Iterator[Work]:
        return (work for queue in self.queues.values() for work in queue)

    def under_way(self) -> Iterator[Work]:
        return (work for worker in self.workers for work in worker.tasks.values())

    def turns(self) -> list[Priority]:
        """The priorities that have work waiting, in the order in which to serve them."""
        waiting = [priority for priority, queue in self.queues.items() if queue]
        if len(waiting) > 1:
            waiting.sort(key=lambda priority: self.overtaken[priority] < _MOST_OVERTAKEN)
        return waiting

    def served(self, priority: Priority) -> None:
        self.overtaken[priority] = 0
        for other, queue in self.queues.items():
            if queue and other > priority:
                self.overtaken[other] += 1
