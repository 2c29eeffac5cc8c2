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
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from pipeline.definition.shipping import dump_items, is_simple_array
from pipeline.definition.snapshots import copied
from pipeline.protocol.messages import Payload

SLAB_BYTES = 2**36  # Address space only: a slab takes the memory that was written to it.
_SMALLEST_MAPPED = 2**15
_MOST_IDLE_MAPPINGS = 64
_MAPPED_FOR_WRITING = 2**27
_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE, which Linux has from 5.14.
# In the top byte of a pagemap entry: 0x80 present, 0x40 swapped, 0x20 still the file's page.
_IS_TOUCHED = bytes(bool(flags & 0xC0 and not flags & 0x20) for flags in range(256))

# Mappings kept for reuse, by descriptor and slab. Nothing has written to their pages, so they show
# the slab's next chunk without a page fault.
_idle: dict[tuple[int, int], "_MemoryMap"] = {}


class _MemoryMap:
    def __init__(self, descriptor: int, slab: int, length: int) -> None:
        self.key = descriptor, slab
        self.memory = mmap.mmap(descriptor, length, mmap.MAP_PRIVATE, offset=slab * SLAB_BYTES)
        self.address = _address(self.memory)
        self._references_when_unused = sys.getrefcount(self.memory)

    def touched_pages(self) -> bytes:
        """A byte for each page: 1 if it may have been written to, and otherwise 0."""
        count = _whole_pages(len(self.memory)) // mmap.PAGESIZE
        with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = os.pread(file.fileno(), 8 * count, 8 * (self.address // mmap.PAGESIZE))
            if len(entries) == 8 * count:
                return entries[7::8].translate(_IS_TOUCHED)
        return b"\1" * count

    def release(self) -> None:
        if sys.getrefcount(self.memory) > self._references_when_unused:
            # The job kept an array. Give it pages of its own before the slab is used again.
            view = memoryview(self.memory)
            view[:: mmap.PAGESIZE] = bytes(view[:: mmap.PAGESIZE])
        elif len(_idle) < _MOST_IDLE_MAPPINGS and 1 not in self.touched_pages():
            _idle[self.key] = self


class Opened:
    """A chunk, and the mappings that its arrays point into."""

    def __init__(self, descriptor: int, payload: Payload) -> None:
        self.mappings: dict[int, _MemoryMap] = {}
        for slab, end in _ends(payload.buffers).items():
            idle = _idle.pop((descriptor, slab), None)
            if idle is not None and end <= len(idle.memory):
                self.mappings[slab] = idle
            else:
                self.mappings[slab] = _MemoryMap(descriptor, slab, end)
        views = [
            memoryview(self.mappings[offset // SLAB_BYTES].memory)[offset % SLAB_BYTES :][:length]
            for offset, length in payload.buffers
        ]
        self.value: Any = pickle.loads(read(descriptor, *payload.pickle), buffers=views)

    def close(self) -> None:
        """Release the mappings. `value` stays usable only if it holds no mapped array."""
        if self.mappings:
            self.value = None
        while self.mappings:
            self.mappings.popitem()[1].release()


class Packer:
    """Fills a slab with one chunk. Arrays that `source` holds untouched stay where they are."""

    def __init__(self, descriptor: int, slab: int, source: Opened | None = None) -> None:
        self._descriptor, self._end = descriptor, slab * SLAB_BYTES
        self._sources = source.mappings if source else {}
        self._touched: dict[int, bytes] = {}
        self._passed_on: set[int] = set()
        self._extents: list[tuple[int, int]] = []
        self._placeholders: dict[pickle.PickleBuffer, tuple[int, int]] = {}

    def keep(self, array: Any) -> Any:
        """Copy an array now. A large one goes straight into the slab, and leaves a stand-in."""
        return self._placed(array) if _is_large_array(array) else copied(array)

    def put(self, value: Any) -> Payload:
        self._extents = []
        self._passed_on.clear()
        data = dump_items(value, self._place)
        write(self._descriptor, memoryview(data), self._end)
        return Payload((self._end, len(data)), tuple(self._extents), os.urandom(8))

    def _place(self, buffer: pickle.PickleBuffer) -> bool:
        """Returns True for a buffer that is to stay inside the pickle."""
        if placed := self._placeholders.get(buffer):
            self._extents.append(placed)
            return False
        with buffer.raw() as view:
            if view.nbytes < _SMALLEST_MAPPED:
                return True
            offset = self._unchanged_at(view)
            # Only a whole buffer stays in place, and only once, or views of it would overlap.
            if offset is None or offset % mmap.PAGESIZE or offset in self._passed_on:
                offset = self._append(view)
            self._passed_on.add(offset)
            self._extents.append((offset, view.nbytes))
        return False

    def _placed(self, array: Any) -> "_Placed":
        placeholder = pickle.PickleBuffer(bytearray(1))
        offset = self._append(pickle.PickleBuffer(array).raw())
        self._placeholders[placeholder] = offset, array.nbytes
        return _Placed(array, placeholder)

    def _append(self, view: memoryview) -> int:
        offset, self._end = self._end, self._end + _whole_pages(view.nbytes)
        slab, start = divmod(offset, SLAB_BYTES)
        if start + view.nbytes <= _MAPPED_FOR_WRITING:
            # Processes take turns to call write on one file, but can fill mappings at once.
            _for_writing(self._descriptor, slab).write(view, start)
        else:
            write(self._descriptor, view, offset)
        return offset

    def _unchanged_at(self, buffer: memoryview) -> int | None:
        """The buffer's offset in the arena, if it is in the source chunk and is unchanged."""
        if buffer.readonly:
            return None
        for slab, mapping in self._sources.items():
            start = _address(buffer) - mapping.address
            if 0 <= start < len(mapping.memory):
                if slab not in self._touched:
                    self._touched[slab] = mapping.touched_pages()
                first, last = start // mmap.PAGESIZE, (start + buffer.nbytes - 1) // mmap.PAGESIZE
                if 1 not in self._touched[slab][first : last + 1]:
                    return slab * SLAB_BYTES + start
        return None


class _Placed:
    def __init__(self, array: Any, placeholder: pickle.PickleBuffer) -> None:
        self._reduced = type(array), (array.shape, array.dtype, placeholder)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _is_large_array(value: Any) -> bool:
    return is_simple_array(value) and value.nbytes >= _SMALLEST_MAPPED


class _Writable:
    def __init__(self, descriptor: int, slab: int) -> None:
        self._memory = mmap.mmap(descriptor, _MAPPED_FOR_WRITING, offset=slab * SLAB_BYTES)
        self._reached = 0

    def write(self, view: memoryview, start: int) -> None:
        if (end := start + view.nbytes) > self._reached:
            self._reached = end
            with contextlib.suppress(OSError):  # One call costs less than a fault for each page.
                self._memory.madvise(_POPULATE_WRITE, start, view.nbytes)
        self._memory[start:end] = view


_for_writing = lru_cache(_MOST_IDLE_MAPPINGS)(_Writable)


def put(descriptor: int, slab: int, value: Any) -> Payload:
    return Packer(descriptor, slab).put(value)


def views(descriptor: int, extents: list[tuple[int, int]]) -> list[memoryview]:
    """A read-only view of each extent, which is valid for as long as its slab is leased."""
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    slabs = {}
    for slab, end in _ends(extents).items():
        mapped = mmap.mmap(descriptor, end, flags, mmap.PROT_READ, offset=slab * SLAB_BYTES)
        slabs[slab] = memoryview(mapped)
    return [
        slabs[offset // SLAB_BYTES][offset % SLAB_BYTES :][:length] for offset, length in extents
    ]


def _ends(extents: Iterable[tuple[int, int]]) -> dict[int, int]:
    """Where the last of the extents ends, within each slab."""
    ends: dict[int, int] = {}
    for offset, length in extents:
        slab = offset // SLAB_BYTES
        ends[slab] = max(ends.get(slab, 0), offset % SLAB_BYTES + length)
    return ends


def put_pieces(descriptor: int, slab: int, pieces: list[bytes]) -> Payload:
    """Lay a pickle and its arrays into a slab, as `put` would have."""
    extents, end = [], slab * SLAB_BYTES
    for piece in (*pieces[1:], pieces[0]):
        write(descriptor, memoryview(piece), end)
        extents.append((end, len(piece)))
        end += _whole_pages(len(piece))
    return Payload(extents[-1], tuple(extents[:-1]), os.urandom(8))


def _whole_pages(length: int) -> int:
    return -(-length // mmap.PAGESIZE) * mmap.PAGESIZE


def write(descriptor: int, view: memoryview, offset: int) -> None:
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def read(descriptor: int, offset: int, length: int) -> bytes:
    data = os.pread(descriptor, length, offset)
    while len(data) < length:  # One call reads at most 2 GiB.
        more = os.pread(descriptor, length - len(data), offset + len(data))
        if not more:
            break
        data += more
    return data


def _address(buffer: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
