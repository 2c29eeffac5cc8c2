"""Lays a batch's texts end to end, in pieces of a few shapes, so that no text is padded."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from pipeline.models.card import Array
from pipeline.models.gpu.copying import to_device
from pipeline.models.wordpiece import TOKEN_BYTES


class PackedShape(NamedTuple):
    rows: int  # One for each token. Those left over are computed and ignored.
    slots: int  # One for each text. Those left over are empty.
    width: int  # No text is longer.

    @property
    def size(self) -> int:
        """How many numbers a piece has: its tokens, the bounds of its texts, and their places."""
        return self.rows + 2 * self.slots + 1


class Piece(NamedTuple):
    shape: PackedShape
    lengths: Array
    numbers: Tensor  # `shape.size` of them, on the device.

    @property
    def places(self) -> Tensor:
        """Where each of its texts is in the batch."""
        return self.numbers[-self.shape.slots :][: len(self.lengths)].long()


# Chooses the next piece's shape, given the lengths of the texts that are left, longest first.
Shaper = Callable[[Array], PackedShape]


def pieces(tokens: list[bytes], shaper: Shaper, device: torch.device) -> list[Piece]:
    """Cut the batch, and start one copy of all its pieces on the current stream."""
    lengths = numpy.fromiter(map(len, tokens), numpy.int64, len(tokens)) // TOKEN_BYTES
    order = numpy.argsort(-lengths, kind="stable")
    ids = numpy.frombuffer(b"".join(map(tokens.__getitem__, order.tolist())), numpy.int32)
    lengths = lengths[order]
    bounds = numpy.concatenate([[0], lengths.cumsum()])
    cuts = list(_cuts(lengths, bounds, shaper))
    sizes = [shape.size for shape, _, _ in cuts]
    staged = free = numpy.zeros(sum(sizes), numpy.int32)
    for shape, first, end in cuts:
        used = bounds[end] - bounds[first]
        own_bounds = free[shape.rows :][: shape.slots + 1]
        free[:used] = ids[bounds[first] : bounds[end]]
        own_bounds[:] = used
        own_bounds[: end - first] = bounds[first:end] - bounds[first]
        free[shape.size - shape.slots :][: end - first] = order[first:end]
        free = free[shape.size :]
    arrived = to_device(staged, device).split_with_sizes(sizes)
    return [
        Piece(shape, lengths[first:end], numbers)
        for (shape, first, end), numbers in zip(cuts, arrived, strict=True)
    ]


def _cuts(lengths: Array, bounds: Array, shaper: Shaper) -> Iterator[tuple[PackedShape, int, int]]:
    first = 0
    while first < len(lengths):
        shape = shaper(lengths[first:])
        fitting = int(bounds.searchsorted(bounds[first] + shape.rows, "right")) - 1
        end = min(fitting, first + shape.slots)
        yield shape, first, end
        first = end


class PackedLayout:
    """Where each token of a piece is. It is worked out on the device, so a graph can hold it."""

    def __init__(self, shape: PackedShape, numbers: Tensor) -> None:
        self.shape = shape
        self.ids = numbers[: shape.rows]
        self.bounds = numbers[shape.rows :][: shape.slots + 1]
        rows = torch.arange(shape.rows, dtype=torch.int32, device=numbers.device)
        self.used = rows < self.bounds[-1]
        self.slots = torch.searchsorted(self.bounds[1:], rows, right=True) * self.used
        self.starts = self.bounds[self.slots]
        self.offsets = (rows - self.starts) * self.used
        self._columns = torch.arange(shape.width, device=numbers.device)

    @cached_property
    def mask(self) -> Tensor:
        """Which cells of the padded form hold a token."""
        return self._columns < self.bounds.diff()[:, None]

    @cached_property
    def _rows_of_cells(self) -> Tensor:
        # Padding repeats the first row, as one that is left over may hold anything, even NaN.
        return ((self.bounds[:-1, None] + self._columns) * self.mask).flatten()

    def padded(self, rows: Tensor) -> Tensor:
        """From a row for each token, to `slots` texts of `width` tokens."""
        return torch.unflatten(rows.index_select(0, self._rows_of_cells), 0, self.mask.shape)

    def unpadded(self, cells: Tensor) -> Tensor:
        return cells[self.slots, self.offsets]
