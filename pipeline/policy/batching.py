"""Cuts batches by padded cost, with like lengths together."""

from collections import deque
from itertools import repeat, starmap, takewhile
from operator import itemgetter
from typing import Any, NamedTuple

from pipeline.policy.chunking import MOST_RECORDS

# An item's length, its time of arrival, its chunk, and its position in that chunk.
Entry = tuple[int, float, Any, int]

_SORTED_BATCHES = 48
_SORTED_SECONDS = 3.0
_REFILL_SECONDS = 0.03  # How long a request for more items may take on a busy host.


class Batch(NamedTuple):
    entries: list[Entry]
    full: bool = False

    @property
    def padded(self) -> int:
        return max(self.entries, key=itemgetter(0))[0] * len(self.entries)

    @property
    def real(self) -> int:
        return sum(map(itemgetter(0), self.entries))


class Window:
    """Waiting items. They are sorted a generation at a time, so none waits forever."""

    def __init__(self) -> None:
        self._arrived: deque[Entry] = deque()
        self._sorted: list[Entry] = []  # Longest first.
        self._taken = 0
        self._carried_until = -1.0
        self.keeps_chunks_apart = False  # End a batch with its chunk, if that is nearly as large.

    def __len__(self) -> int:
        return len(self._arrived) + len(self._sorted) - self._taken

    def add(self, entries: list[Entry]) -> None:
        self._arrived.extend(entries)

    def oldest(self) -> float:
        """When the item that has waited longest arrived."""
        waiting = self._sorted[self._taken :] or [self._arrived[0]]
        return min(entry[1] for entry in waiting)

    def take(self, budget: int, span: int, flush: bool, by_count: bool = False) -> Batch | None:
        """The next batch, if one is full or `flush` is set. `span` items are sorted together."""
        while len(self):
            left = len(self._sorted) - self._taken
            room = budget if by_count or not left else budget // self._sorted[self._taken][0]
            room = max(1, room)
            if self.keeps_chunks_apart and left and (own := self._of_first_chunk(room)) < room:
                return self._cut(own, full=False)
            if left >= room:
                return self._cut(room, full=True)
            if self._arrived and not (left and self._overdue() and not by_count):
                self._refill(max(span, room - left) if left else span)
            elif flush or self._arrived:
                return self._cut(left, full=False)
            else:
                break
        return None

    def _of_first_chunk(self, room: int) -> int:
        """How many of the next entries share a chunk, or `room` if that chunk is small."""
        entries = self._sorted[self._taken : self._taken + room]
        own = list(takewhile(lambda entry: entry[2] is entries[0][2], entries))
        has_ended = len(own) < len(entries)
        return len(own) if has_ended and 2 * (own[-1][3] + 1) >= room else room

    def _overdue(self) -> bool:
        # The shortest items end each generation, and could be carried over again and again.
        return len(self._sorted) > self._taken > 0 and self.oldest() < self._carried_until

    def _refill(self, count: int) -> None:
        carried = self._sorted[self._taken :]
        # This calls popleft that many times, with no Python step for each item.
        fresh = list(starmap(self._arrived.popleft, repeat((), min(count, len(self._arrived)))))
        self._carried_until = fresh[0][1]
        self._sorted = sorted(carried + fresh, key=itemgetter(0), reverse=True)
        self._taken = 0

    def _cut(self, count: int, full: bool) -> Batch:
        self._taken += count
        return Batch(self._sorted[self._taken - count : self._taken], full)


def sorting_span(batch_items: float, items_per_second: float, mixed_lengths: bool) -> int:
    """How many items to sort together: enough to pad little, but only seconds of work."""
    if not mixed_lengths:
        return max(1, round(batch_items))
    by_time = max(4 * batch_items, _SORTED_SECONDS * items_per_second)
    return max(1, round(min(_SORTED_BATCHES * batch_items, by_time)))


def items_to_hold(batch_items: float, span: int, lanes: int, items_per_second: float) -> int:
    """How many items to hold: the generation being cut, the next one, and a batch a lane."""
    # The rate is that of the model alone. For a trivial model it is far too high, hence the cap.
    refill = min(_REFILL_SECONDS * items_per_second, 2 * MOST_RECORDS)
    return round(max(2 * span + (lanes + 1) * batch_items, refill))
