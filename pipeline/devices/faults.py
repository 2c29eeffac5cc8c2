"""What an error from a device means. Frameworks report these mostly through their text."""

import re

_OUT_OF_MEMORY_TYPES = {"MemoryError", "OutOfMemoryError", "ResourceExhaustedError"}
_OUT_OF_MEMORY = re.compile(
    r"out of memory|_ALLOC_FAILED|can't allocate memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|Failed to allocate memory|CUDNN_STATUS_(INTERNAL_ERROR|NOT_SUPPORTED)"
)
_STICKY = re.compile(
    r"device-side assert|illegal memory access|illegal instruction|misaligned address"
    r"|unspecified launch failure|uncorrectable ECC|launch timed out|CUBLAS_STATUS_EXECUTION_FAILED"
    r"|CUDA_ERROR_(ILLEGAL_\w+|LAUNCH_FAILED|ASSERT|MISALIGNED_ADDRESS)"
)
_REQUEST = re.compile(r"Tried to allocate ([\d.]+) ([KMG])iB")


def is_out_of_memory(error: BaseException) -> bool:
    if any(kind.__name__ in _OUT_OF_MEMORY_TYPES for kind in type(error).__mro__):
        return True
    return _from_framework(error) and _OUT_OF_MEMORY.search(str(error)) is not None


def is_sticky(error: BaseException) -> bool:
    """Whether every later CUDA call in this process will fail too."""
    return _from_framework(error) and _STICKY.search(str(error)) is not None


def requested_bytes(message: str) -> float:
    found = _REQUEST.search(message)
    return float(found[1]) * 1024.0 ** (1 + "KMG".index(found[2])) if found else 0.0


def _from_framework(error: BaseException) -> bool:
    # A ValueError that quotes a record's text must not pass for a device's.
    return isinstance(error, RuntimeError) or type(error).__module__.startswith("tensorflow")
