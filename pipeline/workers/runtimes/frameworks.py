"""Picks the runtime by what the job has imported, so that we import no framework ourselves."""

import contextlib
import gc
import sys

from pipeline.workers.runtimes.base import Runtime

# They reach a GPU without torch or TensorFlow, which a tokenizer may have imported beside them.
_OTHERS = "onnxruntime", "jax", "cupy", "tensorrt", "ctranslate2", "llama_cpp", "paddle", "xgboost"


def import_torch() -> None:
    """Import torch with the garbage collector off, which saves over a second of scanning."""
    gc.disable()
    with contextlib.suppress(ImportError):  # The job says how to install it.
        import torch  # noqa: F401
    gc.freeze()
    gc.enable()


def uses_another_framework() -> bool:
    return any(map(sys.modules.get, _OTHERS))


def imported_runtimes(
    on_gpu: bool, memory_fraction: float, stores: bool, gpu_number: int = 0
) -> list[Runtime]:
    """One for each framework in use, the likeliest to run the model first."""
    runtimes: list[Runtime] = []
    # If TensorFlow runs the model, torch's being able to use the GPU proves nothing.
    if sys.modules.get("torch") and (_torch_holds_gpu_memory() or not tensorflow_has_started()):
        from pipeline.workers.runtimes.torch import TorchRuntime

        runtimes.append(TorchRuntime(on_gpu, memory_fraction, stores, gpu_number))
    if sys.modules.get("tensorflow"):
        from pipeline.workers.runtimes.tensorflow import TensorFlowRuntime

        runtimes.append(TensorFlowRuntime(on_gpu, memory_fraction))
    return runtimes


def _torch_holds_gpu_memory() -> bool:
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.memory_allocated())


def tensorflow_has_started() -> bool:
    eager = sys.modules.get("tensorflow.python.eager.context")
    return bool(eager and getattr(eager.context_safe(), "_initialized", False))
