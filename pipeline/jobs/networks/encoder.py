"""The encoder of BERT and its relatives in plain torch, on texts laid end to end.

Most small embedding models and classifiers are of this kind, and importing transformers takes
longer than embedding a thousand texts.
"""

import copy
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.jobs.networks.attention import Attention, with_mask
from pipeline.jobs.networks.checkpoint import Checkpoint, Pair
from pipeline.jobs.networks.linears import Linear
from pipeline.jobs.networks.packing import Array, Layout, Shape, pieces

# From the padded states of some texts, and their mask, to a float32 row for each text.
Finish = Callable[[Tensor, Tensor], Tensor]

# Enough to spread the cost of reading the weights. More would only take memory.
_MOST_ROWS = {"cpu": 2**11, "cuda": 2**15}
_ROW_STEP = 32  # Few enough shapes to compile a kernel for each, with about 1% of rows left over.


class Encoder:
    """From each text's tokens to its row. Several threads may call it at once."""

    def __init__(
        self, checkpoint: Checkpoint, finish: Finish, device: str, dtype: torch.dtype
    ) -> None:
        def moved(pair: Pair) -> Pair:
            return pair[0].to(device, dtype), pair[1].to(device, dtype)

        self._words, self._positions = moved((checkpoint.words, checkpoint.positions))
        self._first_norm = moved(checkpoint.first_norm)
        self._norms = [list(map(moved, layer.norms)) for layer in checkpoint.layers]
        self._heads, self._epsilon, self._pad = checkpoint.heads, checkpoint.epsilon, checkpoint.pad
        bias = checkpoint.attention_bias
        self._bias = None if bias is None else bias.to(device, dtype)
        self._finish = finish
        self._attention: Attention = with_mask
        self.device = self._words.device
        self.most_tokens = len(self._positions) - (0 if self._pad is None else self._pad + 1)
        self.linears = [
            Linear(*moved(pair)) for each in checkpoint.layers for pair in each.matrices
        ]

    def using(self, attention: Attention, linears: Iterable[Linear]) -> "Encoder":
        """The same network, computed another way."""
        other = copy.copy(self)
        other._attention, other.linears = attention, list(linears)
        return other

    @torch.inference_mode()
    def __call__(self, tokens: list[bytes]) -> Tensor:
        cut = pieces(tokens, self._shape_for, self.device)
        rows = torch.cat([self.run(Layout(each.shape, each.numbers, each.lengths)) for each in cut])
        places = torch.cat([each.places for each in cut])
        return torch.empty_like(rows).index_copy_(0, places, rows)

    def run(self, layout: Layout) -> Tensor:
        """A row for each slot. It never waits for the device."""
        states = functional.embedding(layout.ids, self._words)
        states += functional.embedding(self._positions_in(layout), self._positions)
        states, bias = self._normed(states, self._first_norm), self._bias_for(layout.shape.width)
        for number, (attention_norm, last_norm) in enumerate(self._norms):
            projections, mixing, widening, narrowing = self.linears[4 * number : 4 * number + 4]
            projected = torch.unflatten(projections(states), 1, (3, self._heads, -1))
            attended = self._attention(projected, layout, bias).flatten(1)
            states = self._normed(mixing.plus(attended, states), attention_norm)
            states = self._normed(narrowing.plus(widening.then_gelu(states), states), last_norm)
        return self._finish(layout.padded(states), layout.mask.long())

    def _shape_for(self, lengths: Array) -> Shape:
        ends, width = lengths.cumsum(), max(1, int(lengths[0]))
        # Equal pieces, as a small last one would be slow.
        aim = ends[-1] / max(1, -(-ends[-1] // _MOST_ROWS[self.device.type]))
        slots = int(ends.searchsorted(aim)) + 1
        return Shape(-(-max(1, int(ends[slots - 1])) // _ROW_STEP) * _ROW_STEP, slots, width)

    def _positions_in(self, layout: Layout) -> Tensor:
        if self._pad is None:
            return layout.offsets
        counted = (layout.ids != self._pad) & layout.used
        counts = counted.cumsum(0)
        return (counts - (counts - counted.long())[layout.starts]) * counted + self._pad

    def _bias_for(self, width: int) -> Tensor | None:
        if self._bias is None:
            return None
        columns = torch.arange(width, device=self.device)
        distances = columns - columns[:, None] + len(self._positions)
        return self._bias[None, :, distances].contiguous()

    def _normed(self, states: Tensor, norm: Pair) -> Tensor:
        return functional.layer_norm(states, states.shape[-1:], *norm, self._epsilon)
