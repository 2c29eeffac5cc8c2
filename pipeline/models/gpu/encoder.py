"""The encoder of BERT and its relatives in plain torch, on texts laid end to end.

Most small embedding models and classifiers are of this kind. Unlike transformers' code, this can be
recorded as CUDA graphs.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.models.card import Array, HubModel
from pipeline.models.gpu.attention import Attention, with_mask
from pipeline.models.gpu.checkpoint import Checkpoint, Head, Pair, read_checkpoint
from pipeline.models.gpu.packing import PackedLayout, PackedShape, pieces
from pipeline.models.hub import read_json
from pipeline.models.plain import plain_settings
from pipeline.models.pooling import pooled

# From the padded states of some texts, and their mask, to a float32 row for each text.
Finish = Callable[[Tensor, Tensor], Tensor]

_MOST_ROWS = 2**15  # Enough to fill a card. More would only take memory.
_MOST_CELLS = 2 * _MOST_ROWS  # The most tokens in a piece once it is padded for pooling.


def own_encoder(model: HubModel, device: str, dtype: torch.dtype) -> "Encoder | None":
    """None for a model of another kind. It must still be checked against the reference."""
    settings = None if model.classifies else plain_settings(model.folder)
    if not model.card.takes_tokens or not (settings or model.classifies):
        return None
    checkpoint = read_checkpoint(model.folder, read_json(model.folder / "config.json"))
    if checkpoint and settings:
        return Encoder(checkpoint, partial(pooled, settings), device, dtype)
    if checkpoint and checkpoint.classifier:
        return Encoder(checkpoint, classifying(checkpoint.classifier, device), device, dtype)
    return None


def classifying(head: Head, device: str) -> Finish:
    hidden, output = ([each.to(device) for each in pair] for pair in (head.hidden, head.output))
    return lambda states, _: functional.linear(
        head.activation(functional.linear(states[:, 0].float(), *hidden)), *output
    )


class Encoder:
    """From each text's tokens to its row. Several threads may call it at once."""

    def __init__(
        self, checkpoint: Checkpoint, finish: Finish, device: str, dtype: torch.dtype
    ) -> None:
        def moved(pair: Pair) -> Pair:
            return pair[0].to(device, dtype), pair[1].to(device, dtype)

        self._words, self._positions = moved((checkpoint.words, checkpoint.positions))
        self._first_norm = moved(checkpoint.first_norm)
        self._matrices = [list(map(moved, layer.matrices)) for layer in checkpoint.layers]
        self._norms = [list(map(moved, layer.norms)) for layer in checkpoint.layers]
        self._heads, self._epsilon, self._pad = checkpoint.heads, checkpoint.epsilon, checkpoint.pad
        bias = checkpoint.attention_bias
        self._bias = None if bias is None else bias.to(device, dtype)
        self._finish = finish
        self._attention: Attention = with_mask
        self.device = self._words.device
        self.most_tokens = len(self._positions) - (0 if self._pad is None else self._pad + 1)

    def using(self, attention: Attention) -> "Encoder":
        """The same network, computed another way."""
        other = copy.copy(self)
        other._attention = attention
        return other

    @torch.inference_mode()
    def __call__(self, tokens: list[bytes]) -> Tensor:
        cut = pieces(tokens, self._shape_for, self.device)
        rows = torch.cat([self.run(PackedLayout(each.shape, each.numbers)) for each in cut])
        places = torch.cat([each.places for each in cut])
        return torch.empty_like(rows).index_copy_(0, places, rows)

    def run(self, layout: PackedLayout) -> Tensor:
        """A row for each slot. It never waits for the device."""
        states = functional.embedding(layout.ids, self._words)
        states += functional.embedding(self._positions_in(layout), self._positions)
        states = self._normed(states, self._first_norm)
        bias = self._bias_for(layout.shape.width)
        for matrices, (attention_norm, last_norm) in zip(self._matrices, self._norms, strict=True):
            projections, mixing, widening, narrowing = matrices
            projected = functional.linear(states, *projections)
            by_head = torch.unflatten(projected, 1, (3, self._heads, -1))
            attended = self._attention(by_head, layout, bias).flatten(1)
            states = self._normed(functional.linear(attended, *mixing).add_(states), attention_norm)
            widened = functional.gelu(functional.linear(states, *widening))
            states = self._normed(functional.linear(widened, *narrowing).add_(states), last_norm)
        return self._finish(layout.padded(states), layout.mask.long())

    def _shape_for(self, lengths: Array) -> PackedShape:
        ends, width = lengths.cumsum(), max(1, int(lengths[0]))
        # The pieces are of equal size, as a small last one would be slow.
        aim = ends[-1] / max(1, -(-ends[-1] // _MOST_ROWS))
        slots = min(int(ends.searchsorted(aim)) + 1, max(1, _MOST_CELLS // width))
        return PackedShape(max(1, int(ends[slots - 1])), slots, width)

    def _positions_in(self, layout: PackedLayout) -> Tensor:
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
