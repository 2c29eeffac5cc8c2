"""Vectors of length 1 in memory, by their documents' `_id`s. One thread writes, and many read."""

import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy

from pipeline.mongo.vector_batches import Array
from pipeline.records.identity import comparable

_BLOCK_ROWS = 2**14  # It grows a block at a time, so that it is never copied.
_MOST_FILTERS = 64
_BYTES_AN_ID = 250 + _MOST_FILTERS
NO_SCORE = -numpy.inf


class TooManyVectors(Exception):
    pass


class Matrix:
    def __init__(self, size: int, most_bytes: int) -> None:
        self.size, self._most_rows = size, most_bytes // (4 * size + _BYTES_AN_ID)
        self._blocks: list[Array] = []
        self.ids: list[Any] = []  # By row.
        self.rows: dict[Hashable, int] = {}
        self._free: list[int] = []
        # For each recent narrow filter: the rows that did not match, and have not changed since.
        self._ruled_out: dict[str, Array] = {}
        self._being_listed: dict[object, Array] = {}
        self._lock = threading.Lock()  # It guards those two.

    def put(self, ids: list[Any], vectors: Array) -> None:
        """A vector that is all zeros or is not finite removes its `_id`."""
        with numpy.errstate(all="ignore"):
            units = vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True)
        changed = []
        for id, unit, is_usable in zip(ids, units, numpy.isfinite(units).all(axis=1), strict=True):
            key = comparable(id)
            if not is_usable:
                self.remove([key])
                continue
            if (row := self.rows.get(key)) is None:
                row = self.rows[key] = self._new_row(id)
            self._blocks[row // _BLOCK_ROWS][row % _BLOCK_ROWS] = unit
            changed.append(row)
        with self._lock:
            for mask in *self._ruled_out.values(), *self._being_listed.values():
                mask[[row for row in changed if row < len(mask)]] = False

    def remove(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            if (row := self.rows.pop(key, None)) is not None:
                self._blocks[row // _BLOCK_ROWS][row % _BLOCK_ROWS] = 0
                self._free.append(row)

    def scores(self, vector: Array) -> Array:
        """For each row, a float32 cosine. A row that is free has NO_SCORE."""
        count, free = len(self.ids), list(self._free)
        unit = (vector / numpy.linalg.norm(vector)).astype(numpy.float32)
        scores = numpy.empty(count, numpy.float32)
        for start in range(0, count, _BLOCK_ROWS):
            block = self._blocks[start // _BLOCK_ROWS][: count - start]
            numpy.matmul(block, unit, out=scores[start : start + len(block)])
        scores[[row for row in free if row < count]] = NO_SCORE
        return scores

    def ruled_out(self, where: str) -> Array | None:
        """For each row, or for the first ones: whether it is known not to match the filter."""
        with self._lock:
            if (mask := self._ruled_out.pop(where, None)) is not None:
                self._ruled_out[where] = mask  # The filter that was used longest ago comes first.
            return mask

    def rule_out_all_but(self, matching_ids: Callable[[], list[Any]], where: str | None) -> Array:
        """The result is remembered under `where`, unless that is None."""
        mask, listing = numpy.ones(len(self.ids), bool), object()
        with self._lock:  # A row that changes during the listing must not be ruled out.
            self._being_listed[listing] = mask
        try:
            rows = (self.rows.get(comparable(each), len(mask)) for each in matching_ids())
            mask[[row for row in rows if row < len(mask)]] = False
            with self._lock:
                if where is not None:
                    self._ruled_out[where] = mask
                if len(self._ruled_out) > _MOST_FILTERS:
                    del self._ruled_out[next(iter(self._ruled_out))]
        finally:
            with self._lock:
                del self._being_listed[listing]
        return mask

    def _new_row(self, id: Any) -> int:
        if self._free:
            self.ids[row := self._free.pop()] = id
            return row
        if len(self.ids) >= self._most_rows:
            raise TooManyVectors
        if len(self.ids) == len(self._blocks) * _BLOCK_ROWS:
            self._blocks.append(numpy.zeros((_BLOCK_ROWS, self.size), numpy.float32))
        self.ids.append(id)
        return len(self.ids) - 1


def best_rows(scores: Array, count: int) -> list[int]:
    """The best first. Of equals, the earlier row."""
    rows = numpy.flatnonzero(scores > NO_SCORE)
    if count < len(rows):
        usable = scores if len(rows) == len(scores) else scores[rows]
        rows = rows[usable >= numpy.partition(usable, -count)[-count]]
    best: list[int] = rows[numpy.argsort(-scores[rows], kind="stable")[:count]].tolist()
    return best
