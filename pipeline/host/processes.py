"""Processes that cannot outlive the one that started them."""

import contextlib
import ctypes
import fcntl
import os
import resource
import signal
import struct
import sys
from pathlib import Path

DUMP_SIGNAL = signal.SIGRTMIN + 5  # Has a worker dump its stacks.
# A request to the template is the id of a child to reap, or 0 with a new worker's descriptors.
REQUEST = struct.Struct("i")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def python_command(module: str, *arguments: object) -> list[str]:
    """Runs a module of this very copy of the package, whatever the working directory holds."""
    root = str(Path(__file__).parent.parent.parent)
    find_us = f"import sys; {root!r} in sys.path or sys.path.insert(0, {root!r})"
    # Imports and chunks make thousands of containers, which the collector would scan for nothing.
    code = f"{find_us}; import gc; gc.set_threshold(50_000); from {module} import main; main()"
    return [sys.executable, "-P", "-u", "-c", code, *map(str, arguments)]


def arm_lifeline(descriptor: int, owner: int, signal_number: int = signal.SIGKILL) -> None:
    """Have the kernel signal `owner` (a group, if negative) when the pipe's other end closes.

    Unlike a watching thread, this works when the process holds the interpreter lock forever.
    """
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, owner)
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal_number)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        if not os.read(descriptor, 1):  # It closed before we were listening.
            os.kill(owner, signal_number)


def seconds_kept_waiting() -> float:
    """How long the calling thread has been ready to run with no core free, in all."""
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb") as stat:
        return int(stat.read().split()[1]) / 1e9
    return 0.0


def allow_many_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


def keep_freed_memory() -> None:
    """Stop glibc from giving each large buffer back to the kernel, only to fault it in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)


def volunteer_for_memory_killer() -> None:
    """Have the kernel kill a worker first, as it is cheaper to replace than MongoDB is."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")
