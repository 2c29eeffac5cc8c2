"""What the input stage is asked to do, and what it answers."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from pipeline.core.errors import PipelineError
from pipeline.core.settings import InputSettings


class Source(Struct, frozen=True):
    path: str  # Where the bytes are now.
    name: str  # What the user calls it.
    folder: str  # What `Job.path` resolves against.
    partition: str = ""  # The `name=value` folders between the input and this file.


class Extent(Struct, frozen=True):
    file: str
    offset: int
    length: int


class Block(Struct, frozen=True):
    """Some thousands of consecutive records, staged on disk."""

    first_row: int
    count: int
    folder: str
    records: Extent
    index: Extent | None = None
    span: tuple[Any, Any] | None = None  # Its first and last key, if they ascend.

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + self.count)


class Survey(Struct, frozen=True):
    """The state of the collection when a run starts."""

    empty: bool
    parts: bool
    generation: bytes


class Prepare(Struct, frozen=True):
    """Run `setup_db` if asked to. The answer is a Survey."""

    setup: bool


class Read(Struct, frozen=True):
    """Stage the sources' records. Each block is sent as it is ready, and then ReadThrough."""

    sources: list[Source]
    settings: InputSettings
    scratch: str


class Recall(Struct, frozen=True):
    """As Read, with the records of open failures: those of a run, or of all if it is None."""

    run: int | None
    target: str
    scratch: str


class ReadThrough(Struct, frozen=True):
    pass


class Identify(Struct, frozen=True):
    """Work out a block's keys and fingerprints. The answer is the Block, with its index."""

    block: Block
    broken: dict[int, str] = field(default_factory=dict)  # Records that end whoever reads them.


class Deduplicate(Struct, frozen=True):
    """Mark all but the last record of each key."""

    blocks: list[Block]
    begun: int  # The rows before this one were checked without the marks.


class Replaced(Struct, frozen=True):
    """Those of the rows that were begun which a later one replaces."""

    rows: list[int]


class Refused(Struct, frozen=True):
    """The answer to any order whose input cannot be worked through. The workers go on."""

    error: PipelineError


class Check(Struct, frozen=True):
    """Send on the records of a block that need work, or those of `rows` whatever is stored."""

    block: Block
    survey: Survey
    force: bool = False
    failures_of: str = ""  # The target, if the ledger has open failures of it.
    rows: Sequence[int] | None = None


Question = Prepare | Read | Recall | Identify | Deduplicate
Order = Question | Check
Answer = Survey | ReadThrough | Block | Replaced | Refused
