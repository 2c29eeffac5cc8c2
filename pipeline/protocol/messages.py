"""What the supervisor and its workers say to each other."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field

from pipeline.core.errors import PipelineError
from pipeline.core.settings import Settings
from pipeline.definition.spec import JobInfo, JobSpec


class Device(Struct, frozen=True):
    """A place where one consumer runs."""

    label: str  # "cpu", or "GPU 0 (its name)".
    uuid: str = ""  # Empty for the CPU.
    total_bytes: int = 0
    free_bytes: int = 0


class Role(Struct, frozen=True):
    """A worker's first message: what it is to be."""

    stage: str
    settings: Settings
    spec: JobSpec | None  # None for a worker that runs no user code.
    info: JobInfo
    stores: bool  # False for `pipeline.map`.
    device: Device | None = None
    cores: int = 1
    first_batch: int = 1
    consumers: int = 1  # On its device.


class Payload(Struct, frozen=True):
    """Where a pickled chunk lies in shared memory: (offset, length) of it and of its arrays."""

    pickle: tuple[int, int]
    buffers: tuple[tuple[int, int], ...]
    serial: bytes  # Tells it from an earlier chunk in the same place.

    @property
    def nbytes(self) -> int:
        return self.pickle[1] + sum(length for _, length in self.buffers)


class Task(Struct):
    """Work on some of a chunk's records, or an order for the input stage."""

    id: int
    payload: Any
    pick: Sequence[int] = ()  # Indices into the chunk.
    folder: str = ""
    isolated: bool = False  # Nothing else runs in the process meanwhile.
    singly: bool = False  # One record a call.
    items: int = 0  # The consumer's credit that it uses.
    slab: int = 0  # Where the output goes.


class Drain(Struct):
    """Whether a consumer should stop waiting for fuller batches."""

    on: bool


class Cores(Struct):
    """How many cores a consumer on the CPU may use now."""

    count: int


class Failure(Struct, frozen=True):
    row: int
    stage: str
    error: str
    traceback: str = ""


class Described(Struct):
    """From the template, once it has imported the job."""

    info: JobInfo
    forkable: bool


class Ready(Struct):
    pass


class Done(Struct):
    task: int
    payload: Any = None
    rows: Sequence[int] = ()  # Of the records that go on.
    items: int = 0
    nbytes: int = 0
    failures: list[Failure] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # Of the records that end here.
    joins: dict[str, tuple[int, int, str]] = field(default_factory=dict)  # Asked, matched, a hint.
    seconds: float = 0.0
    seconds_without_core: float = 0.0  # Of those.
    answer: Any = None  # To an order.


class Credit(Struct):
    """A consumer's credit, and its figures."""

    items: int  # How many more it wants.
    received: int  # How many it had been sent when it said so.
    busy_seconds: float
    finished: int
    batch_size: float
    streams: int
    free_bytes: int


class Waiting(Struct):
    """A thread cannot go on, for a reason that is no record's fault. No reason ends the wait."""

    thread: int
    reason: str = ""
    outage: bool = False  # It counts toward mongo.outage_seconds.


class Notice(Struct):
    text: str


class Fatal(Struct):
    error: PipelineError


class Unusable(Struct):
    """The job's framework cannot use the consumer's GPU."""

    reason: str


class Poisoned(Struct):
    """The process can do no more work, and is about to exit."""

    error: str
    traceback: str


Cause = Literal["innocent", "killed", "memory", "crashed", "hung"]


class Died(Struct):
    """From the pool: a worker is gone."""

    cause: Cause
    error: str
    traceback: str = ""
    running: dict[int, list[int] | None] = field(default_factory=dict)  # Task: indices, or all.
    alone: bool = True  # At most one call was under way.


class Usage(Struct):
    """From the pool: what a worker has used."""

    cpu_seconds: float
    memory_bytes: int
    bloated: bool  # It should be replaced once its work is done.


class Lost(Struct):
    """From the pool: a task's input is gone, with the node that held it."""

    task: int
