"""The supervisor's account of the arena: which slabs are in use, and which can be used again."""

import ctypes
import os
from collections import defaultdict

from pipeline.host.arena import SLAB_BYTES
from pipeline.protocol.messages import Payload
from pipeline.protocol.stages import Stage

_PUNCH_HOLE = 3  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE


class Slabs:
    def __init__(self, descriptor: int, spare_limit: int) -> None:
        self.descriptor = descriptor
        self._spare_limit = spare_limit
        # Spare slabs are kept by stage, whose chunks are of like size. None is the supervisor.
        self._spare: dict[Stage | None, list[int]] = defaultdict(list)
        self._spare_bytes = 0
        self._extents: list[int] = []  # How many bytes of each slab hold memory.
        self._writers: dict[int, int] = {}  # The process that last wrote to each slab.

    def lease(self, stage: Stage | None, writer: int = 0) -> "Lease":
        """Prefers a slab that `writer` was the last to fill, as that process has it mapped."""
        if spare := self._spare[stage]:
            number = next((n for n in reversed(spare) if self._writers[n] == writer), spare[-1])
            spare.remove(number)
            self._spare_bytes -= self._extents[number]
        else:
            number = len(self._extents)
            self._extents.append(0)
        self._writers[number] = writer
        return Lease(self, stage, number)

    def filled(self, payload: Payload) -> None:
        slab, start = divmod(payload.pickle[0], SLAB_BYTES)
        self._extents[slab] = max(self._extents[slab], start + payload.pickle[1])

    def give_back(self, stage: Stage | None, number: int) -> None:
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

    def __init__(self, slabs: Slabs, stage: Stage | None, number: int) -> None:
        self._slabs, self._stage, self.number = slabs, stage, number

    def __del__(self) -> None:
        if self._slabs.descriptor >= 0:
            self._slabs.give_back(self._stage, self.number)
