"""Where a worker's threads note which records they are working on.

It is shared memory, so the supervisor can read it when the worker hangs or has crashed. The same
file takes the stacks that `faulthandler` dumps.
"""

import math
import mmap
import os
import threading
import time
from array import array
from collections.abc import Iterable

from pipeline.host.syscalls import memfd_create

_SLOTS = 128
_SLOT_WORDS = 2**14
_SLOT_BYTES = 8 * _SLOT_WORDS
_BOARD_BYTES = _SLOTS * _SLOT_BYTES
# The first slot is a header. The others hold a serial number, a count and that many marks.
_SLOTS_USED, _EXCUSES, _DOUBT_SINCE = 0, 1, 2
_LONGEST_DOUBT_SECONDS = 20
_SERIAL, _COUNT, FIRST_MARK = 0, 1, 2
_INDEX_BITS = 24
_WHOLE_TASK = -1


def mark(task: int, index: int = _WHOLE_TASK) -> int:
    """Names one record of a task's chunk, or the whole task. The next record's mark is one more."""
    return (task << _INDEX_BITS) + index + 1


def create() -> int:
    descriptor = memfd_create("pipeline-board")
    os.ftruncate(descriptor, _BOARD_BYTES)
    os.lseek(descriptor, 0, os.SEEK_END)
    return descriptor


class Slot:
    """One thread's part of the board."""

    def __init__(self, words: memoryview) -> None:
        self.words = words

    def show(self, marks: Iterable[int]) -> None:
        shown = array("q", marks)
        if len(shown) > _SLOT_WORDS - FIRST_MARK:
            shown = array("q", {mark(each >> _INDEX_BITS) for each in shown})
        shown = shown[: _SLOT_WORDS - FIRST_MARK]
        self.words[_COUNT] = 0
        self.words[FIRST_MARK : FIRST_MARK + len(shown)] = memoryview(shown)
        self.words[_SERIAL] += 1
        self.words[_COUNT] = len(shown)

    def show_one(self, only: int) -> None:
        self.words[FIRST_MARK] = only
        self.words[_COUNT] = 1

    def clear(self) -> None:
        self.words[_COUNT] = 0


class Board:
    """The worker's side."""

    def __init__(self, descriptor: int) -> None:
        self._words = memoryview(mmap.mmap(descriptor, _BOARD_BYTES)).cast("q")
        self._local = threading.local()
        self._handing_out = threading.Lock()
        self._slots: dict[int, Slot] = {}  # By thread.

    @property
    def slot(self) -> Slot:
        if not hasattr(self._local, "slot"):
            with self._handing_out:
                self._words[_SLOTS_USED] += 1
                start = self._words[_SLOTS_USED] * _SLOT_WORDS
            self._local.slot = Slot(self._words[start : start + _SLOT_WORDS])
            self._slots[threading.get_ident()] = self._local.slot
        return self._local.slot  # type: ignore[no-any-return]

    def threads_at_work(self) -> list[int]:
        return [thread for thread, slot in self._slots.copy().items() if slot.words[_COUNT]]

    def excuse(self) -> None:
        """Restart the clock on every call, because the delay is not the records' fault."""
        self._words[_EXCUSES] += 1

    def doubt(self, in_doubt: bool) -> None:
        """Keep the supervisor from ending a slow call while the worker looks for the cause."""
        self._words[_DOUBT_SINCE] = math.ceil(time.monotonic()) if in_doubt else 0


def in_doubt(descriptor: int) -> bool:
    since = _words(descriptor, 0, 3)[_DOUBT_SINCE]
    return since > 0 and time.monotonic() - since < _LONGEST_DOUBT_SECONDS


def _words(descriptor: int, slot: int, count: int) -> "array[int]":
    return array("q", os.pread(descriptor, 8 * count, slot * _SLOT_BYTES))


def calls(descriptor: int) -> set[tuple[int, ...]]:
    """One value for each call under way, which stays the same for as long as that call lasts."""
    used, excuses = _words(descriptor, 0, 2)
    heads = ((slot, _words(descriptor, slot, 3)) for slot in range(1, used + 1))
    return {(slot, excuses, *head) for slot, head in heads if head[_COUNT]}


def running(
    descriptor: int, only: list[tuple[int, ...]] | None = None
) -> dict[int, list[int] | None]:
    """For each task under way, the indices of the records in a hook, or None for all of them.

    `only` narrows this to some of the values that `calls` gave.
    """
    found: dict[int, list[int]] = {}
    for slot, _, _, count, _ in only or calls(descriptor):
        for each in _words(descriptor, slot, FIRST_MARK + count)[FIRST_MARK:]:
            task, number = divmod(each, 1 << _INDEX_BITS)
            found.setdefault(task, []).append(number - 1)
    return {task: None if _WHOLE_TASK in indices else indices for task, indices in found.items()}


def dumped_stacks(descriptor: int) -> str:
    return os.pread(descriptor, 2**16, _BOARD_BYTES).decode(errors="replace").strip()
