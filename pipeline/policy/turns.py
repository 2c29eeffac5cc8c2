"""Whose batch a device runs next, and how long bulk work may keep it from urgent work."""

from collections import deque

from pipeline.policy.batching import Batch, Window
from pipeline.protocol.stages import Priority

# How long a bulk batch may take, if work of that priority has come lately.
_PATIENCE_SECONDS = {Priority.CALL: 0.082, Priority.CHANGE: 0.25}
_LATELY_SECONDS = 5.0
# A bulk batch may always take this many times as long as an urgent one. Otherwise a model with a
# large fixed cost for each batch would get no bulk work done.
_BULK_TO_URGENT = 8
_OVERTAKEN_PATIENCES = 4  # So work that is overtaken keeps a fifth of the device.


class PriorityWindows:
    """Urgent items leave at once, with whichever others have come meanwhile."""

    def __init__(self) -> None:
        self.windows = {priority: Window() for priority in Priority}
        self._overtaken = dict.fromkeys(Priority, 0.0)  # Seconds spent behind more urgent batches.
        self._seen = dict.fromkeys(_PATIENCE_SECONDS, float("-inf"))
        self._urgent_seconds = deque([0.0], maxlen=32)
        self._latest_bulk = 0, 0.0  # The padded cost and the seconds of the last full batch.

    def __len__(self) -> int:
        return sum(map(len, self.windows.values()))

    def next(self, now: float) -> Priority:
        waiting = [priority for priority, window in self.windows.items() if len(window)]
        if not waiting or waiting == [Priority.BULK]:
            return Priority.BULK
        self._seen |= {priority: now for priority in waiting if priority in self._seen}
        most = _OVERTAKEN_PATIENCES * self.patience(now)
        return next((each for each in waiting if self._overtaken[each] >= most), waiting[0])

    def patience(self, now: float) -> float:
        """The most seconds that a bulk batch should take, or 0 if there is no limit."""
        lately = [each for each, seen in self._seen.items() if now - seen < _LATELY_SECONDS]
        if not lately:
            return 0.0
        return max(_PATIENCE_SECONDS[lately[0]], _BULK_TO_URGENT * min(self._urgent_seconds))

    def budget(self, priority: Priority, usual: int, now: float) -> int:
        cost, seconds = self._latest_bulk
        if priority is not Priority.BULK or not seconds or not (patience := self.patience(now)):
            return usual
        return max(1, min(usual, round(cost * patience / seconds)))

    def begin(self, priority: Priority) -> None:
        self._overtaken[priority] = 0.0

    def finished(self, priority: Priority, batch: Batch, seconds: float) -> None:
        if priority is Priority.BULK:
            if batch.full:
                self._latest_bulk = batch.padded, seconds
            return
        if not self._urgent_seconds[0]:
            self._urgent_seconds.clear()
        self._urgent_seconds.append(seconds)
        for other, window in self.windows.items():
            if other > priority and len(window):
                self._overtaken[other] += seconds
