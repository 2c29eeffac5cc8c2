"""How a process, and the host, are doing."""

import contextlib
import os
from typing import NamedTuple

import psutil


class Vitals(NamedTuple):
    stopped: bool
    cpu_seconds: float
    memory_bytes: int  # Anonymous pages: files and shared memory are counted once, elsewhere.


def vitals(process: psutil.Process) -> Vitals | None:
    with contextlib.suppress(psutil.Error), process.oneshot():
        memory = process.memory_info()
        stopped = process.status() == psutil.STATUS_STOPPED
        return Vitals(stopped, sum(process.cpu_times()[:4]), memory.rss - memory.shared)
    return None


def wait_status(pid: int) -> int | None:
    """How a zombie ended. psutil can tell that only of our own children."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        fields = stat.read().rpartition(b") ")[2].split()
        return int(fields[49]) if fields[0] == b"Z" else None
    return None


def idle_seconds() -> float:
    """How long the cores that we may use have been idle, in all."""
    ours = os.sched_getaffinity(0)
    cores = enumerate(psutil.cpu_times(percpu=True))
    return sum(times.idle + times.iowait for number, times in cores if number in ours)
