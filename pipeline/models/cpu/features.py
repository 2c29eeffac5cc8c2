"""What this CPU can compute quickly."""

import importlib.util
import os
from functools import cache
from pathlib import Path


@cache
def cpu_features() -> frozenset[str]:
    """Which of "bfloat16" and "vnni" (instructions for 8-bit integers) this CPU has."""
    if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":  # The runtime's kernels obey this.
        return frozenset()
    with Path("/proc/cpuinfo").open() as lines:
        flags = next((line.split() for line in lines if line.startswith("flags")), [])
    names = {"avx512_bf16": "bfloat16", "avx512_vnni": "vnni", "avx_vnni": "vnni"}
    return frozenset(names[flag] for flag in flags if flag in names)


def has_runtime() -> bool:
    return importlib.util.find_spec("openvino") is not None
