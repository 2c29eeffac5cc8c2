"""The pooling of a plain embedding model."""

import torch
from torch import Tensor

from pipeline.models.plain import PlainSettings


def pooled(settings: PlainSettings, states: Tensor, mask: Tensor) -> Tensor:
    """A float32 vector for each text, from the states of its tokens and then of its padding."""
    vectors = torch.cat([_pooled_by(mode, states, mask) for mode in settings.pooling], dim=1)
    return torch.nn.functional.normalize(vectors, dim=1) if settings.normalizes else vectors


def _pooled_by(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    if mode == "cls":
        return states[:, 0].float()
    if mode == "max":
        return states.masked_fill(mask[:, :, None] == 0, float("-inf")).amax(1).float()
    if mode == "lasttoken":
        weights = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    else:
        weights = mask.cumsum(1) * mask if mode == "weightedmean" else mask
    total = weights.sum(1, keepdim=True).clamp(min=1).float()
    sums = (states * weights[:, :, None].to(states.dtype)).sum(1, dtype=torch.float32)
    return sums / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
