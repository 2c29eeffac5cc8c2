"""Attention in bfloat16 for a CPU without AMX, where torch's own kernel takes a third of the time.

oneDNN's batched product is far quicker there, but is compiled anew for each shape. So texts are
padded into tiles of a few shapes, each small enough to stay in the cache.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy
import torch
from torch import Tensor

from pipeline.jobs.networks.attention import by_length
from pipeline.jobs.networks.packing import Array, Layout

_WIDTH_STEP = 16
_TILE_TOKENS = 256
# Scores are taken relative to the first token's, which is cheaper than to their maximum. So a sum
# of weights is at least 1, and bfloat16 has room for it up to 2**128.
_LARGEST_SUM = 2.0**100


class _Tile(NamedTuple):
    start: int
    width: int
    sources: Tensor  # For each cell of its queries, keys and values: one head of one token.
    mask: Tensor  # (texts and heads, width, 1): 1 for a token, and 0 for padding.


class _Plan(NamedTuple):
    tiles: list[_Tile]
    cells: int
    places: Tensor  # The cell of each head of each row.


_plans: "WeakKeyDictionary[Layout, _Plan]" = WeakKeyDictionary()  # All the layers use one.


def by_tiles(projected: Tensor, layout: Layout, bias: Tensor | None) -> Tensor:
    """As `by_length`, which takes over for a bias, and for scores that are out of range."""
    rows, _, heads, size = projected.shape
    if layout not in _plans:
        assert layout.lengths is not None
        _plans[layout] = _plan(layout.lengths, rows, heads, projected.dtype)
    plan, flat = _plans[layout], projected.reshape(-1, size)
    if bias is not None or not plan.tiles:
        return by_length(projected, layout, bias)
    totals, sums = flat.new_empty(plan.cells, size), flat.new_empty(plan.cells, 1)
    for start, width, sources, mask in plan.tiles:
        query, key, value = flat.index_select(0, sources).view(3, -1, width, size)
        weights = torch.bmm(query.mul_(size**-0.5), (key - key[:, :1]).mT).exp_()
        cells = slice(start, start + mask.numel())
        torch.bmm(weights, value.mul_(mask), out=totals[cells].view_as(value))
        torch.bmm(weights, mask, out=sums[cells].view_as(mask))
    if not sums.max() < _LARGEST_SUM:
        return by_length(projected, layout, bias)
    return totals.div_(sums).index_select(0, plan.places).view(rows, heads, size)


def _plan(lengths: Array, rows: int, heads: int, dtype: torch.dtype) -> _Plan:
    """`lengths` are the longest first. Padding repeats a token, and a last tile its last text."""
    lengths = lengths[lengths > 0]
    starts, each_head = lengths.cumsum() - lengths, numpy.arange(heads)
    tiles, first, cells = [], 0, 0
    places = numpy.zeros((rows, heads), numpy.int64)
    while first < len(lengths):
        width = -(-int(lengths[first]) // _WIDTH_STEP) * _WIDTH_STEP
        count = max(1, _TILE_TOKENS // width)
        texts = numpy.arange(first, first + count).clip(max=len(lengths) - 1)
        columns, own = numpy.arange(width), lengths[texts, None]
        tokens, is_token = starts[texts, None] + numpy.minimum(columns, own - 1), columns < own
        kinds = numpy.arange(3)[:, None, None, None]
        sources = (tokens[:, None] * 3 + kinds) * heads + each_head[:, None]
        text, column = is_token.nonzero()
        own_cells = (text[:, None] * heads + each_head) * width + column[:, None]
        places[tokens[is_token]] = cells + own_cells
        mask = torch.from_numpy(is_token.repeat(heads, 0)[..., None]).to(dtype)
        tiles.append(_Tile(cells, width, torch.from_numpy(sources.ravel()), mask))
        first, cells = first + count, cells + count * heads * width
    return _Plan(tiles, cells, torch.from_numpy(places.ravel()))
