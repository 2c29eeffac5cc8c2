"""Waits when a hook that is not async raises RetryLater."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from pipeline.core.errors import RetryLater

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
_SLICE_SECONDS = 1.0
_GROWTH = 0.05  # Of the calls at once, for each success.


class Patience:
    """The threads of a process share one. A refusal makes them all pause, and halves how many may
    call at once."""

    def __init__(self, tell: Callable[[float, str], None]) -> None:
        """`tell` is given the seconds since the last success and the cause, about once a second
        during a pause. It is given 0 when a call has succeeded again."""
        self._tell = tell
        self._changed = threading.Condition()
        self._calling, self._allowed = 0, math.inf
        self._pause = self._resume_at = 0.0
        self._refused_since: float | None = None
        self._cause = ""

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Surrounds a call of a hook."""
        if self._allowed < math.inf:
            self._wait()
        with self._changed:
            self._changed.wait_for(lambda: self._calling + 1 <= self._allowed)
            self._calling += 1
        try:
            yield
        finally:
            with self._changed:
                self._calling -= 1
                self._changed.notify()

    def succeeded(self) -> None:
        self._allowed += _GROWTH
        if self._refused_since is not None:
            self._refused_since, self._pause = None, 0.0
            self._tell(0.0, "")

    def refused(self, later: RetryLater) -> None:
        now = time.monotonic()
        with self._changed:
            self._allowed = max(1.0, min(self._allowed, self._calling + 1) / 2)
            self._refused_since, self._cause = self._refused_since or now, later.cause
            self._pause = min(_LONGEST_PAUSE_SECONDS, 2 * self._pause or _FIRST_PAUSE_SECONDS)
            self._resume_at = max(self._resume_at, now + (later.seconds or self._pause))

    def call(self, call: Callable[[], T]) -> T:
        """Make the call until it is not refused."""
        while True:
            try:
                with self.turn():
                    result = call()
            except RetryLater as later:
                self.refused(later)
            else:
                self.succeeded()
                return result

    def _wait(self) -> None:
        while True:
            now = time.monotonic()
            self._tell(now - (self._refused_since or now), self._cause)
            if now >= self._resume_at:
                return
            time.sleep(min(self._resume_at - now, _SLICE_SECONDS))
