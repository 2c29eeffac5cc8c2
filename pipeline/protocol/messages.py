"""What the scheduler and its workers say to each other. Each message has one meaning."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from typing import Literal, NamedTuple

from msgspec import Struct, field

from pipeline.core.errors import PipelineError
from pipeline.core.settings import Settings
from pipeline.definition.spec import JobInfo, JobSpec
from pipeline.protocol.orders import Answer, Block, Order, Query, Stamp
from pipeline.protocol.stages import Priority, Stage

Parcel = object  # A chunk in transit, in its pool's own terms. A worker sees a Payload.
JoinTallies = dict[str, tuple[int, int, str]]  # Items asked for, items matched, and a hint.
Cause = Literal["innocent", "killed", "memory", "crashed", "hung"]


class Device(Struct, frozen=True):
    """A place where one consumer runs."""

    label: str  # "cpu", or "GPU 0 (its name)".
    uuid: str = ""  # Empty for the CPU.
    total_bytes: int = 0
    free_bytes: int = 0


class Payload(Struct, frozen=True):
    """Where a pickled chunk lies in shared memory: (offset, length) of it and of its arrays."""

    pickle: tuple[int, int]
    buffers: tuple[tuple[int, int], ...]
    serial: bytes  # Tells it from an earlier chunk in the same place.

    @property
    def nbytes(self) -> int:
        return self.pickle[1] + sum(length for _, length in self.buffers)


class Reusing(Struct, frozen=True):
    """How a feed's items may do without the model."""

    pass_id: int
    is_afresh: bool  # No stored result may be used.
    is_refresh: bool  # A record whose items are as they were last time is left as it is.
    may_pause: bool  # The user has not asked for reuse, so it is given up where it is slower.
    was_empty: bool = False  # The collection held nothing when the pass began.


class Store(Struct, frozen=True):
    """Results go where the job puts them."""

    in_place: Query | None = None  # Which is into the documents that this query read.
    stamp: Stamp = Stamp()
    reusing: Reusing | None = None


class Return(Struct, frozen=True):
    """Results go back to the feed, pickled."""


class Respond(Struct, frozen=True):
    """Results go back to the feed, as Extended JSON."""


Destination = Store | Return | Respond


class Ending(StrEnum):
    """How a record can end, other than by failing now. Each is a count of the summary."""

    STORED = "stored"
    UNCHANGED = "unchanged"
    DROPPED = "dropped"
    DUPLICATE = "duplicate"
    FAILED_BEFORE = "failed"
    DELETED = "deleted"  # Its document went while it was worked on. It counts as dropped.


class Failure(Struct, frozen=True):
    row: int
    stage: Stage
    error: str
    traceback: str = ""
    is_passing: bool = False  # Its file changed meanwhile, so the record may well be sound.


# To a worker.


class Role(Struct, frozen=True):
    """A worker's first message: what it is to be."""

    stage: Stage
    settings: Settings
    spec: JobSpec | None  # None for a worker that runs no user code.
    info: JobInfo
    stores: bool  # False where there is no write stage.
    device: Device | None = None
    cores: int = 1
    first_batch: int = 1
    consumers: int = 1  # On its device.
    profiled: bool = False
    model_revision: str = ""  # That a built-in job must load, once it is known.
    is_replacement: bool = False  # A worker of its stage has been ready before.


class Task(Struct, frozen=True):
    """Work on some of a chunk's records."""

    id: int
    parcel: Parcel
    pick: Sequence[int]  # Indices into the chunk.
    folder: str
    destination: Destination
    priority: Priority
    isolated: bool = False  # Nothing else runs in the process meanwhile.
    singly: bool = False  # One record a call.
    items: int = 0  # The consumer's credit that it uses.
    slab: int = 0  # Where the output goes.


class InputTask(Struct, frozen=True):
    """An order for the input stage."""

    id: int
    order: Order
    singly: bool = False
    slab: int = 0


class Drain(Struct, frozen=True):
    """Whether a consumer should stop waiting for fuller batches."""

    on: bool


class Cores(Struct, frozen=True):
    """How many cores a consumer on the CPU may use now."""

    count: int


class Withdraw(Struct, frozen=True):
    """Start no more calls to a remote model for these tasks, whose rest gets no outcome."""

    tasks: frozenset[int]
    with_calls_in_flight: bool  # Nobody wants their answers either.


class Leave(Struct, frozen=True):
    """Exit in the ordinary way, so that the files of a custom `write` are flushed."""


Instruction = Task | InputTask | Drain | Cores | Withdraw


# From a worker.


