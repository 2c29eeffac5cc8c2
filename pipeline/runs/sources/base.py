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

    withheld: str  # Why some results were not removed.
    is_refused: bool  # Removing them needs the user's decision.

    def judge(
        self, source: "RecordSource", records: Query | list[Block], first_row: int
    ) -> Steps[None]:
        """Finds the leftovers and decides on them, before anything is written."""

    def leftovers(self, source: "RecordSource", gap: str) -> list[Block]:
        """The keys whose results are to go. `gap` says what could not be read, if anything."""


class RecordSource:
    """Gives blocks of records, numbered from row 0, that can be read again until they are done."""

    is_settled = True  # Until it is, the blocks that it gives are worked on but not written.
    records = 0  # How many it has found so far.
    is_counted = False  # `records` is final.
    reading_seconds = 0.0  # The time spent reading in the supervisor's own process.

    unchanged = 0  # How many of `records` it has itself found unchanged, and gives in no block.
    expected = 0  # An estimate of the final `records`.
    query: Query | None = None  # Only a collection has one.
    waiting = 0  # How many documents wait for another job, because of `--after`.
    needs_server = False  # It cannot be read without MongoDB.
    is_shared = False  # Another feed stores results of the job meanwhile.
    standing = Standing()  # The run sets it, before the first block that is to be written.
    sweeper: RemovalJudge | None = None

    def __init__(self, place: Place, request: Request) -> None:
        self.place, self.request = place, request

    def blocks(self, eager: bool) -> Generator[Block | Settled | float, None, None]:
        """Yields blocks, and seconds to wait. With `eager`, some may come before `Settled`."""
        raise NotImplementedError

    def done(self, block: Block) -> None:
        """Called when each of the block's records has its outcome."""
