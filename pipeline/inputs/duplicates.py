"""Finds the records that a later one with the same key replaces, in bounded memory."""

import os
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from typing import IO

from pipeline.core.identity import DIGEST_BYTES

_IN_MEMORY = 2**16
_BUCKETS = 64


class Duplicates:
    """Takes digests in the order of their rows. What does not fit in memory goes to buckets on
    disk, each of which is then looked at on its own."""

    def __init__(self, folder: str, in_memory: int = _IN_MEMORY, depth: int = 0) -> None:
        self._folder, self._in_memory, self._depth = folder, in_memory, depth
        self._last: dict[bytes, int] = {}
        self._buckets: list[IO[bytes]] = []

    def add(self, digests: Sequence[bytes], rows: Sequence[int]) -> list[int]:
        """Returns the rows that are already known to be replaced."""
        last, replaced = self._last, []
        fresh = dict(zip(digests, rows, strict=True))
        if len(fresh) < len(rows):
            kept = set(fresh.values())
            replaced = [row for row in rows if row not in kept]
        replaced += [last[digest] for digest in fresh.keys() & last.keys()]
        last.update(fresh)
        if len(last) > self._in_memory:
            self._spill()
        return replaced

    def finish(self) -> Iterator[int]:
        """The remaining replaced rows."""
        if self._buckets:
            self._spill()
        for bucket in self._buckets:
            inner = Duplicates(self._folder, self._in_memory, self._depth + 1)
            bucket.seek(0)
            with bucket:
                while count := int.from_bytes(bucket.read(8)):
                    data = bucket.read(count * DIGEST_BYTES)
                    digests = [
                        data[at : at + DIGEST_BYTES] for at in range(0, len(data), DIGEST_BYTES)
                    ]
                    yield from inner.add(digests, array("q", bucket.read(8 * count)))
            yield from inner.finish()

    def _spill(self) -> None:
        if not self._buckets:
            self._buckets = [tempfile.TemporaryFile(dir=self._folder) for _ in range(_BUCKETS)]  # noqa: SIM115
        groups: list[list[bytes]] = [[] for _ in range(_BUCKETS)]
        depth = self._depth
        for digest in self._last:
            groups[digest[depth] % _BUCKETS].append(digest)
        for bucket, group in zip(self._buckets, groups, strict=True):
            if group:
                rows = array("q", map(self._last.__getitem__, group))
                bucket.write(len(group).to_bytes(8) + b"".join(group) + rows.tobytes())
        self._last.clear()


class Marks:
    """A sparse file with a byte for each row."""

    def __init__(self, staged_file: str) -> None:
        self._descriptor = os.open(f"{staged_file}.duplicates", os.O_RDWR | os.O_CREAT, 0o600)

    def set(self, row: int) -> None:
        os.pwrite(self._descriptor, b"\1", row)

    def read(self, first_row: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, first_row).ljust(count, b"\0")

    def close(self) -> None:
        os.close(self._descriptor)
