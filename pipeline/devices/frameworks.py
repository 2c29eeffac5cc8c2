"""Picks the runtime by what the job has imported, so that we import no framework ourselves."""

import sys

from pipeline.devices.runtime import Runtime


def imported_runtimes(on_gpu: bool, memory_fraction: float, stores: bool) -> list[Runtime]:
    """One for each framework in use, the likeliest to run the model first."""
    runtimes: list[Runtime] = []
    if "torch" in sys.modules:
        from pipeline.devices.torch import TorchRuntime

        runtimes.append(TorchRuntime(on_gpu, memory_fraction, as_arrays=stores))
    if "tensorflow" in sys.modules:
        from pipeline.devices.tensorflow import TensorFlowRuntime

        runtimes.append(TensorFlowRuntime(on_gpu, memory_fraction))
        if tensorflow_has_started():
            runtimes.reverse()
    return runtimes


def tensorflow_has_started() -> bool:
    eager = sys.modules.get("tensorflow.python.eager.context")
    return bool(eager and getattr(eager.context_safe(), "_initialized", False))
