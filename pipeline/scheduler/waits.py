"""Says what the work is waiting for, and limits how long an outage may last."""

from collections.abc import Callable

from pipeline.core import log
from pipeline.core.errors import CannotFinish, gave_up_retrying
from pipeline.protocol.messages import Resumed, Waiting

_REPEAT_SECONDS = 60


class Waits:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # What each thread of each worker waits for, and since when.
        self._waits: dict[tuple[object, int], tuple[Waiting, float]] = {}
        self._since = self._said_at = 0.0
        self.outage_seconds = self.retry_seconds = float("inf")

    @property
    def reason(self) -> str | None:
        return next((wait.reason for wait, _ in self._waits.values()), None)

    @property
    def in_outage(self) -> bool:
        return any(wait.outage for wait, _ in self._waits.values())

    def heard(self, worker: object, event: Waiting | Resumed) -> None:
        now, who = self._clock(), (worker, event.thread)
        if isinstance(event, Resumed):
            if self._waits.pop(who, None) and not self._waits:
                log.say(f"Going on after waiting for {now - self._since:.1f} s.")
            return
        if not self._waits:
            self._since = self._said_at = now
            log.say(f"Waiting for {event.reason}.")
        began = self._waits.get(who, (event, now))[1]
        self._waits[who] = event, began
        if event.refused_seconds > self.retry_seconds:
            raise gave_up_retrying(event.reason, self.retry_seconds)
        # Only a further failure ends the run: a try that is under way may be going well.
        if event.outage and now - began > self.outage_seconds:
            raise CannotFinish(
                f"Gave up waiting for {event.reason}: it is unreachable. Check that the server "
                "is running and that mongo.uri is right, then run again to resume. "
                "mongo.outage_seconds sets how long to wait."
            )

    def forget(self, worker: object) -> None:
        self._waits = {who: wait for who, wait in self._waits.items() if who[0] is not worker}

    def remind(self) -> None:
        now = self._clock()
        if self._waits and now - self._said_at > _REPEAT_SECONDS:
            self._said_at = now
            log.say(f"Still waiting for {self.reason}, after {log.duration(now - self._since)}.")
