import pytest

from pipeline.workers.runtimes import faults

GIB = 2**30


@pytest.mark.parametrize(
    ("error", "out_of_memory", "sticky"),
    [
        (RuntimeError("CUDA error: out of memory"), True, False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), True, False),
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory"), True, False),
        (RuntimeError("NVML_SUCCESS == r ASSERT FAILED at CUDACachingAllocator"), True, False),
        (MemoryError(), True, False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False, True),
        (RuntimeError("shapes cannot be multiplied"), False, False),
        (ValueError("bad review: 'out of memory after a device-side assert'"), False, False),
    ],
)
def test_errors_are_told_apart(error, out_of_memory, sticky):
    assert (faults.is_out_of_memory(error), faults.is_sticky(error)) == (out_of_memory, sticky)


@pytest.mark.parametrize(
    ("message", "needed", "on_host"),
    [
        ("torch.OutOfMemoryError: Tried to allocate 512.00 MiB.", GIB / 2, False),
        ("Tried to allocate 2.00 GiB. 9.50 GiB is allocated by PyTorch", 11.5 * GIB, False),
        ("OOM when allocating tensor with shape[1024,1024,1024] and type float", 4 * GIB, False),
        ("Out of memory while trying to allocate 4096 bytes.", 4096, False),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", 0, True),
        ("numpy._core._exceptions._ArrayMemoryError: Unable to allocate", 0, True),
        ("MemoryError", 0, True),
    ],
)
def test_an_overflow_tells_how_much_was_needed_and_where(message, needed, on_host):
    assert (faults.needed_bytes(message), faults.is_on_host(message)) == (needed, on_host)
