"""A stage as the supervisor sees it: a bounded queue, the workers behind it, and a meter."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from pipeline.policy.chunking import Cost
from pipeline.policy.sizing import MOST_THREADS
from pipeline.pools.pool import Handle
from pipeline.protocol.messages import Credit, Device, Usage


class Work(Struct):
    """Some records of a chunk, or an order for the input stage. It is kept until it is done."""

    payload: Any
    rows: Sequence[int] = ()  # Of the whole chunk.
    pick: Sequence[int] = ()
    folder: str = ""
    items: int = 0
    nbytes: int = 0
    isolated: bool = False
    singly: bool = False
    strikes: int = 0

    def part(
        self, pick: Sequence[int], isolated: bool = False, singly: bool = False, strikes: int = 0
    ) -> "Work":
        share = len(pick) / len(self.pick)
        items, nbytes = round(self.items * share), round(self.nbytes * share)
        return Work(
            self.payload, self.rows, pick, self.folder, items, nbytes, isolated, singly, strikes
        )


class Worker(Struct, eq=False):
    handle: Handle
    stage: "Stage"
    device: Device | None = None
    ready: bool = False
    retiring: bool = False  # It gets no more work, and goes when it has none.
    stopped: bool = False
    tasks: dict[int, Work] = field(default_factory=dict)
    usage: Usage = field(default_factory=lambda: Usage(0.0, 0, False))
    # For a consumer:
    appetite: Credit = field(default_factory=lambda: Credit(0, 0, 0.0, 0, 0.0, 0, 0))
    draining: bool = False

    @property
    def is_isolated(self) -> bool:
        return any(work.isolated for work in self.tasks.values())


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


class Stage:
    def __init__(self, name: str, slots: int, threaded: bool, bulk: bool = False) -> None:
        self.name, self.slots, self.threaded = name, slots, threaded
        self.bulk = bulk  # It runs no hook, and waits only for our own bulk calls to MongoDB.
        self.serial = False  # Its hook may never run in more processes than it has slots.
        self.thread_processes = 1
        self.queue: deque[Work] = deque()
        self.workers: list[Worker] = []
        self.meter = Meter()
        self.cost = Cost()
        self.is_blocked = False
        self.early_deaths = 0

    @property
    def processes(self) -> int:
        if not self.threaded:
            return self.slots
        return min(self.slots, max(self.thread_processes, -(-self.slots // MOST_THREADS)))

    @property
    def active(self) -> list[Worker]:
        return [worker for worker in self.workers if not worker.retiring]

    @property
    def under_way(self) -> int:
        return sum(len(worker.tasks) for worker in self.workers)

    @property
    def queued_bytes(self) -> int:
        return sum(work.nbytes for work in self.queue)

    @property
    def has_work(self) -> bool:
        return bool(self.queue) or any(worker.tasks for worker in self.workers)
