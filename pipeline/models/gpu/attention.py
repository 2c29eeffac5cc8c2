"""Two ways to let each token of a piece attend to its own text.

Each takes the queries, keys and values as (rows, 3, heads, size), and gives (rows, heads, size).
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pipeline.models.gpu.packing import PackedLayout

Attention = Callable[[Tensor, PackedLayout, Tensor | None], Tensor]


def with_mask(projected: Tensor, layout: PackedLayout, bias: Tensor | None) -> Tensor:
    """The plain way, which works anywhere: pad the texts for this step alone."""
    query, key, value = layout.padded(projected).permute(2, 0, 3, 1, 4)
    mask = layout.mask[:, None, None, :]
    if bias is not None:
        mask = torch.where(mask, bias, torch.finfo(bias.dtype).min)
    return layout.unpadded(scaled_dot_product_attention(query, key, value, mask).transpose(1, 2))


def by_bounds(projected: Tensor, layout: PackedLayout, bias: Tensor | None) -> Tensor:
    """One CUDA kernel that reads the texts' bounds, and leaves the unused rows unwritten.

    Unlike flash attention, it works in float32 and on older cards.
    """
    if bias is not None:  # The kernel takes a bias or bounds, but not both.
        return with_mask(projected, layout, bias)
    query, key, value = projected[None].unbind(2)
    bounds, width = layout.bounds, layout.shape.width
    attended: Tensor = torch.ops.aten._efficient_attention_forward(
        query, key, value, None, bounds, bounds, width, width, dropout_p=0.0, custom_mask_type=0
    )[0]
    return attended[0]
