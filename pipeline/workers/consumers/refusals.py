"""Tells a record that a server keeps refusing from a server that is busy."""

from collections.abc import Iterable
from typing import NamedTuple

from pipeline.policy.batching import Entry

_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.25, 60.0
_TIMES_FOR_A_SIGN = 2


class Retry(NamedTuple):
    delay: float  # Other entries go first meanwhile.
    is_its_own: bool  # So it says nothing of how many calls the server takes.


class Refusals:
    def __init__(self) -> None:
        self._answers = 0
        # The answers until its latest refusal, and how often others were answered in between.
        self._by_entry: dict[Entry, tuple[int, int]] = {}

    def answered(self) -> None:
        self._answers += 1

    def refused(self, entry: Entry) -> Retry:
        if entry not in self._by_entry:
            self._by_entry[entry] = self._answers, 0
            return Retry(0.0, False)
        answers, times = self._by_entry[entry]
        times += self._answers > answers
        self._by_entry[entry] = self._answers, times
        delay = min(_LONGEST_DELAY_SECONDS, _FIRST_DELAY_SECONDS * 2 ** min(times, 10))
        return Retry(delay, times >= _TIMES_FOR_A_SIGN)

    def forget(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._by_entry.pop(entry, None)
