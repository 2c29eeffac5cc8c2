"""The fake clock, the records with their planted fates, and the count of faults."""

import heapq
import itertools
import random
from collections import Counter

CALL_SECONDS = 30
LETHAL = "crashed", "memory", "hung"


class World:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.now = 0.0
        self.dealt = Counter()
        self._timers, self._order = [], itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), action, arguments))

    def wait(self, seconds):
        """Until the next timer, and then a little, as a busy loop hears of several at once."""
        soonest = self._timers[0][0] if self._timers else float("inf")
        end = min(soonest, self.now + seconds) + self.chance.random() / 200
        while self._timers and self._timers[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._timers)
            action(*arguments)
        self.now = end

    def forget(self):
        self._timers.clear()

    def one_in(self, count):
        return self.chance.random() * count < 1


class Record:
    """In `stage` it meets its `fate`: one of LETHAL, "raises", "dropped" or "unchanged"."""

    __slots__ = "caller", "fate", "items", "kills", "nbytes", "row", "stage", "was_lost", "writes"

    def __init__(self, caller, row, nbytes):
        self.caller, self.row, self.nbytes = caller, row, nbytes
        self.fate = self.stage = None
        self.items, self.was_lost = 1, False
        self.kills = self.writes = 0

    def __len__(self):
        return self.nbytes

    def __repr__(self):
        return f"row {self.row} of {self.caller} ({self.fate or 'innocent'} in {self.stage})"
