"""Three ways to compute a linear layer, which is nine tenths of an encoder's work."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_USUAL_ROWS = 512  # oneDNN lays the weights out for about this many.
# A float32 of this size has no bits for a fraction, so adding it to a small number leaves that,
# rounded, in the lowest byte.
_ROUNDER = 1.5 * 2**23
_OUTLIERS = 14  # On MiniLM they cut the error to a quarter, and three times as many gain little.


class Linear:
    """The plain way, which works anywhere."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.weight, self.bias = weight, bias

    def __call__(self, rows: Tensor) -> Tensor:
        return functional.linear(rows, self.weight, self.bias)

    def then_gelu(self, rows: Tensor) -> Tensor:
        result = self(rows)
        return torch._C._nn.gelu_(result)  # type: ignore[attr-defined, no-any-return]

    def plus(self, rows: Tensor, residual: Tensor) -> Tensor:
        """It may overwrite `rows`."""
        return self(rows).add_(residual)


class Prepacked(Linear):
    """For a CPU: oneDNN arranges the weights once, and does the next step in the same pass.
    It compiles a kernel for each number of rows."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS), bias)
        self._fused: Callable[..., Tensor] = torch.ops.mkldnn._linear_pointwise.default
        self._adding: Callable[..., Tensor] = torch.ops.mkldnn._linear_pointwise.binary

    @staticmethod
    def supports(dtype: torch.dtype) -> bool:
        if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
            return False
        return dtype is torch.float32 or (
            dtype is torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )

    def __call__(self, rows: Tensor) -> Tensor:
        return self._fused(rows, self.weight, self.bias, "none", [], "")

    def then_gelu(self, rows: Tensor) -> Tensor:
        return self._fused(rows, self.weight, self.bias, "gelu", [], "none")

    def plus(self, rows: Tensor, residual: Tensor) -> Tensor:
        return self._adding(rows, residual, self.weight, self.bias, "add")


class Int8(Linear):
    """For a CPU with VNNI. Each output's weights have their own scale, and so has each token, so
    a result does not depend on the rest of its batch.

    Some inputs are far larger than the others, and would leave those few bits. The largest in the
    `seen` rows stay in float32. The rest are centred and evened out, which the weights undo.
    """

    def __init__(self, weight: Tensor, bias: Tensor, seen: Tensor) -> None:
        centre = seen.mean(0)
        spread = (seen - centre).square_().square_().mean(0).pow(0.25).clamp(min=1e-6)
        influence = weight.square().mean(0).sqrt().clamp(min=1e-6)
        self._outliers = (spread * influence).topk(min(len(centre) // 4, _OUTLIERS)).indices
        evening = (influence / (spread + 0.1 * spread.mean())).sqrt()
        evened = (weight / evening).index_fill_(1, self._outliers, 0)
        centre[self._outliers] = evening[self._outliers] = 0
        self._evening, self._shift = evening, -centre * evening
        self._rounder = torch.full_like(centre, _ROUNDER)
        self._scales = evened.abs().amax(1).clamp(min=1e-12) / 127
        self._zero_points = torch.zeros(len(weight), dtype=torch.int64)
        whole = evened.div_(self._scales[:, None]).round_()
        # What is added in float32: the outliers' part, the tokens' zeros, and the bias.
        zeros, constant = -whole.sum(1) * self._scales, bias + weight @ centre
        self._exact = torch.cat([weight[:, self._outliers].T, zeros[None], constant[None]])
        shape = [_USUAL_ROWS, len(centre)]
        self.weight = torch.ops.onednn.qlinear_prepack(whole.to(torch.int8), shape)

    def __call__(self, rows: Tensor) -> Tensor:
        sums, steps, unrounded = self._parts(rows, torch.empty_like(rows))
        return sums.mul_(steps).addmm_(unrounded, self._exact)

    def plus(self, rows: Tensor, residual: Tensor) -> Tensor:
        sums, steps, unrounded = self._parts(rows, rows)
        return torch.addcmul(residual, sums, steps, out=sums).addmm_(unrounded, self._exact)

    def _parts(self, rows: Tensor, scratch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The 8-bit products' sums, each token's scale for them, and the inputs of `_exact`."""
        outliers = rows.index_select(1, self._outliers)
        evened = torch.addcmul(self._shift, rows, self._evening, out=scratch)
        least = evened.amin(1, keepdim=True)
        steps = (evened.amax(1, keepdim=True) - least).clamp_(min=1e-12).div_(254)
        zeros = (least / steps).neg_().round_()
        torch.addcmul(self._rounder, evened, steps.reciprocal(), out=evened)
        inputs = evened.view(torch.int32).to(torch.uint8).add_(zeros.to(torch.uint8))
        weights, output = (self.weight, self._scales, self._zero_points), (1.0, 0, torch.float32)
        sums = torch.ops.onednn.qlinear_pointwise.default(
            inputs, 1.0, 0, *weights, None, *output, "none", [], ""
        )
        return sums, steps, torch.cat([outliers, zeros * steps, torch.ones_like(steps)], 1)
