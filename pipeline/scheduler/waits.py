"""Says what the work is waiting for, and limits how long an outage may last."""

import time

from pipeline.core import log
from pipeline.core.errors import CannotFinish
from pipeline.protocol.messages import Waiting

_REPEAT_SECONDS = 60


class Waits:
    def __init__(self) -> None:
        self._waits: dict[tuple[object, int], Waiting] = {}
        self._began: dict[tuple[object, int], float] = {}
        self._since = self._said_at = 0.0
        self.outage_seconds = float("inf")

    @property
    def reason(self) -> str | None:
        return next((wait.reason for wait in self._waits.values()), None)

    @property
    def in_outage(self) -> bool:
        return any(wait.outage for wait in self._waits.values())

    def heard(self, worker: object, wait: Waiting) -> None:
        now = time.monotonic()
        if wait.reason:
            if not self._waits:
                self._since = self._said_at = now
                log.say(f"Waiting for {wait.reason}.")
            self._waits[worker, wait.thread] = wait
            since = self._began.setdefault((worker, wait.thread), now)
            # Only a further failure ends the run: a try that is under way may be going well.
            if wait.outage and now - since > self.outage_seconds:
                raise CannotFinish(
                    f"Gave up waiting for {wait.reason}: it is unreachable. Check that the server "
                    "is running and that mongo.uri is right, then run again to resume. "
                    "mongo.outage_seconds sets how long to wait."
                )
        elif self._waits.pop((worker, wait.thread), None):
            del self._began[worker, wait.thread]
            if not self._waits:
                log.say(f"Going on after waiting for {now - self._since:.1f} s.")

    def forget(self, worker: object) -> None:
        self._waits = {who: wait for who, wait in self._waits.items() if who[0] is not worker}
        self._began = {who: self._began[who] for who in self._waits}

    def check(self, now: float) -> None:
        if self._waits and now - self._said_at > _REPEAT_SECONDS:
            self._said_at = now
            log.say(f"Still waiting for {self.reason}, after {log.duration(now - self._since)}.")
