"""Reads a file that its producer may still be changing."""

import contextlib
import io
import os
import time
from array import array
from collections.abc import Iterator
from typing import Any

import xxhash

from pipeline.core.errors import InputError

BUFFER_BYTES = 2**18
_CLOCK_TICK_SECONDS = 0.1  # Two writes this close may leave a file with the same times.


@contextlib.contextmanager
def steady(path: str) -> Iterator[io.BufferedReader]:
    """Opens a file, and raises InputError at the end if what was read is no longer in it.

    A file may grow, since what was read is then still its start. Another file may be renamed into
    its place, since that leaves the open file as it is.
    """
    try:
        file = _RecordingFile(path)
    except OSError as error:
        raise InputError(f"{error.strerror}.") from None
    with file.opened:
        try:
            yield io.BufferedReader(file, BUFFER_BYTES)
        except Exception:
            file.refuse_if_rewritten()  # A rewrite would be the real cause of the error.
            raise
        file.refuse_if_rewritten()


class _RecordingFile(io.RawIOBase):
    """Remembers where it has read, and a digest of what it found."""

    closed = False  # The buffered reader checks this for each line, and a property is slow.

    def __init__(self, path: str) -> None:
        self.opened = io.FileIO(path)
        self._before = os.fstat(self.opened.fileno())
        self._is_fresh = time.time() - self._before.st_ctime < _CLOCK_TICK_SECONDS
        self._offsets, self._lengths, self._digest = array("q"), array("q"), xxhash.xxh3_64()
        self._end: int | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self.opened.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        offset = self.opened.tell()
        if self._end is not None and offset >= self._end:
            return 0  # Otherwise the rest of a half-written line would pass for a new line.
        if count := self.opened.readinto(buffer):
            self._offsets.append(offset)
            self._lengths.append(count)
            self._digest.update(buffer[:count])
        else:
            self._end = offset
        return count or 0

    def refuse_if_rewritten(self) -> None:
        before, now = self._before, os.fstat(self.opened.fileno())
        same = (before.st_size, before.st_ctime_ns) == (now.st_size, now.st_ctime_ns)
        if same and not self._is_fresh:
            return
        digest = xxhash.xxh3_64()
        for offset, length in zip(self._offsets, self._lengths, strict=True):
            digest.update(os.pread(self.opened.fileno(), length, offset))
        shortest = now.st_size if self._end is None else min(now.st_size, self._end)
        if shortest < before.st_size or digest.digest() != self._digest.digest():
            raise InputError(
                "it was truncated or rewritten while it was being read, so none of it is used. "
                "Wait until the producer has finished, or have it rename a finished file into "
                "place."
            ) from None
