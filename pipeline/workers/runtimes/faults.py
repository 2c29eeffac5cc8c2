"""What an error from a device means. Frameworks report these mostly through their text."""

import math
import re

_OUT_OF_MEMORY_TYPES = {"MemoryError", "OutOfMemoryError", "ResourceExhaustedError"}
_OUT_OF_MEMORY = re.compile(
    r"[Oo]ut of memory|_ALLOC_FAILED|can't allocate memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|Failed to allocate memory"
    r"|NVML_SUCCESS == .*CUDACachingAllocator"  # This is how torch runs out of memory on MIG.
)
_PERHAPS_OUT_OF_MEMORY = re.compile(r"CUDNN_STATUS_(INTERNAL_ERROR|NOT_SUPPORTED)")
_STICKY = re.compile(
    r"device-side assert|illegal memory access|illegal instruction|misaligned address"
    r"|unspecified launch failure|uncorrectable (ECC|NVLink)|launch timed out|hardware stack error"
    r"|invalid program counter|CUBLAS_STATUS_EXECUTION_FAILED"
    r"|CUDA_ERROR_(ILLEGAL_\w+|LAUNCH_FAILED|ASSERT|MISALIGNED_ADDRESS|\w+_UNCORRECTABLE"
    r"|INVALID_PC|HARDWARE_STACK_ERROR)"
)
_ON_HOST = re.compile(r"^[\w.]*(?<!OutOf)MemoryError|DefaultCPUAllocator|by allocator (mkl)?cpu")
_AMOUNT = r"([\d.]+) ?(bytes|[KMGT]iB)"
_REQUESTED = re.compile(rf"(?:Tried|trying) to allocate {_AMOUNT}")
_ALLOCATED = re.compile(rf"{_AMOUNT} is allocated by PyTorch")
_SHAPE = re.compile(r"allocating tensor with shape ?\[([\d,]+)\] and type (\w+)")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")
_ELEMENT_BYTES = {"double": 8, "int64": 8, "float": 4, "int32": 4, "half": 2, "bfloat16": 2}
_FRAMEWORKS = ("tensorflow", "onnxruntime")


def is_out_of_memory(error: BaseException) -> bool:
    if any(kind.__name__ in _OUT_OF_MEMORY_TYPES for kind in type(error).__mro__):
        return True
    text = str(error)
    return _from_framework(error) and bool(_OUT_OF_MEMORY.search(text) or is_doubtful(text))


def is_doubtful(message: str) -> bool:
    """Whether the error could mean either a lack of memory or an input that cannot work."""
    return _PERHAPS_OUT_OF_MEMORY.search(message) is not None


def is_sticky(error: BaseException) -> bool:
    """Whether every later CUDA call in this process will fail too, judging by the message."""
    return _from_framework(error) and _STICKY.search(str(error)) is not None


def is_on_host(message: str) -> bool:
    """Whether it was the host's memory that ran out."""
    return _ON_HOST.search(message) is not None


def too_large(device: str, message: str) -> str:
    return f"It does not fit on {device} alone. {message}"


def needed_bytes(message: str) -> float:
    """The least that the call needed, as far as its out-of-memory error tells."""
    if found := _SHAPE.search(message):
        return float(math.prod(map(int, found[1].split(","))) * _ELEMENT_BYTES.get(found[2], 1))
    amounts = filter(None, (_REQUESTED.search(message), _ALLOCATED.search(message)))
    return sum(float(found[1]) * 1024.0 ** _UNITS.index(found[2]) for found in amounts)


def _from_framework(error: BaseException) -> bool:
    # A ValueError that quotes a record's text must not pass for a device's.
    return isinstance(error, RuntimeError) or type(error).__module__.startswith(_FRAMEWORKS)
