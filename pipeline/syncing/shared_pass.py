"""A pass over a collection whose change stream is being followed meanwhile."""

import time
from collections import deque

from msgspec.structs import replace

from pipeline.host.loop import SOON, Steps
from pipeline.policy.chunking import MOST_RECORDS
from pipeline.protocol.orders import Block, Fetch, Fetched, Query
from pipeline.runs.sources.base import Place
from pipeline.runs.sources.collection import Collection
from pipeline.state.ledger import Request
from pipeline.syncing.holds import Holds

# A change to a record must wait while the pass holds it, so the pass holds only seconds of work.
_HELD_SECONDS = 4.0
_FEWEST_HELD = 512


class SharedCollection(Collection):
    is_shared = True

    def __init__(self, place: Place, request: Request, query: Query, holds: Holds) -> None:
        super().__init__(place, request, query)
        self._holds = holds
        self._finishes: deque[tuple[float, int]] = deque()  # When records finished, and how many.

    def done(self, block: Block) -> None:
        super().done(block)
        self._holds.let_go(block.records.file)
        self._finishes.append((time.monotonic(), block.count))

    def _page_size(self) -> Steps[int]:
        while self._held >= self._room():
            yield SOON
        return min(MOST_RECORDS, self._room() // 4)

    def _ask(self, order: Fetch) -> Steps[Fetched]:
        with (yield from self._holds.turn(self)):
            fetched = yield from super()._ask(replace(order, busy=self._holds.held_by_others(self)))
            hold(self._holds, self, fetched)
        self._finishes.append((time.monotonic(), fetched.unchanged + fetched.waiting))
        return fetched

    def _room(self) -> int:
        """How many records the pass may hold: as many as it finished in the last few seconds."""
        while self._finishes and self._finishes[0][0] < time.monotonic() - _HELD_SECONDS:
            self._finishes.popleft()
        return max(_FEWEST_HELD, sum(count for _, count in self._finishes))


def hold(holds: Holds, reader: object, fetched: Fetched) -> None:
    holds.own_fields |= fetched.own_fields
    for block, ids in zip(fetched.blocks, fetched.ids, strict=True):
        holds.take(reader, block.records.file, ids)
