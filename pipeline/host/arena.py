"""Shared memory for chunks: one sparse memfd, cut into slabs that are used again and again.

A chunk stays in its slab, unchanged, until the next stage has finished with it. That is what lets
the supervisor replay a dead worker's chunk. Large arrays are mapped copy-on-write: a hook may
change them, and one that does not passes them on without a copy.
"""

import contextlib
import ctypes
import mmap
import os
import pickle
from collections import defaultdict
from typing import Any

from pipeline.core.messages import Payload

SLAB_BYTES = 2**36  # Address space only: a slab takes the memory that was written to it.
_SMALLEST_MAPPED = 2**15
_PUNCH_HOLE = 3  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
# In the top byte of a pagemap entry: 0x80 present, 0x40 swapped, 0x20 still the file's page.
_UNTOUCHED = bytes(flags for flags in range(256) if flags & 0x20 or not flags & 0xC0)


class Opened:
    """A chunk, and the mappings that its arrays point into."""

    def __init__(self, descriptor: int, payload: Payload) -> None:
        ends: dict[int, int] = {}
        for offset, length in payload.buffers:
            slab = offset // SLAB_BYTES
            ends[slab] = max(ends.get(slab, 0), offset % SLAB_BYTES + length)
        self._maps = {
            slab: mmap.mmap(descriptor, end, mmap.MAP_PRIVATE, offset=slab * SLAB_BYTES)
            for slab, end in ends.items()
        }
        views = [
            memoryview(self._maps[offset // SLAB_BYTES])[offset % SLAB_BYTES :][:length]
            for offset, length in payload.buffers
        ]
        self.value: Any = pickle.loads(read(descriptor, *payload.pickle), buffers=views)

    def unchanged_at(self, buffer: memoryview) -> int | None:
        """Where the buffer already lies in the arena, if it came from there and is untouched."""
        if buffer.readonly or not self._maps:
            return None
        address = _address(buffer)
        for slab, mapping in self._maps.items():
            start = address - _address(mapping)
            if 0 <= start < len(mapping) and _untouched(address, buffer.nbytes):
                return slab * SLAB_BYTES + start
        return None

    def close(self) -> None:
        self.value = None
        for mapping in self._maps.values():
            try:
                mapping.close()
            except BufferError:
                # The job kept an array. Give it pages of its own before the slab is used again.
                view = memoryview(mapping)
                view[:: mmap.PAGESIZE] = bytes(view[:: mmap.PAGESIZE])
        self._maps = {}


def put(descriptor: int, slab: int, value: Any, source: Opened | None = None) -> Payload:
    """Pickle a value into a slab."""
    from pipeline.core.shipping import dump_items

    buffers = []
    end = slab * SLAB_BYTES
    passed_on: set[int] = set()

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        nonlocal end
        with buffer.raw() as view:
            if view.nbytes < _SMALLEST_MAPPED:
                return True
            offset = source.unchanged_at(view) if source else None
            # Only whole buffers, once each: views of one array must not come out overlapping.
            if offset is None or offset % mmap.PAGESIZE or offset in passed_on:
                offset = end
                write(descriptor, view, offset)
                end += _whole_pages(view.nbytes)
            passed_on.add(offset)
            buffers.append((offset, view.nbytes))
        return False

    data = dump_items(value, in_band)
    write(descriptor, memoryview(data), end)
    return Payload((end, len(data)), tuple(buffers))


def put_pieces(descriptor: int, slab: int, pieces: list[bytes]) -> Payload:
    """Lay a pickle and its arrays into a slab, as `put` would have."""
    extents, end = [], slab * SLAB_BYTES
    for piece in (*pieces[1:], pieces[0]):
        write(descriptor, memoryview(piece), end)
        extents.append((end, len(piece)))
        end += _whole_pages(len(piece))
    return Payload(extents[-1], tuple(extents[:-1]))


def _whole_pages(length: int) -> int:
    return -(-length // mmap.PAGESIZE) * mmap.PAGESIZE


def write(descriptor: int, view: memoryview, offset: int) -> None:
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def read(descriptor: int, offset: int, length: int) -> bytes:
    data = os.pread(descriptor, length, offset)
    while len(data) < length and (
        more := os.pread(descriptor, length - len(data), offset + len(data))
    ):
        data += more  # One call moves at most 2 GiB.
    return data


def _address(buffer: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def _untouched(address: int, length: int) -> bool:
    first, last = address // mmap.PAGESIZE, (address + length - 1) // mmap.PAGESIZE
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        entries = os.pread(pagemap.fileno(), 8 * (last - first + 1), 8 * first)
        return len(entries) == 8 * (last - first + 1) and not entries[7::8].translate(
            None, _UNTOUCHED
        )
    return False


class Slabs:
    """The supervisor's account of the arena."""

    def __init__(self, spare_limit: int) -> None:
        self.descriptor = os.memfd_create("pipeline-chunks")
        self._spare_limit = spare_limit
        self._spare: dict[str, list[int]] = defaultdict(list)  # By stage, so that sizes are alike.
        self._spare_bytes = 0
        self._extents: list[int] = []

    def lease(self, stage: str) -> "Lease":
        if self._spare[stage]:
            number = self._spare[stage].pop()
            self._spare_bytes -= self._extents[number]
        else:
            number = len(self._extents)
            self._extents.append(0)
        return Lease(self, stage, number)

    def filled(self, payload: Payload) -> None:
        slab, start = divmod(payload.pickle[0], SLAB_BYTES)
        self._extents[slab] = max(self._extents[slab], start + payload.pickle[1])

    def give_back(self, stage: str, number: int) -> None:
        if self._spare_bytes + self._extents[number] > self._spare_limit:
            self._empty(number)
        self._spare_bytes += self._extents[number]
        self._spare[stage].append(number)

    def used_bytes(self) -> int:
        return os.fstat(self.descriptor).st_blocks * 512

    def trim(self) -> None:
        """Give the memory of unused slabs back to the kernel."""
        for numbers in self._spare.values():
            for number in numbers:
                self._empty(number)
        self._spare_bytes = 0

    def close(self) -> None:
        os.close(self.descriptor)
        self.descriptor = -1

    def _empty(self, number: int) -> None:
        self._extents[number] = 0
        start, length = ctypes.c_int64(number * SLAB_BYTES), ctypes.c_int64(SLAB_BYTES)
        ctypes.CDLL(None).fallocate(self.descriptor, _PUNCH_HOLE, start, length)


class Lease:
    """A slab is in use for as long as something refers to its lease."""

    def __init__(self, slabs: Slabs, stage: str, number: int) -> None:
        self._slabs, self._stage, self.number = slabs, stage, number

    def __del__(self) -> None:
        if self._slabs.descriptor >= 0:
            self._slabs.give_back(self._stage, self.number)
