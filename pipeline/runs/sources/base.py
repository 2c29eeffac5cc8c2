"""What every source does."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

from pipeline.protocol.orders import Block
from pipeline.runs.session import Session
from pipeline.state.ledger import Ledger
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


class Source:
    """Gives blocks of records, numbered from row 0, that can be read again until they are done."""

    is_settled = True  # Until it is, the blocks that it gives are worked on but not written.
    records = 0  # As far as it knows.
    is_counted = False
    reading_seconds = 0.0  # Spent in the supervisor's own process.

    def __init__(self, place: Place) -> None:
        self.place = place

    def blocks(self, eager: bool) -> Generator[Block | Settled | float, None, None]:
        """Yields seconds while it waits. `eager`: blocks are welcome before it has settled."""
        raise NotImplementedError
