"""What the input stage is asked to do, and what it answers."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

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


class Block(Struct):
    """Some thousands of consecutive records, staged on disk."""

    first_row: int
    count: int
    folder: str
    records: Extent
    index: Extent | None = None
    span: tuple[Any, Any] | None = None  # Its first and last key, if they ascend.


class Survey(Struct, frozen=True):
    """The state of the collection when a run starts."""

    empty: bool
    parts: bool
    generation: bytes


class Prepare(Struct):
    """Run `setup_db` if asked to. The answer is a Survey."""

    setup: bool


class Read(Struct):
    """Stage the sources' records. The answer is a list of Blocks, each also sent as it is ready."""

    sources: list[Source]
    settings: InputSettings
    scratch: str


class Identify(Struct):
    """Work out a block's keys and fingerprints. The answer is the Block, with its index."""

    block: Block
    broken: dict[int, str] = field(default_factory=dict)  # Records that end whoever reads them.


class Deduplicate(Struct):
    """Mark all but the last record of each key. The answer maps rows to the digests watched for."""

    blocks: list[Block]
    watched: set[bytes]


class Check(Struct):
    """Send on the records of a block that need work, or those of `rows` whatever is stored."""

    block: Block
    survey: Survey
    force: bool
    rows: Sequence[int] | None = None
