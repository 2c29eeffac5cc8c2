"""The cores and memory that this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from pipeline.core.log import size


class Limit(NamedTuple):
    value: int
    reason: str


def usable_cores(root: Path = Path("/")) -> Limit:
    limits = [Limit(len(os.sched_getaffinity(0)), "the affinity mask")]
    for folder in _cgroups(root, "cpu"):
        words = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdecimal():
            quota = int(words[0]) / int(words[1])
            limits.append(Limit(math.ceil(quota), f"the cgroup's CPU quota of {quota:g}"))
    return min(limits, key=lambda limit: limit.value)


def usable_memory(root: Path = Path("/")) -> Limit:
    available = psutil.virtual_memory().available
    limits = [Limit(available, f"the {size(available)} available on the host")]
    for folder in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (words := _words(folder / name)) and words[0].isdecimal():
                limits.append(Limit(int(words[0]), f"the cgroup's limit of {size(int(words[0]))}"))
    return min(limits, key=lambda limit: limit.value)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup and all above it: a limit may be set on any of them."""
    listing = root / "proc/self/cgroup"
    if not listing.exists():
        return
    for line in listing.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
