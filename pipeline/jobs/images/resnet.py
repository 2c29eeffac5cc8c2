"""ResNet in plain torch, as far as its pooled features."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_EPSILON = 1e-5  # Of its batch norms.


class _Convolution:
    """With its batch norm folded in."""

    def __init__(self, weights: dict[str, Tensor], name: str, stride: int, dtype: torch.dtype):
        gain, bias, mean, variance = (
            weights[f"{name}.normalization.{each}"]
            for each in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gain / (variance + _EPSILON).sqrt()
        weight = weights[f"{name}.convolution.weight"] * gain[:, None, None, None]
        self._weight = weight.to(dtype, memory_format=torch.channels_last)
        self._bias = (bias - mean * gain).to(dtype)
        self._stride, self._padding = [stride] * 2, [weight.shape[-1] // 2] * 2

    def __call__(self, maps: Tensor) -> Tensor:
        return functional.conv2d(maps, self._weight, self._bias, self._stride, self._padding)

    def then_relu(self, maps: Tensor) -> Tensor:
        return self(maps).relu_()

    def plus_then_relu(self, maps: Tensor, residual: Tensor) -> Tensor:
        return self(maps).add_(residual).relu_()


class _Fused(_Convolution):
    """For a CPU: oneDNN arranges the weights once, and does the next steps in the same pass."""

    def __init__(self, weights: dict[str, Tensor], name: str, stride: int, dtype: torch.dtype):
        super().__init__(weights, name, stride, dtype)
        geometry = self._padding, self._stride, [1, 1], 1
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(self._weight, *geometry)
        self._arguments = self._weight, self._bias, *geometry

    def __call__(self, maps: Tensor, then: str = "none") -> Tensor:
        result: Tensor = torch.ops.mkldnn._convolution_pointwise.default(
            maps, *self._arguments, then, [], ""
        )
        return result

    def then_relu(self, maps: Tensor) -> Tensor:
        return self(maps, "relu")

    def plus_then_relu(self, maps: Tensor, residual: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._convolution_pointwise.binary(
            maps, residual, *self._arguments, "add", 1.0, "relu", [], ""
        )
        return result


class ResNet:
    """Raises KeyError for weights in another form. Several threads may call it at once."""

    def __init__(
        self, weights: dict[str, Tensor], config: dict[str, Any], dtype: torch.dtype, fused: bool
    ) -> None:
        def convolution(name: str, stride: int) -> _Convolution:
            return (_Fused if fused else _Convolution)(weights, name, stride, dtype)

        self._dtype, self._stem = dtype, convolution("embedder.embedder", 2)
        self._blocks = []
        for stage, depth in enumerate(config["depths"]):
            for number in range(depth):
                at = f"encoder.stages.{stage}.layers.{number}."
                stride = 2 if stage and not number else 1
                strides = [1, stride, 1] if config["layer_type"] == "bottleneck" else [stride, 1]
                steps = [convolution(f"{at}layer.{n}", each) for n, each in enumerate(strides)]
                projects = f"{at}shortcut.convolution.weight" in weights
                shortcut = convolution(f"{at}shortcut", stride) if projects else None
                self._blocks.append((steps, shortcut))

    def __call__(self, pixels: Tensor) -> Tensor:
        maps = self._stem.then_relu(pixels.to(self._dtype).permute(0, 3, 1, 2))
        maps = functional.max_pool2d(maps, 3, 2, 1)
        for (*steps, last), shortcut in self._blocks:
            residual = shortcut(maps) if shortcut else maps
            for step in steps:
                maps = step.then_relu(maps)
            maps = last.plus_then_relu(maps, residual)
        return maps.mean((2, 3), dtype=torch.float32)
