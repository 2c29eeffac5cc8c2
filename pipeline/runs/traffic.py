"""Keeps two versions of one document from being under way at once, lest the older land last."""

import contextlib
import os
from collections import deque

from pipeline.host.loop import Steps
from pipeline.protocol.orders import Block, Fetched, Id

_TURN_SECONDS = 0.002  # No descriptor tells the loop that the other reader has finished.


class Traffic:
    """A pass and a feed of changes read in turns, and each leaves alone what the other holds."""

    def __init__(self) -> None:
        self.held: set[Id] = set()
        self.own_fields: frozenset[str] = frozenset()
        self._blocks: dict[str, tuple[object, list[Id]]] = {}  # By file: its reader, and its ids.
        self._readers: deque[object] = deque()

    def turn(self, reader: object) -> Steps[contextlib.ExitStack]:
        with contextlib.ExitStack() as turn:
            self._readers.append(reader)
            turn.callback(self._readers.remove, reader)
            while self._readers[0] is not reader:
                yield _TURN_SECONDS
            return turn.pop_all()

    def held_by_others(self, reader: object) -> frozenset[Id]:
        return frozenset().union(*(ids for who, ids in self._blocks.values() if who is not reader))

    def enter(self, reader: object, fetched: Fetched) -> None:
        self.own_fields |= fetched.own_fields
        for block, ids in zip(fetched.blocks, fetched.ids, strict=True):
            self._blocks[block.records.file] = reader, ids
            self.held.update(ids)

    def leave(self, block: Block) -> None:
        self.held.difference_update(self._blocks.pop(block.records.file)[1])
        os.unlink(block.records.file)
