"""One caller's way in and out of the scheduler."""

from collections.abc import Collection, Iterator, Sequence
from enum import Enum
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pipeline.core.errors import PipelineError
from pipeline.protocol.messages import Destination, Ending
from pipeline.protocol.orders import Check, Question
from pipeline.protocol.stages import Priority
from pipeline.scheduler.outcomes import Ended, Failed, Lost, Outcome

if TYPE_CHECKING:
    from pipeline.scheduler.flow import Flow


class FeedState(Enum):
    HELD = "nothing is written and nothing is told, as the input may yet be refused"
    OPEN = "records may be put in"
    CLOSED = "no more are coming, so short batches may leave"
    WINDING_DOWN = "records that have been started finish, and the others are let go"
    CANCELLED = "all its work is let go"


_MOVES = {
    FeedState.HELD: {FeedState.OPEN, FeedState.CANCELLED},
    FeedState.OPEN: {FeedState.CLOSED, FeedState.WINDING_DOWN, FeedState.CANCELLED},
    FeedState.CLOSED: {FeedState.WINDING_DOWN, FeedState.CANCELLED},
    FeedState.WINDING_DOWN: {FeedState.CANCELLED},
    FeedState.CANCELLED: set(),
}


class Feed:
    """It owns its chunks and their outcomes: no other feed sees either, or can lose them.

    Rows are the caller's own numbers for its records. No method waits.
    """

    def __init__(
        self, flow: "Flow", priority: Priority, destination: Destination, held: bool
    ) -> None:
        self._flow, self.priority, self.destination = flow, priority, destination
        self.state = FeedState.HELD if held else FeedState.OPEN
        self.expected = 0  # The caller's guess at the records to come, which shapes the chunks.
        self.withdrawn: frozenset[int] = frozenset()
        self.error: PipelineError | None = None
        self._outcomes: list[Outcome] = []

    @property
    def has_room(self) -> bool:
        return self._flow.has_room(self)

    @property
    def is_busy(self) -> bool:
        return next(self._flow.work_of(self), None) is not None

    @property
    def chunk_records(self) -> int:
        """How many records to `put` at once."""
        return self._flow.chunk_records()

    def ask(self, question: Question) -> None:
        self._flow.order(self, question)

    def check(self, check: Check) -> None:
        """Put in a block's records."""
        self._flow.order(self, check)

    def put(self, rows: list[int], packed: Sequence[bytes | str], folder: str) -> None:
        """Put in records that the caller holds."""
        self._flow.put(self, rows, packed, folder)

    def take(self) -> list[Outcome]:
        """The outcomes so far. If there are none and the work cannot finish, this raises why."""
        if self._outcomes and self.state is not FeedState.HELD:
            outcomes, self._outcomes = self._outcomes, []
            return list(self._without_withdrawn(outcomes)) if self.withdrawn else outcomes
        if error := self.error or self._flow.fault:
            raise error
        return []

    def release(self, replaced: Collection[int] = ()) -> None:
        """End the hold. The `replaced` rows end as duplicates, whatever their outcome so far."""
        self._move(FeedState.OPEN)
        self.withdrawn = frozenset(replaced)
        if replaced:
            self.deliver(Ended(Ending.DUPLICATE, sorted(replaced)))

    def close(self) -> None:
        self._move(FeedState.CLOSED)

    def wind_down(self) -> None:
        self._move(FeedState.CANCELLED if self.state is FeedState.HELD else FeedState.WINDING_DOWN)

    def cancel(self) -> None:
        self._move(FeedState.CANCELLED)

    def deliver(self, outcome: Outcome) -> None:
        if self.state is not FeedState.CANCELLED:
            self._outcomes.append(outcome)

    def _move(self, state: FeedState) -> None:
        if state is not self.state:
            assert state in _MOVES[self.state], (self.state, state)
            self.state = state
            if state is FeedState.CANCELLED:
                self._outcomes.clear()
            self._flow.let_go(self)

    def _without_withdrawn(self, outcomes: list[Outcome]) -> Iterator[Outcome]:
        for outcome in outcomes:
            if isinstance(outcome, Ended) and outcome.how is Ending.DUPLICATE:
                yield outcome
            elif isinstance(outcome, Ended | Lost):
                if rows := [row for row in outcome.rows if row not in self.withdrawn]:
                    yield replace(outcome, rows=rows)
            elif isinstance(outcome, Failed):
                if failures := [one for one in outcome.failures if one.row not in self.withdrawn]:
                    yield Failed(failures)
            else:
                yield outcome
