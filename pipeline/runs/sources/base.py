"""What every source does."""

from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol

from pipeline.host.loop import Steps
from pipeline.protocol.orders import Block, Query, Standing
from pipeline.runs.session import Session
from pipeline.state.ledger import Ledger, Request
from pipeline.state.presence import Presence


class Place(NamedTuple):
    """What a run works with."""

    session: Session
    ledger: Ledger
    presence: Presence


class Settled(NamedTuple):
    """The input is sound, so results may be written."""

    replaced: Sequence[int] = ()  # Rows that were given already, and that later ones replace.
    afresh: bool = False  # The blocks that were given already do not count.


class RemovalJudge(Protocol):
    """What makes a run a sync's pass: it decides which results are to go."""

    withheld: str  # Why some were not removed.
    is_refused: bool  # That takes a decision of the user's.

    def judge(
        self, source: "RecordSource", records: Query | list[Block], first_row: int
    ) -> Steps[None]:
        """Before anything is written."""

    def leftovers(self, source: "RecordSource", gap: str) -> list[Block]:
        """The keys whose results are to go. `gap` says what could not be read, if anything."""


class RecordSource:
    """Gives blocks of records, numbered from row 0, that can be read again until they are done."""

    is_settled = True  # Until it is, the blocks that it gives are worked on but not written.
    records = 0  # As far as it knows.
    is_counted = False
    reading_seconds = 0.0  # Spent in the supervisor's own process.

    unchanged = 0  # Of `records`: those that it has found so itself, and gives in no block.
    expected = 0  # A guess at `records` in the end.
    query: Query | None = None  # Of a collection.
    waiting = 0  # Documents that are no records yet, because of `--after`.
    needs_server = False  # To be read at all.
    is_shared = False  # Another feed stores results of the job meanwhile.
    standing = Standing()  # The run sets it, before the first block that is to be written.
    sweeper: RemovalJudge | None = None

    def __init__(self, place: Place, request: Request) -> None:
        self.place, self.request = place, request

    def blocks(self, eager: bool) -> Generator[Block | Settled | float, None, None]:
        """Yields seconds while it waits. `eager`: blocks are welcome before it has settled."""
        raise NotImplementedError

    def done(self, block: Block) -> None:
        """Each of the block's records has its outcome."""
