"""What every source does."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

from pipeline.host.loop import Steps
from pipeline.protocol.messages import Store
from pipeline.protocol.orders import Block, Query, Sweep, Swept
from pipeline.runs.session import Session
from pipeline.state.ledger import Ledger, Request
from pipeline.state.presence import Presence

_ALWAYS_REMOVED = 100  # So few are more likely an edit than an accident.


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

    unchanged = 0  # Of `records`: those that it has found so itself, and gives in no block.
    expected = 0  # A guess at `records` in the end.
    destination = Store()
    needs_server = False  # To be read at all.
    is_shared = False  # Another feed stores results of the job meanwhile.
    withheld = ""  # Why a sync's pass removed nothing.
    is_refused = False  # That takes a decision of the user's.

    def __init__(self, place: Place, request: Request) -> None:
        self.place, self.request = place, request

    def blocks(self, eager: bool) -> Generator[Block | Settled | float, None, None]:
        """Yields seconds while it waits. `eager`: blocks are welcome before it has settled."""
        raise NotImplementedError

    def done(self, block: Block) -> None:
        """Each of the block's records has its outcome."""

    def _gone(
        self, records: Query | list[Block], first_row: int, gap: str = ""
    ) -> Steps[list[Block]]:
        """For a sync: the keys whose results are to go, unless the source looks damaged."""
        session, _, presence = self.place
        if gap or not self.records:
            self.withheld = f"Nothing was removed. {gap or 'The source has no records.'}"
            return []
        scratch, are_files = str(presence.scratch), bool(self.request.input.files)
        swept = yield from session.ask(
            Sweep(records, presence.target, scratch, first_row, not are_files)
        )
        assert isinstance(swept, Swept)
        most = session.settings.sync.max_removed_fraction
        if swept.keyless:
            self.withheld = (
                f"Nothing was removed, since {swept.keyless:,} of the records could not be read, "
                "and any result may be theirs. `pipeline failures` lists them."
            )
        elif swept.gone > max(_ALWAYS_REMOVED, most * swept.results):
            self.is_refused = True
            self.withheld = (
                f"Nothing was removed, since {swept.gone:,} of {swept.results:,} results would go, "
                f"and sync.max_removed_fraction is {most:g}. If their records are meant to be "
                "gone, set it to 1."
            )
        elif swept.gone and session.info.custom_write:
            self.withheld = (
                f"{swept.gone:,} of the records are gone, but what the job's own write made of "
                "them stays."
            )
            return swept.blocks
        else:
            return swept.blocks
        return []
