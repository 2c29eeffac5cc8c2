"""Keeps track of finished records, so that a slow call holds up none of its chunk's others."""

from collections import Counter
from collections.abc import Iterable, Iterator

from pipeline.policy.batching import Entry
from pipeline.protocol.messages import Early
from pipeline.workers.assignment import Assignment


class FinishedRecords:
    def __init__(self) -> None:
        self._waiting: dict[Assignment, Counter[int]] = {}  # How many items each record awaits.
        self._unsent: dict[Assignment, list[int]] = {}

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def admit(self, assignment: Assignment, waiting: Iterable[Entry]) -> None:
        if counts := Counter(assignment.owners[position] for *_, position in waiting):
            self._waiting[assignment] = counts
            records = range(len(assignment.chunk.rows))
            self._unsent[assignment] = [index for index in records if index not in counts]

    def have_ended(self, entries: Iterable[Entry]) -> None:
        for _, _, assignment, position in entries:
            counts, index = self._waiting[assignment], assignment.owners[position]
            counts[index] -= 1
            if not counts[index]:
                del counts[index]
                self._unsent.setdefault(assignment, []).append(index)
            if not counts:  # The whole assignment is about to be sent on.
                del self._waiting[assignment], self._unsent[assignment]

    def take(self) -> Iterator[Early]:
        unsent, self._unsent = self._unsent, {}
        return filter(None, (each.send_early(sorted(own)) for each, own in unsent.items()))
