"""Turns a batch of raw BSON documents into a matrix of their vectors, and scores its rows."""

import contextlib
import struct
from collections.abc import Callable
from typing import Any

import bson
import numpy
from bson.codec_options import CodecOptions
from numpy.lib.stride_tricks import sliding_window_view

from pipeline.mongo.documents import (
    BOOKKEEPING,
    FINGERPRINT,
    MODEL_INPUT,
    MODEL_OUTPUT,
    SOURCE,
    marks_in,
)
from pipeline.mongo.values import FLOAT32_HEADER, VECTOR_SUBTYPE, document_bounds, vectors_as_lists

Array = numpy.ndarray[Any, Any]
Document = dict[str, Any]

_VARYING = FINGERPRINT, SOURCE, MODEL_INPUT, MODEL_OUTPUT


class OtherVectors(Exception):
    """Some of the vectors cannot be compared with the query's. The text says how that showed."""


class VectorBatch:
    """Documents that each hold an `_id`, a vector and marks.

    Decoding them takes longer than all the rest of a search. Usually they differ only in their
    `_id`s, numbers, fingerprints and sources. Then only the first is decoded, and the numbers are
    cut out of the raw bytes.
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
        self._bounds = document_bounds(data)
        self.kinds = [self.document(0)]  # Every document, or only the first if all are alike.
        self.of_others = 0  # How many documents are left out. Their rows are NaN.
        rows = None if is_left_out(self.kinds[0]) else self._cut_out(self.kinds[0], field, size)
        if rows is None:
            self.kinds = bson.decode_all(data, codec)
            left_out = list(map(is_left_out, self.kinds))
            vectors = [
                None if is_out else document.get(field)
                for document, is_out in zip(self.kinds, left_out, strict=True)
            ]
            rows, self.of_others = as_matrix(vectors, size), sum(left_out)
        self.rows: Array = rows

    def document(self, row: int) -> Document:
        start, end = self._bounds[row : row + 2]
        found: Document = bson.decode(self._data[start:end], self._codec)
        return found

    def _cut_out(self, first: Document, field: str, size: int) -> Array | None:
        """The vectors, if every document ends as the first does, apart from what may vary."""

        def tail(numbers: bytes, fingerprints: bytes) -> Array:
            """The first document after its `_id`, with what may vary filled with these bytes."""
            filled = {name: value for name, value in first.items() if name != "_id"}
            filled[field] = bson.Binary(FLOAT32_HEADER + numbers * 4 * size, VECTOR_SUBTYPE)
            for name, mark in marks_in(first).items():
                varying = (part for part in _VARYING if type(mark.get(part)) is bytes)
                mark = mark | {part: fingerprints * len(mark[part]) for part in varying}
                filled[BOOKKEEPING] = {**filled[BOOKKEEPING], name: mark}
            return numpy.frombuffer(bson.encode(filled, False, self._codec), numpy.uint8)[4:]

        blank, bounds = tail(b"\0", b"\0"), numpy.array(self._bounds)
        if not isinstance(first.get(field), bson.Binary) or numpy.diff(bounds).min() < len(blank):
            return None
        windows = sliding_window_view(numpy.frombuffer(self._data, numpy.uint8), len(blank))
        tails = windows[bounds[1:] - len(blank)]
        fixed = blank == tail(b"\1", b"\1")
        if (tails[:, fixed] != blank[fixed]).any():
            return None
        start = (blank != tail(b"\1", b"\0")).argmax()
        numbers: Array = tails[:, start : start + 4 * size].view("<f4")
        return numbers.astype(numpy.float64)


def as_matrix(values: list[Any], size: int) -> Array:
    """Takes stored vectors of any form. A value that is no vector gives a row of NaN."""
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
    """A row of zeros scores NaN. It avoids BLAS, whose sums depend on a row's position."""
    with numpy.errstate(all="ignore"):
        lengths = numpy.sqrt(numpy.einsum("ij,ij->i", rows, rows)) * numpy.linalg.norm(vector)
        scores: Array = numpy.einsum("ij,j->i", rows, vector) / lengths
    return numpy.where(numpy.isfinite(scores), scores.clip(-1, 1), numpy.nan)
