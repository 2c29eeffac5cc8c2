"""Loads a job's model on a device. The consumers, `try`, `search` and inline `map` all use this."""

import os

from pipeline.core.errors import PipelineError
from pipeline.definition.job import Job
from pipeline.host import gpus
from pipeline.protocol.messages import Device
from pipeline.workers.runtimes import faults
from pipeline.workers.runtimes.base import Runtime
from pipeline.workers.runtimes.frameworks import imported_runtimes, uses_another_framework


class UnusableGpu(Exception):
    """The job's framework cannot use the GPU. The text says why."""


class Loader:
    """`runtime` suits the framework that the job has imported so far."""

    def __init__(
        self, job: Job, device: Device, as_arrays: bool, fraction: float = 1.0, gpu_number: int = 0
    ) -> None:
        """`fraction` is of the GPU's memory. With `as_arrays`, tensors come back as NumPy's."""
        self._job, self._device = job, device
        self._as_arrays, self._gpu_number = as_arrays, gpu_number
        self.runtime = Runtime(bool(device.uuid), fraction)

    def load(self) -> None:
        """Raises UnusableGpu, or what `load_model` raises."""
        try:
            if not self._choose_runtime():
                self.runtime.before_load()
            model = self._job.load_model(f"cuda:{self._gpu_number}" if self._device.uuid else "cpu")
        except (Exception, SystemExit) as error:
            reason = "" if isinstance(error, PipelineError) else self._choose_runtime()
            if reason and not faults.is_out_of_memory(error):
                raise UnusableGpu(reason) from None
            raise
        if model is not None:
            self._job.model = model
        # The job may have imported its framework only now.
        if (reason := self._choose_runtime()) and not self._runs_without_it():
            raise UnusableGpu(reason)
        self.runtime.before_load()
        self.runtime.after_load()

    def _runs_without_it(self) -> bool:
        return uses_another_framework() or os.getpid() in gpus.bytes_by_process(self._device.uuid)

    def _choose_runtime(self) -> str:
        """Returns why none of the frameworks that are imported can use the GPU."""
        on_gpu, fraction = self.runtime.on_gpu, self.runtime.memory_fraction
        reasons = []
        for runtime in imported_runtimes(on_gpu, fraction, self._as_arrays, self._gpu_number):
            if not (reason := on_gpu and runtime.unusable()):
                self.runtime = runtime
                return ""
            reasons.append(reason)
        return "; ".join(reasons)
