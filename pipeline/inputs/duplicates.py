"""Finds the records that a later one with the same key replaces, in bounded memory."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from typing import IO

from pipeline.inputs.staging import load_index
from pipeline.protocol.orders import Block
from pipeline.records.identity import stand_ins

_IN_MEMORY = 2**16
_BUCKETS = 64
_FLAGS_SUFFIX = ".duplicates"


def mark_duplicates(blocks: list[Block], begun: int) -> list[int]:
    """Flags the rows that a later one replaces. Those before row `begun` are returned instead."""
    staged_file, early = blocks[0].records.file, []
    duplicates = Duplicates(os.path.dirname(staged_file))

    def replaced() -> Iterator[int]:
        for block in blocks:
            index = load_index(block)
            rows: Sequence[int] = block.rows
            keys = index.keys
            if index.errors:
                keyed = [at for at in range(block.count) if at not in index.errors]
                rows, keys = [rows[at] for at in keyed], [keys[at] for at in keyed]
            yield from duplicates.add(stand_ins(keys), rows)
        yield from duplicates.finish()

    with contextlib.closing(RowFlags(staged_file)) as flags:
        for row in replaced():
            if row < begun:
                early.append(row)
            else:
                flags.set(row)
    return early


def replaced_in(block: Block) -> bytes:
    """A byte for each of the block's rows, which is 1 if a later row replaces it."""
    if not os.path.exists(block.records.file + _FLAGS_SUFFIX):
        return b""
    with contextlib.closing(RowFlags(block.records.file)) as flags:
        return flags.read(block.first_row, block.count)


class Duplicates:
    """Takes keys in the order of their rows. What does not fit in memory goes to buckets on
    disk, each of which is then looked at on its own."""

    def __init__(self, folder: str, in_memory: int = _IN_MEMORY, depth: int = 0) -> None:
        self._folder, self._in_memory, self._depth = folder, in_memory, depth
        self._last: dict[Hashable, int] = {}
        self._buckets: list[IO[bytes]] = []

    def add(self, keys: Sequence[Hashable], rows: Sequence[int]) -> list[int]:
        """Returns the rows that are already known to be replaced."""
        last, replaced = self._last, []
        fresh = dict(zip(keys, rows, strict=True))
        if len(fresh) < len(rows):
            kept = set(fresh.values())
            replaced = [row for row in rows if row not in kept]
        replaced += [last[key] for key in fresh.keys() & last.keys()]
        last.update(fresh)
        if len(last) > self._in_memory:
            self._spill()
        return replaced

    def finish(self) -> Iterator[int]:
        """Yields the replaced rows that `add` has not returned."""
        if self._buckets:
            self._spill()
        for bucket in self._buckets:
            inner = Duplicates(self._folder, self._in_memory, self._depth + 1)
            end = bucket.tell()
            bucket.seek(0)
            with bucket:
                while bucket.tell() < end:
                    yield from inner.add(*pickle.load(bucket))
            yield from inner.finish()

    def _spill(self) -> None:
        if not self._buckets:
            self._buckets = [tempfile.TemporaryFile(dir=self._folder) for _ in range(_BUCKETS)]  # noqa: SIM115
        groups: list[list[Hashable]] = [[] for _ in range(_BUCKETS)]
        depth, last = self._depth, self._last
        shift = 6 * depth % 54  # Each depth takes other bits of the hash, so a bucket splits again.
        for key in last:
            groups[(hash((key, depth)) >> shift) % _BUCKETS].append(key)
        for bucket, group in zip(self._buckets, groups, strict=True):
            if group:
                pickle.dump((group, [last[key] for key in group]), bucket, protocol=5)
        self._last.clear()


class RowFlags:
    """A sparse file with a byte for each row."""

    def __init__(self, staged_file: str) -> None:
        self._descriptor = os.open(staged_file + _FLAGS_SUFFIX, os.O_RDWR | os.O_CREAT, 0o600)

    def set(self, row: int) -> None:
        os.pwrite(self._descriptor, b"\1", row)

    def read(self, first_row: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, first_row).ljust(count, b"\0")

    def close(self) -> None:
        os.close(self._descriptor)
