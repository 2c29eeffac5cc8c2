"""Cuts a batch into pieces: inputs of like length, padded to the longest of them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy

from pipeline.models.card import Array
from pipeline.models.wordpiece import TOKEN_BYTES


class Limits(NamedTuple):
    """The limits on one piece. Its padding may reach the larger of the two allowances."""

    tokens: int
    padding_tokens: int
    padding_share: float  # A share of the piece's real tokens.
    images: int


def pieces_of(inputs: list[Any], limits: Limits) -> Iterator[tuple[Array, tuple[Array, ...]]]:
    """Each piece's places in the batch, and its arrays: the pixels, or the ids and their mask."""
    if not isinstance(inputs[0], bytes):
        for places in evenly(len(inputs), limits.images):
            yield places, (numpy.stack([inputs[at] for at in places]),)
        return
    lengths = numpy.fromiter(map(len, inputs), numpy.int64, len(inputs)) // TOKEN_BYTES
    for places in by_length(lengths, limits):
        mask = numpy.arange(max(1, lengths[places[0]])) < lengths[places, None]
        ids = numpy.zeros(mask.shape, numpy.int64)
        ids[mask] = numpy.frombuffer(b"".join([inputs[at] for at in places.tolist()]), numpy.int32)
        yield places, (ids, mask.astype(numpy.int64))


def evenly(count: int, most: int) -> list[Array]:
    return numpy.array_split(numpy.arange(count), -(-count // most))


def by_length(lengths: Array, limits: Limits) -> Iterator[Array]:
    """The places of each piece's texts, the longest first."""
    left = numpy.argsort(-lengths, kind="stable")
    while len(left):
        width = max(1, lengths[left[0]])
        real = lengths[left[: max(1, limits.tokens // width)]].cumsum()
        padding = width * numpy.arange(1, len(real) + 1) - real
        allowed = numpy.maximum(limits.padding_tokens, limits.padding_share * real)
        count = max(1, int(numpy.append(padding <= allowed, False).argmin()))
        yield left[:count]
        left = left[count:]
