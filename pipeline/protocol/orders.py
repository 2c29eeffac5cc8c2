"""What the input stage is asked to do, and what it answers."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field

from pipeline.core.errors import PipelineError
from pipeline.core.settings import InputSettings


class Source(Struct, frozen=True):
    path: str  # Where the bytes are now.
    name: str  # What the user calls it.
    folder: str  # What `Job.path` resolves against.
    partition: str = ""  # The `name=value` folders between the input and this file.
    input: str = ""  # The file or the folder that the user named.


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


class Revisions(Struct, frozen=True):
    """Of a built-in job's model. Each is empty if it is not known."""

    chosen: str = ""
    unpinned: str = ""  # What a worker finds by itself.
    of_main: str = ""  # What a release that noted no revision has used.


class Survey(Struct, frozen=True):
    """The state of the collection when a run starts."""

    empty: bool
    parts: bool | None  # None where that may change meanwhile.
    generation: bytes
    revisions: Revisions = Revisions()  # Only the first Prepare looks for these.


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
    job: str = ""  # Its name.
    ids_may_repeat: Literal["", "view", "sharded"] = ""
    since: int = 0  # A time of the replica set's. Reads see all that was written until then.

    @property
    def in_place(self) -> bool:
        return self.is_results and self.is_keyed_by_id


class Inspect(Struct, frozen=True):
    """Refuse a query that cannot work."""

    query: Query
    needs_fields: tuple[str, ...] = ()  # Some document must have each.


class Inspected(Struct, frozen=True):
    documents: int  # An estimate, without the filter.
    now: int  # The replica set's time. 0 on a standalone.
    has_stream: bool
    ids_may_repeat: Literal["", "view", "sharded"]


class Origin(Struct, frozen=True):
    """A source, as marks and the catalog know it."""

    digest: bytes
    name: str
    filter: bytes = b""  # A digest of what picks its records. Another filter is the same source.
    is_folder: bool = False


class Enroll(Struct, frozen=True):
    """Enter the job and a source in the catalog, before a pass. The answer is a Standing."""

    origin: Origin | None  # None for a retry, which is no pass.
    revisions: Revisions
    query: Query | None
    after: tuple[str, ...]
    is_empty: bool  # The results' collection is.
    is_routine: bool  # A running sync's further pass, which usually finds nothing to do.
    is_live: bool  # So a job that it comes after may yet be started.


class Stamp(Struct, frozen=True):
    """What a feed's results say of themselves, beside their fingerprints."""

    source: bytes = b""
    revision: bytes = b""
    after: tuple[str, ...] = ()
    has_other_options: bool = False  # Than the stored results have. It is not stored.


class Upstream(Struct, frozen=True):
    """A job that another comes after, and what tells whether its result is up to date."""

    name: str
    salt: bytes | None = None  # None if it does not work in place, so that any result will do.
    hidden_state: bytes = b""
    fields: tuple[str, ...] | None = None
    revisions: frozenset[bytes] | None = None


class Standing(Struct, frozen=True):
    """What the catalog says of a job and one of its sources. In marks, b"" stands for none."""

    stamp: Stamp = Stamp()
    revisions: frozenset[bytes] | None = None  # Those that are up to date. None for any.
    sources: frozenset[bytes] = frozenset()  # Whose results are this source's own.
    upstream: tuple[Upstream, ...] = ()
    is_filter_changed: bool = False  # Since the guard last let a pass remove.
    results_when_refused: int | None = None  # If the guard has refused since then.
    remarks: tuple[str, ...] = ()


class NoteJudgement(Struct, frozen=True):
    """Keep in the catalog what a sweep has decided about a source."""

    source: bytes
    inherited: frozenset[bytes]
    results_when_refused: int | None


class NoteComplete(Struct, frozen=True):
    """Keep in the catalog that a pass has reached its end."""


class Noted(Struct, frozen=True):
    pass


class Look(Struct, frozen=True):
    """Find what changes behind a sync's back. The answer is an Identity."""

    query: Query | None
    after: tuple[str, ...]


class Identity(Struct, frozen=True):
    source: bytes  # The UUIDs of the collections, which are empty for one that is not there.
    results: bytes
    epochs: bytes  # They change with a job's options, and with `recompute` and `remove`.


class LookAtJoined(Struct, frozen=True):
    """Find whether any of these collections has changed since it had this state."""

    states: dict[str, bytes]


class JoinedStates(Struct, frozen=True):
    states: dict[str, bytes]
    have_changed: bool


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
    standing: Standing = Standing()
    may_remove: bool = True  # Otherwise those of the `ids` that are gone are only counted.


class Fetched(Struct, frozen=True):
    blocks: list[Block]  # At most one of records, and one of those of the `ids` that are gone.
    ids: list[list[Id]]  # Of each block.
    unchanged: int
    go_on: Sequence[Id]  # The last of a page that is not the end, or the `ids` that did not fit.
    own_fields: frozenset[str]  # Which the job had set in them.
    spared: int = 0  # Of the `ids`: those that are gone, but whose results are to stay for now.
    waiting: int = 0  # For a job that this one comes after.


class Listen(Struct, frozen=True):
    """Wait a while for changes after a place in the change stream, or else `query.since`."""

    query: Query
    token: bytes | None
    own_fields: frozenset[str]


class StreamEvents(Struct, frozen=True):
    ids: list[Id]
    token: bytes | None
    time: int  # Of the last change.
    lost: str = ""  # Why the stream cannot go on from there.
    is_refused: bool = False  # So asking again at once would be no use.


class Sweep(Struct, frozen=True):
    """Find the results, and the open failures, whose records are not among these."""

    records: Query | list[Block]
    target: str
    scratch: str
    first_row: int
    sources: frozenset[bytes]  # Whose open failures count.
    needs_every_key: bool = True  # Files that could not be read still have their names.


class Share(Struct):
    """The results that one source has made."""

    results: int = 0
    gone: int = 0  # Those whose keys the source that is being synced does not hold.
    blocks: list[Block] = field(default_factory=list)  # Of those keys.


class Swept(Struct, frozen=True):
    shares: dict[bytes, Share]  # By the digests of their sources.
    failed: list[Block]  # The keys that are gone, and have an open failure but no result.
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
    standing: Standing = Standing()
    drops: str = ""  # The file in which a running sync remembers the records that were dropped.


Staging = Read | Walk | Copy | Recall
OfCatalog = Enroll | NoteJudgement | NoteComplete | Look
OfCollection = Inspect | Fetch | Listen | Sweep | LookAtJoined
Question = Prepare | Staging | Identify | Deduplicate | OfCollection | OfCatalog
Order = Question | Check
FromCatalog = Standing | Noted | Identity
FromCollection = Inspected | Fetched | StreamEvents | Swept | JoinedStates
Answer = Survey | ReadThrough | Block | Replaced | FromCollection | FromCatalog | Refused
