"""Importing this gives torch a pretended GPU: streams, events, a memory count and sticky errors.

Tensors stay on the CPU. Each replaced function keeps the real one's signature.
"""

import contextlib
import os
import threading
from unittest.mock import create_autospec

import pynvml
import torch

GIB = 2**30
_thread = threading.local()
_state = {"peak": 0, "poisoned": False}
_real_ones = torch.ones


def allocate(count):
    memory = pynvml.nvmlDeviceGetMemoryInfo(os.environ["CUDA_VISIBLE_DEVICES"])
    if count > memory.free:
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {count / GIB:.2f} GiB."
        )
    _state["peak"] = max(_state["peak"], count)


def poison(words="device-side assert triggered"):
    """Like a kernel's assert, this shows only in later calls."""
    _state["poisoned"] = words


def memory_fraction():
    return _state.get("fraction")


def current_stream():
    return _thread.stream


def _check(*_):
    if _state["poisoned"]:
        raise torch.AcceleratorError(f"CUDA error: {_state['poisoned']}")


class _Stream:
    wait_event = _check

    def __init__(self, device):
        self.device = device


class _Event:
    record = synchronize = _check

    def __init__(self, blocking):
        assert blocking


@contextlib.contextmanager
def _on_stream(stream):
    _thread.stream = stream
    yield


for name, replacement in {
    "stream": _on_stream,
    "current_stream": current_stream,
    "synchronize": _check,
    "set_per_process_memory_fraction": lambda fraction: _state.update(fraction=fraction),
    "empty_cache": _check,
    "reset_peak_memory_stats": lambda: _state.update(peak=0),
    "max_memory_allocated": lambda: _state["peak"],
    "memory_allocated": lambda: 0,
    "memory_reserved": lambda: 0,
}.items():
    setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name), side_effect=replacement))
torch.cuda.Stream, torch.cuda.Event, torch.version.cuda = _Stream, _Event, "13.0"
torch.ones = lambda *size, device=None, **more: _real_ones(*size, **more)
