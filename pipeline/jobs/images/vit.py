"""ViT and DINOv2 in plain torch, as far as the first token's last state."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.jobs.networks.checkpoint import Pair
from pipeline.jobs.networks.linears import Linear, Prepacked

_NAMES = {  # Of a layer's two norms, and of its widening and narrowing matrices.
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
}


class Transformer:
    """Raises KeyError for weights in another form. Several threads may call it at once."""

    def __init__(
        self,
        weights: dict[str, Tensor],
        config: dict[str, Any],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        fused: bool,
    ) -> None:
        def pair(name: str) -> Pair:
            return weights[f"{name}.weight"], weights[f"{name}.bias"]

        def linear(weight: Tensor, bias: Tensor, scaled_by: str = "") -> Linear:
            if (factors := weights.get(scaled_by)) is not None:
                weight, bias = weight * factors[:, None], bias * factors
            return (Prepacked if fused else Linear)(weight.to(dtype), bias.to(dtype))

        self._dtype, self._heads = dtype, config["num_attention_heads"]
        self._epsilon, self._side = config["layer_norm_eps"], config["patch_size"]
        self._grid = shape[0] // self._side, shape[1] // self._side
        weight, bias = pair("embeddings.patch_embeddings.projection")
        # Always in float32: in a smooth image, rounding the pixels would be noise to the model.
        self._patches = Linear(weight.permute(0, 2, 3, 1).flatten(1), bias)
        positions = weights["embeddings.position_embeddings"][0]
        self._first = weights["embeddings.cls_token"] + positions[0]
        self._positions = _resampled(positions[1:], self._grid)
        self._last_norm = pair("layernorm")
        self._layers = []
        before, after, widening, narrowing = _NAMES[config["model_type"]]
        for number in range(config["num_hidden_layers"]):
            at = f"encoder.layer.{number}."
            three = [pair(f"{at}attention.attention.{each}") for each in ("query", "key", "value")]
            weight, bias = map(torch.cat, zip(*three, strict=True))
            linears = (
                linear(weight, bias),
                linear(*pair(f"{at}attention.output.dense"), f"{at}layer_scale1.lambda1"),
                linear(*pair(at + widening)),
                linear(*pair(at + narrowing), f"{at}layer_scale2.lambda1"),
            )
            self._layers.append((pair(at + before), pair(at + after), *linears))

    def __call__(self, pixels: Tensor) -> Tensor:
        count, side, (down, across) = len(pixels), self._side, self._grid
        cut = pixels[:, : down * side, : across * side].reshape(count, down, side, across, side * 3)
        states = self._patches(cut.transpose(2, 3).reshape(count, down * across, -1))
        states = torch.cat([self._first.expand(count, 1, -1), states.add_(self._positions)], 1)
        # The states stay in float32, since each layer adds little to them.
        for layer in self._layers:
            before, after, projections, mixing, widening, narrowing = layer
            projected = projections(self._normed(states, before).to(self._dtype))
            projected = torch.unflatten(projected, 2, (3, self._heads, -1))
            query, key, value = projected.permute(2, 0, 3, 1, 4)
            if layer is self._layers[-1]:  # Nothing reads the other tokens any more.
                query, states = query[:, :, :1], states[:, :1].contiguous()
            attended = functional.scaled_dot_product_attention(query, key, value)
            states += mixing(attended.transpose(1, 2).flatten(2))
            states += narrowing(widening.then_gelu(self._normed(states, after).to(self._dtype)))
        return self._normed(states[:, 0], self._last_norm)

    def _normed(self, states: Tensor, norm: Pair) -> Tensor:
        return functional.layer_norm(states, states.shape[-1:], *norm, self._epsilon)


def _resampled(positions: Tensor, grid: tuple[int, int]) -> Tensor:
    """DINOv2 was trained on larger images than its processor makes."""
    side = round(len(positions) ** 0.5)
    square = positions.T.reshape(1, -1, side, side)
    return functional.interpolate(square, grid, mode="bicubic").flatten(2)[0].T.contiguous()
