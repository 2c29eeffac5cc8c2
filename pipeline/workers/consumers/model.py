"""Loads the job's model on the consumer's device, and keeps track of that device's memory."""

import gc
import os
import time

from pipeline.core.errors import CannotFinish, PipelineError, describe, user_traceback
from pipeline.core.log import size
from pipeline.host import gpus
from pipeline.host.threads import users_variables
from pipeline.protocol.messages import Resumed, Unusable, Waiting
from pipeline.workers.context import Context
from pipeline.workers.loading import Loader, UnusableGpu
from pipeline.workers.runtimes import faults
from pipeline.workers.runtimes.base import Runtime
from pipeline.workers.runtimes.frameworks import import_torch

_CONTEXT_BYTES = 2**30  # What CUDA takes in a process, beyond what the framework counts.
_NEIGHBOUR_SHARE = 0.1
_ANY_LANE = 0  # The lane that ends a wait need not be the one that began it.


class Model:
    def __init__(self, context: Context) -> None:
        assert context.role.device is not None
        self._context, self.device = context, context.role.device
        self.on_gpu = bool(self.device.uuid)
        role = context.role
        # The consumers of one GPU share the job's part of it.
        fraction = context.settings.device.memory_fraction
        fraction = fraction / role.consumers if fraction < 1 else 1.0
        as_arrays = role.stores and not role.info.writes_raw
        self._loader = Loader(context.job, self.device, as_arrays, fraction)
        is_ours = role.info.built_in and not role.info.built_in.url
        if is_ours and (self.on_gpu or not (role.info.lean and role.stores)):
            import_torch()  # Its runtime limits the memory before the load, and copies tensors.
        for variable in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
            os.environ[variable] = users_variables().get(variable, str(role.cores))
        self._loaded = False
        while not self._try_to_load():
            self.wait_for_room()
        self._loaded = True
        self.stop_waiting()

    @property
    def runtime(self) -> Runtime:
        return self._loader.runtime

    def room_bytes(self) -> tuple[float, int]:
        """What batches may use, and what is free on the device."""
        if not (memory := self.on_gpu and gpus.memory(self.device.uuid)):
            return float("inf"), 0
        model, held = self.runtime.held_bytes()
        allowed = self.runtime.memory_fraction * memory.total
        return min(memory.free + held, allowed) - model, memory.free

    def footprint(self) -> tuple[int, float]:
        """The device memory that this consumer takes, and the device's load."""
        if not self.on_gpu:
            return 0, 1.0
        return self.runtime.held_bytes()[1] + _CONTEXT_BYTES, gpus.load(self.device.uuid)

    def taken_by_others(self) -> int:
        """The device memory that other programs use, if it is enough to matter."""
        if not (memory := self.on_gpu and gpus.memory(self.device.uuid)):
            return 0
        others = memory.total - memory.free - self._our_bytes()
        return others if others > _NEIGHBOUR_SHARE * memory.total else 0

    def could_ever_fit(self, error: str) -> bool:
        """Whether a call that ran out of memory might pass with the device to itself."""
        allowed = self.device.total_bytes * self.runtime.memory_fraction
        if faults.is_doubtful(error):  # Believed only of a device that is as good as full.
            return self.room_bytes()[1] < _CONTEXT_BYTES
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
        self._context.channel.send(Resumed(_ANY_LANE))

    def _our_bytes(self) -> int:
        """Of this consumer, of its siblings on the device, and of what their models started."""
        import psutil

        listed, consumers = gpus.bytes_by_process(self.device.uuid), self._context.role.consumers
        root = psutil.Process(os.getppid() if consumers > 1 else os.getpid())
        ours = [listed.get(each.pid) or 0 for each in (root, *root.children(recursive=True))]
        # In a container we are listed under the host's ids for us.
        if not any(ours) and self._loaded and len(listed) <= consumers:
            ours = [each or 0 for each in listed.values()]
        return sum(ours) or consumers * (self.runtime.held_bytes()[1] + _CONTEXT_BYTES)

    def _try_to_load(self) -> bool:
        try:
            self._context.patience.call(self._loader.load)
            return True
        except UnusableGpu as reason:
            self._context.last_words(Unusable(str(reason)))
        except PipelineError:
            raise
        except (Exception, SystemExit) as error:
            crowded = faults.is_out_of_memory(error) and self.taken_by_others()
            if not (crowded and self.could_ever_fit(describe(error))):
                raise CannotFinish(
                    f"The model would not load on {self.device.label}: {describe(error)}\n"
                    f"{user_traceback(error)}"
                ) from None
        gc.collect()  # The half-loaded model.
        self.runtime.release_cache()
        return False
