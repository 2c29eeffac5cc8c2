"""Copies to and from a device, on the current stream."""

import torch
from torch import Tensor

from pipeline.models.card import Array


def to_device(values: Array | Tensor, device: torch.device) -> Tensor:
    """Start the copy, and return without waiting for it."""
    tensor = torch.as_tensor(values)
    if device.type == "cpu":
        return tensor
    # torch reuses pinned blocks, but keeps each out of use until the copies from it have ended.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)


def to_array(rows: Tensor) -> Array:
    """It waits for this stream alone, and sleeps meanwhile, as other stages need the core."""
    if not rows.is_cuda:
        return rows.numpy()
    pinned = torch.empty(rows.shape, dtype=rows.dtype, device="cpu", pin_memory=True)
    pinned.copy_(rows, non_blocking=True)
    copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    copied.record(torch.cuda.current_stream(rows.device))
    copied.synchronize()
    return pinned.numpy()