class Ready(Struct, frozen=True):
    advice: str = ""  # For a run's closing lines.


class Passed(Struct, frozen=True):
    """The records that go on to the next stage."""

    parcel: Parcel
    rows: Sequence[int]
    items: int
    nbytes: int


class Processed(Struct, frozen=True):
    """What became of each record of a task, or of a Check."""

    task: int
    passed: Passed | None = None
    ended: dict[Ending, Sequence[int]] = field(default_factory=dict)
    failures: Sequence[Failure] = ()
    failed_before: dict[int, bytes] = field(default_factory=dict)  # Rows, and their keys' digests.
    joins: JoinTallies = field(default_factory=dict)
    joined_collections: frozenset[str] = frozenset()
    counts: Counter[str] = field(default_factory=Counter)  # For the summary, beside its records.
    seconds: float = 0.0
    seconds_without_core: float = 0.0  # The part of `seconds` in which it waited for a core.


class Early(Struct, frozen=True):
    """What became of some of a task's records, while its others wait for slow calls."""

    task: int
    picked: Sequence[int]  # Indices into the task's chunk.
    report: Processed  # Its parcel is the Chunk itself, as the task's slab is for the rest.


class Answered(Struct, frozen=True):
    task: int
    answer: Answer


class Staged(Struct, frozen=True):
    """A block of a Read that is still going on."""

    task: int
    block: Block


class Choice(NamedTuple):
    what: str
    value: int
    reason: str


class Bound(StrEnum):
    """What keeps calls to a remote model from being made faster."""

    UNKNOWN = "unknown"
    THROUGHPUT = "throughput"
    REFUSALS = "refusals"
    RATE = "rate"
    CALLS_AT_ONCE = "limits.calls_at_once"
    CALLS_PER_MINUTE = "limits.calls_per_minute"


class RemoteFigures(Struct, frozen=True):
    calls_at_once: int  # How many are allowed.
    in_flight: int
    refused: int
    bound: Bound


class Credit(Struct, frozen=True):
    """How many more items a consumer wants, and its figures."""

    items: int = 0
    received: int = 0  # How many it had been sent when it said so.
    busy_seconds: float = 0.0
    finished: int = 0
    batch_size: float = 0.0
    streams: int = 0
    free_bytes: int = 0
    held_bytes: int = 0
    device_load: float = 1.0  # The share of the time in which the GPU computes, if it says.
    choices: Sequence[Choice] = ()
    remote: RemoteFigures | None = None


class Line(NamedTuple):
    file: str
    number: int
    function: str
    code: str


class Sampled(Struct, frozen=True):
    """The time spent on records since the last of these, and each of the job's lines' part."""

    seconds: float = 0.0
    lines: dict[Line, float] = field(default_factory=dict)

    def plus(self, more: "Sampled") -> "Sampled":
        added = {line: self.lines.get(line, 0.0) + each for line, each in more.lines.items()}
        return Sampled(self.seconds + more.seconds, self.lines | added)


class Waiting(Struct, frozen=True):
    """A thread cannot go on, for a reason that is no record's fault."""

    thread: int
    reason: str
    outage: bool = False  # It counts toward mongo.outage_seconds.
    refused_seconds: float = 0.0  # For how long every call has raised RetryLater.


class Resumed(Struct, frozen=True):
    thread: int


class Notice(Struct, frozen=True):
    text: str


class Fatal(Struct, frozen=True):
    error: PipelineError


class Unusable(Struct, frozen=True):
    """The job's framework cannot use the consumer's GPU."""

    reason: str


# From a worker, for its pool alone.


class Born(Struct, frozen=True):
    pid: int


class Described(Struct, frozen=True):
    """From the template, once it has imported the job."""

    info: JobInfo
    forkable: bool


class Poisoned(Struct, frozen=True):
    """The process can do no more work, and is about to exit."""

    error: str
    traceback: str


# From the pool, about a worker.


class Died(Struct, frozen=True):
    cause: Cause
    error: str
    traceback: str = ""
    running: dict[int, list[int] | None] = field(default_factory=dict)  # Task: indices, or all.
    alone: bool = True  # At most one call was under way.


class Usage(Struct, frozen=True):
    cpu_seconds: float = 0.0
    memory_bytes: int = 0
    bloated: bool = False  # It should be replaced once its work is done.


class Vanished(Struct, frozen=True):
    """A task's chunk is gone, with the node that held it."""

    task: int


Report = Ready | Processed | Early | Answered | Staged | Credit | Waiting | Resumed | Notice | Fatal
Event = Report | Sampled | Unusable | Died | Usage | Vanished
