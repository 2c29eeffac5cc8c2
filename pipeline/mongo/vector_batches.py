"""Turns a batch of raw BSON documents into a matrix of their vectors, and scores its rows."""

import contextlib
import struct
from collections.abc import Callable
from typing import Any

import bson
import numpy
from bson.codec_options import CodecOptions
from numpy.lib.stride_tricks import sliding_window_view

from pipeline.mongo.documents import BOOKKEEPING, FINGERPRINT, SOURCE, marks_in
from pipeline.mongo.values import FLOAT32_HEADER, VECTOR_SUBTYPE, vectors_as_lists

Array = numpy.ndarray[Any, Any]
Document = dict[str, Any]

_length_at = struct.Struct("<i").unpack_from


class OtherVectors(Exception):
    """Some of the vectors cannot be compared with the query's. The text says how that showed."""


class VectorBatch:
    """Documents of an `_id`, a vector and marks.

    Decoding them takes longer than all the rest of a search. Usually they differ only in their
    `_id`s, numbers, fingerprints and sources. Then the first speaks for all, and the numbers are
    cut out.
    """

    def __init__(
        self,
        data: bytes,
        field: str,
        size: int,
        codec: CodecOptions[Any],
        is_left_out: Callable[[Document], bool] = lambda _: False,
    ) -> None:
        self._data, self._codec = data, codec
        self._bounds, end = [0], 0
        while end < len(data):
            self._bounds.append(end := end + _length_at(data, end)[0])
        self.kinds = [self.document(0)]  # One for each row, or one for them all.
        self.of_others = 0  # Those that are left out, whose rows are NaN.
        rows = None if is_left_out(self.kinds[0]) else self._cut_out(self.kinds[0], field, size)
        if rows is None:
            self.kinds = bson.decode_all(data, codec)
            left_out = list(map(is_left_out, self.kinds))
            vectors = (
                None if out else x.get(field) for x, out in zip(self.kinds, left_out, strict=True)
            )
            rows, self.of_others = as_matrix(list(vectors), size), sum(left_out)
        self.rows: Array = rows

    def document(self, row: int) -> Document:
        found: Document = bson.decode(self._data[slice(*self._bounds[row : row + 2])], self._codec)
        return found

    def _cut_out(self, first: Document, field: str, size: int) -> Array | None:
        def tail(numbers: bytes, fingerprints: bytes) -> Array:
            """What follows the `_id`, with those parts filled with the given bytes."""
            filled = {name: value for name, value in first.items() if name != "_id"}
            filled[field] = bson.Binary(FLOAT32_HEADER + numbers * 4 * size, VECTOR_SUBTYPE)
            for name, mark in marks_in(first).items():
                varying = (part for part in (FINGERPRINT, SOURCE) if type(mark.get(part)) is bytes)
                mark = mark | {part: fingerprints * len(mark[part]) for part in varying}
                filled[BOOKKEEPING] = {**filled[BOOKKEEPING], name: mark}
            return numpy.frombuffer(bson.encode(filled, False, self._codec), numpy.uint8)[4:]

        blank, bounds = tail(b"\0", b"\0"), numpy.array(self._bounds)
        if not isinstance(first.get(field), bson.Binary) or numpy.diff(bounds).min() < len(blank):
            return None
        windows = sliding_window_view(numpy.frombuffer(self._data, numpy.uint8), len(blank))
        tails, fixed = windows[bounds[1:] - len(blank)], blank == tail(b"\1", b"\1")
        if (tails[:, fixed] != blank[fixed]).any():
            return None
        start = (blank != tail(b"\1", b"\0")).argmax()
        numbers: Array = tails[:, start : start + 4 * size].view("<f4")
        return numbers.astype(numpy.float64)


def as_matrix(values: list[Any], size: int) -> Array:
    """From stored vectors of any form. One that someone has overwritten gives a row of NaN."""
    rows = numpy.full((len(values), size), numpy.nan)
    for row, value in zip(rows, values, strict=True):
        with contextlib.suppress(TypeError, ValueError, struct.error):
            if isinstance(value, bson.Binary) and value.startswith(FLOAT32_HEADER):
                value = numpy.frombuffer(value, "<f4", offset=len(FLOAT32_HEADER))
            elif isinstance(value, bson.Binary):
                value = vectors_as_lists(value)
            if isinstance(value, list | numpy.ndarray) and len(value):
                if len(value) != size:
                    raise OtherVectors(f"they have {len(value)} numbers, and the query {size}")
                row[:] = value
    return rows


def cosines(rows: Array, vector: Array) -> Array:
    """NaN for a row with no direction. Without BLAS, whose sums depend on a row's place."""
    with numpy.errstate(all="ignore"):
        lengths = numpy.sqrt(numpy.einsum("ij,ij->i", rows, rows)) * numpy.linalg.norm(vector)
        scores: Array = numpy.einsum("ij,j->i", rows, vector) / lengths
    return numpy.where(numpy.isfinite(scores), scores.clip(-1, 1), numpy.nan)
