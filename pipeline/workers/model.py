"""Loads the job's model on the consumer's device, and keeps track of that device's memory."""

import gc
import os
import time

from pipeline.core.errors import CannotFinish, PipelineError, describe, user_traceback
from pipeline.core.log import size
from pipeline.host import gpus
from pipeline.protocol.messages import Unusable, Waiting
from pipeline.workers.context import Context
from pipeline.workers.runtimes import faults
from pipeline.workers.runtimes.base import Runtime
from pipeline.workers.runtimes.frameworks import imported_runtimes

_CONTEXT_BYTES = 2**30  # What CUDA takes in a process, beyond what the framework counts.
_NEIGHBOUR_SHARE = 0.1
_ANY_LANE = 0  # The lane that ends a wait need not be the one that began it.


class Model:
    def __init__(self, context: Context) -> None:
        assert context.role.device is not None
        self._context, self.device = context, context.role.device
        self.on_gpu = bool(self.device.uuid)
        self.runtime = Runtime(self.on_gpu, context.settings.device.memory_fraction)
        for variable in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
            os.environ[variable] = str(context.role.cores)
        self._loaded = False
        while not self._try_to_load():
            self.wait_for_room()
        self._loaded = True
        self.stop_waiting()

    def room_bytes(self) -> tuple[float, int]:
        """What batches may use, and what is free on the device."""
        if not (memory := self.on_gpu and gpus.memory(self.device.uuid)):
            return float("inf"), 0
        model, held = self.runtime.held_bytes()
        allowed = self.runtime.memory_fraction * memory.total
        return min(memory.free + held, allowed) - model, memory.free

    def taken_by_others(self) -> int:
        """The device memory that other programs use, if it is enough to matter."""
        if not (memory := self.on_gpu and gpus.memory(self.device.uuid)):
            return 0
        others = memory.total - memory.free - self._our_bytes()
        return others if others > _NEIGHBOUR_SHARE * memory.total else 0

    def could_ever_fit(self, error: str) -> bool:
        """Whether a call that ran out of memory might pass with the device to itself."""
        allowed = self.device.total_bytes * self.runtime.memory_fraction
        return not faults.is_on_host(error) and faults.needed_bytes(error) < allowed

    def wait_for_room(self) -> None:
        """Until some memory has been freed, or long enough to be worth another try."""
        before = self.taken_by_others()
        reason = f"memory on {self.device.label}, of which other programs use {size(before)}"
        self._context.channel.send(Waiting(_ANY_LANE, reason))
        for _ in range(40):
            time.sleep(0.25)
            if self.taken_by_others() <= 0.95 * before:
                return

    def stop_waiting(self) -> None:
        self._context.channel.send(Waiting(_ANY_LANE))

    def _our_bytes(self) -> int:
        listed = gpus.bytes_by_process(self.device.uuid)
        # In a container we are listed under the host's id for us.
        sole = next(iter(listed.values())) if self._loaded and len(listed) == 1 else None
        return listed.get(os.getpid()) or sole or self.runtime.held_bytes()[1] + _CONTEXT_BYTES

    def _try_to_load(self) -> bool:
        job = self._context.job
        try:
            self._choose_runtime()
            self.runtime.before_load()
            model = job.load_model("cuda:0" if self.on_gpu else "cpu")
            if model is not None:
                job.model = model
            self._choose_runtime()  # The job may have imported its framework only now.
            self.runtime.before_load()
            self.runtime.after_load()
            return True
        except PipelineError:
            raise
        except (Exception, SystemExit) as error:
            self._choose_runtime()
            crowded = faults.is_out_of_memory(error) and self.taken_by_others()
            if not (crowded and self.could_ever_fit(describe(error))):
                raise CannotFinish(
                    f"The model would not load on {self.device.label}: {describe(error)}\n"
                    f"{user_traceback(error)}"
                ) from None
        gc.collect()  # The half-loaded model.
        self.runtime.release_cache()
        return False

    def _choose_runtime(self) -> None:
        role = self._context.role
        as_arrays = role.stores and not role.info.writes_raw
        runtimes = imported_runtimes(self.on_gpu, self.runtime.memory_fraction, as_arrays)
        reasons = []
        for runtime in runtimes:
            if not (reason := self.on_gpu and runtime.unusable()):
                self.runtime = runtime
                return
            reasons.append(reason)
        if reasons:
            self._context.last_words(Unusable("; ".join(reasons)))
