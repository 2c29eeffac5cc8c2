"""Copies to the device."""

from typing import Any

import torch


def to_device(array: Any, device: str) -> torch.Tensor:
    """Copy a NumPy array on the current stream, without waiting for the device."""
    tensor = torch.from_numpy(array)
    # torch keeps a pinned block out of use until the copies from it have ended.
    return tensor if device == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
