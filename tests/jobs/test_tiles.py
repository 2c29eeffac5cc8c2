"""Attention in tiles gives what attention over each text alone gives."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.jobs.networks import tiles
from pipeline.jobs.networks.attention import by_length
from pipeline.jobs.networks.packing import Layout, Shape, pieces


def laid_out(lengths):
    shape = Shape(sum(lengths) + 3, len(lengths), max(1, *lengths))
    [piece] = pieces([bytes(4 * each) for each in lengths], lambda _: shape, torch.device("cpu"))
    projected = torch.randn(shape.rows, 3, 2, 8, generator=torch.Generator().manual_seed(0))
    projected[sum(lengths) :] = torch.nan  # The rows that are left over may hold anything.
    return projected, Layout(shape, piece.numbers, piece.lengths), None


@given(st.lists(st.integers(0, 20) | st.integers(0, 300), min_size=1, max_size=30).filter(any))
def test_texts_of_any_lengths_attend_only_to_themselves(lengths):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "by_length", None)
        attended = tiles.by_tiles(*laid_out(lengths))
    torch.testing.assert_close(attended[:-3], by_length(*laid_out(lengths))[:-3])


@pytest.mark.parametrize("first_key", [-40.0, 40.0])
def test_scores_far_from_the_first_tokens_neither_overflow_nor_vanish(first_key):
    projected, layout, bias = laid_out([5, 3])
    projected[:, 0], projected[0, 1] = 1.0, first_key
    expected = by_length(projected, layout, bias)
    torch.testing.assert_close(tiles.by_tiles(projected, layout, bias)[:-3], expected[:-3])
