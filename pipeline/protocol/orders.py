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
    gone: bool = False  # It holds only keys, whose records have left the source.

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + self.count)


class Survey(Struct, frozen=True):
    """The state of the collection when a run starts."""

    empty: bool
    parts: bool | None  # None where that may change meanwhile.
    generation: bytes


class Prepare(Struct, frozen=True):
    """Run `setup_db` if asked to. The answer is a Survey."""

    setup: bool


class Read(Struct, frozen=True):
    """Stage the sources' records. Each block is sent as it is ready, and then ReadThrough."""

    sources: list[Source]
    settings: InputSettings
    scratch: str
    limit: int | None = None


class Walk(Struct, frozen=True):
    """As Read, with a record for each file in a folder that matches `settings.files`."""

    folder: str
    settings: InputSettings
    scratch: str
    target: str
    limit: int | None = None
    only: frozenset[str] | None = None


class Query(Struct, frozen=True):
    """Which documents are records, and how much of each."""

    database: str
    collection: str
    where: str | None
    fields: tuple[str, ...] | None
    is_results: bool  # The job merges into this same collection.
    is_keyed_by_id: bool  # So no two records have one key, and a deleted one's key is known.
    since: int = 0  # A time of the replica set's. Reads see all that was written until then.

    @property
    def in_place(self) -> bool:
        return self.is_results and self.is_keyed_by_id


class Inspect(Struct, frozen=True):
    """Refuse a query that cannot work."""

    query: Query


class Inspected(Struct, frozen=True):
    documents: int  # An estimate, without the filter.
    now: int  # The replica set's time. 0 on a standalone.
    has_stream: bool
    identity: bytes  # It changes when the source or the results are dropped.


class Copy(Struct, frozen=True):
    """As Read, with a collection's documents."""

    query: Query
    scratch: str
    limit: int | None


Id = bytes  # The BSON of {"_id": ...}, which the supervisor can compare without reading it.


class Fetch(Struct, frozen=True):
    """Stage and identify the documents with these `ids`, or else the next after an `_id`."""

    query: Query
    file: str
    first_row: int
    ids: Sequence[Id] | None = None
    after: Id | None = None
    limit: int = 0
    busy: frozenset[Id] | None = None  # These are left out. With None, nobody wants `Fetched.ids`.
    only_changed: bool = False  # In place: stage none whose own mark says that it is unchanged.


class Fetched(Struct, frozen=True):
    blocks: list[Block]  # At most one of records, and one of those of the `ids` that are gone.
    ids: list[list[Id]]  # Of each block.
    unchanged: int
    go_on: Sequence[Id]  # The last of a page that is not the end, or the `ids` that did not fit.
    own_fields: frozenset[str]  # Which the job had set in them.
    is_empty: bool = False  # The collection is, so none was taken to be gone.


class Listen(Struct, frozen=True):
    """Wait a while for changes after a place in the change stream, or else `query.since`."""

    query: Query
    token: bytes | None
    own_fields: frozenset[str]


class Heard(Struct, frozen=True):
    ids: list[Id]
    token: bytes | None
    time: int  # Of the last change.
    lost: str = ""  # Why the stream cannot go on from there.


class Sweep(Struct, frozen=True):
    """Find the results, and the open failures, whose records are not among these."""

    records: Query | list[Block]
    target: str
    scratch: str
    first_row: int
    heeds_keyless: bool = True


class Swept(Struct, frozen=True):
    blocks: list[Block]
    results: int
    gone: int  # Of those.
    keyless: int = 0  # Records that could not be read, and might be any result's.


class Recall(Struct, frozen=True):
    """As Read, with the records of open failures: those of a run, or of all if it is None."""

    run: int | None
    target: str
    scratch: str


class ReadThrough(Struct, frozen=True):
    gap: str = ""  # What could not be read, though the rest was.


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
    mirror: bool = False  # What is gone loses its results, and what failed as it is now is left.


Staging = Read | Walk | Copy | Recall
Question = Prepare | Staging | Identify | Deduplicate | Inspect | Fetch | Listen | Sweep
Order = Question | Check
Answer = Survey | ReadThrough | Block | Replaced | Inspected | Fetched | Heard | Swept | Refused
