"""The entries that wait for a call to a remote model, in the order in which they get one."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence

from pipeline.policy.batching import Entry
from pipeline.protocol.stages import Priority
from pipeline.workers.consumers.entries import assignment_of


class WaitingEntries:
    def __init__(self, items_a_call: int) -> None:
        self._items_a_call = items_a_call
        self._new: dict[Priority, deque[Entry]] = {priority: deque() for priority in Priority}
        # Each is a heap of when a call is due, a serial number, and its entries.
        self._retries: dict[Priority, list[tuple[float, int, Sequence[Entry]]]] = {
            priority: [] for priority in Priority
        }
        self._serials = itertools.count()

    def add(self, priority: Priority, entries: list[Entry]) -> None:
        self._new[priority].extend(entries)

    def retry(self, entries: Sequence[Entry], due: float) -> None:
        retries = self._retries[assignment_of(entries[0]).task.priority]
        heapq.heappush(retries, (due, next(self._serials), entries))

    def seconds_until_due(self, now: float) -> float:
        """0 if `take` has something to give. It is infinite if nothing waits."""
        if any(self._new.values()):
            return 0.0
        due = min((each[0][0] for each in self._retries.values() if each), default=math.inf)
        return max(0.0, due - now)

    def take(self, now: float) -> Sequence[Entry]:
        for priority in Priority:
            retries, new = self._retries[priority], self._new[priority]
            if retries and retries[0][0] <= now:
                return heapq.heappop(retries)[2]
            if new:
                count = 1 if assignment_of(new[0]).task.singly else self._items_a_call
                return [new.popleft() for _ in range(min(count, len(new)))]
        raise AssertionError("Nothing is due.")

    def remove(self, is_unwanted: Callable[[Entry], bool]) -> list[Entry]:
        removed: list[Entry] = []
        for priority in Priority:
            removed += filter(is_unwanted, self._new[priority])
            self._new[priority] = deque(itertools.filterfalse(is_unwanted, self._new[priority]))
            retries, self._retries[priority] = self._retries[priority], []
            for due, _, entries in retries:
                removed += filter(is_unwanted, entries)
                if wanted := list(itertools.filterfalse(is_unwanted, entries)):
                    self.retry(wanted, due)
        return removed
