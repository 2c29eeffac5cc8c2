"""Tracks which documents a pass or a stream has under way. This has no I/O and no clock."""

import contextlib
from collections import deque
from collections.abc import Sequence

from pipeline.host.loop import Steps
from pipeline.protocol.orders import Id

_TURN_SECONDS = 0.002  # No descriptor tells the loop that the other reader has finished.


class Holds:
    """A pass and a stream read in turns, and each leaves alone what the other holds."""

    def __init__(self) -> None:
        self.held: set[Id] = set()
        self.own_fields: frozenset[str] = frozenset()  # The fields that the job has set in place.
        self._blocks: dict[str, tuple[object, Sequence[Id]]] = {}  # Each block's reader and ids.
        self._readers: deque[object] = deque()

    def turn(self, reader: object) -> Steps[contextlib.ExitStack]:
        """Waits for the reader's turn. Returns a context manager that ends the turn."""
        with contextlib.ExitStack() as turn:
            self._readers.append(reader)
            turn.callback(self._readers.remove, reader)
            while self._readers[0] is not reader:
                yield _TURN_SECONDS
            return turn.pop_all()

    def held_by_others(self, reader: object) -> frozenset[Id]:
        return frozenset().union(*(ids for who, ids in self._blocks.values() if who is not reader))

    def take(self, reader: object, block: str, ids: Sequence[Id]) -> None:
        self._blocks[block] = reader, ids
        self.held.update(ids)

    def let_go(self, block: str) -> None:
        _, ids = self._blocks.pop(block)
        self.held.difference_update(ids)

    def let_go_of_all(self, reader: object) -> None:
        for block in [block for block, (who, _) in self._blocks.items() if who is reader]:
            self.let_go(block)
