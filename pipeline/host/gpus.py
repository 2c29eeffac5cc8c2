"""Finds GPUs through NVML, which does not start CUDA."""

import contextlib
import os
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from pipeline.core.errors import CannotFinish, UsageError
from pipeline.protocol.messages import Device

REMOTE = Device("a remote server")
CPU = Device("cpu")


class Inventory(NamedTuple):
    gpus: list[Device]  # In the order of CUDA_VISIBLE_DEVICES.
    absence: str = ""  # Why there are none.
    alarming: bool = False  # There is hardware that we cannot reach.


class Memory(NamedTuple):
    total: int
    free: int


def find_gpus() -> Inventory:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        numbered = _installed(nvml)
    except nvml.NVMLError as error:
        has_driver = os.path.exists("/dev/nvidiactl") or os.path.exists("/proc/driver/nvidia")
        if isinstance(error, nvml.NVMLError_LibraryNotFound) and not has_driver:
            return Inventory([], "there is no NVIDIA driver")
        return Inventory([], f"the NVIDIA driver does not answer: {error}", alarming=True)
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpus := visible(numbered, setting):
        return Inventory(gpus)
    if not numbered:
        return Inventory([], "the driver lists no GPU")
    if setting is None:
        return Inventory([], "this user may not open the GPUs; check /dev/nvidia*", alarming=True)
    return Inventory([], f"CUDA_VISIBLE_DEVICES={setting!r} hides them", setting not in ("", "-1"))


def visible(numbered: Sequence[Sequence[Device]], setting: str | None) -> list[Device]:
    """Apply CUDA_VISIBLE_DEVICES. Each GPU is a list: itself, its MIG instances, or nothing."""
    everything = [device for devices in numbered for device in devices]
    if setting is None:
        return everything
    chosen: list[Device] = []
    for word in map(str.strip, setting.split(",")):
        if word.isdecimal():
            matches = list(numbered[int(word)]) if int(word) < len(numbered) else []
        elif word.startswith(("GPU-", "MIG-")):
            matches = [device for device in everything if device.uuid.startswith(word)]
            if len(matches) > 1:
                break
        else:
            break
        if not matches:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def choose(use: str | Sequence[str | int], inventory: Inventory) -> list[Device]:
    """The devices that `device.use` asks for, one consumer each."""
    if use == "cpu" or (use == "auto" and not inventory.gpus):
        return [CPU]
    if not inventory.gpus and (use == "cuda" or any(name != "cpu" for name in use)):
        raise CannotFinish(
            f"device.use asks for a GPU, but {inventory.absence}. Check nvidia-smi, or set "
            'device.use = "cpu".'
        )
    return inventory.gpus if isinstance(use, str) else [_named(name, inventory) for name in use]


def memory(uuid: str) -> Memory | None:
    import pynvml as nvml

    try:
        found = nvml.nvmlDeviceGetMemoryInfo(_handle(uuid))
    except nvml.NVMLError:  # GPUs with unified memory do not say.
        return None
    return Memory(found.total, found.free)


def load(uuid: str) -> float:
    """The share of recent time in which the GPU computed. It is 1 if unknown, as under MIG."""
    import pynvml as nvml

    try:
        return float(nvml.nvmlDeviceGetUtilizationRates(_handle(uuid)).gpu / 100)
    except nvml.NVMLError:
        return 1.0


def bytes_by_process(uuid: str) -> dict[int, int | None]:
    """The GPU's memory by process id. A container may see the host's ids, or none."""
    import pynvml as nvml

    try:
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(_handle(uuid))
    except nvml.NVMLError:
        return {}
    return {each.pid: each.usedGpuMemory for each in processes}


@cache  # Looking a handle up may initialise every other GPU in the host.
def _handle(uuid: str) -> Any:
    import pynvml as nvml

    nvml.nvmlInit()
    return nvml.nvmlDeviceGetHandleByUUID(uuid)


def _named(name: str | int, inventory: Inventory) -> Device:
    if name == "cpu":
        return CPU
    word = "0" if name == "cuda" else str(name).removeprefix("cuda:")
    if found := visible([[gpu] for gpu in inventory.gpus], word):
        return found[0]
    raise UsageError(
        f'device.use lists {name!r}. Use "cpu", a GPU\'s UUID, or "cuda:0" to '
        f'"cuda:{len(inventory.gpus) - 1}"; `pipeline plan` shows the GPUs.'
    )


def _installed(nvml: Any) -> list[list[Device]]:
    numbered: list[list[Device]] = []
    for number in range(nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(number)
            label = f"GPU {number} ({nvml.nvmlDeviceGetName(handle)})"
            instances = _mig_instances(nvml, handle)
            labelled = [(f"{label} MIG {n}", each) for n, each in enumerate(instances)]
            numbered.append([_device(nvml, *each) for each in labelled or [(label, handle)]])
        except nvml.NVMLError:  # NVML also counts a GPU that is forbidden or has failed.
            numbered.append([])
    return numbered


def _mig_instances(nvml: Any, handle: Any) -> list[Any]:
    instances = []
    with contextlib.suppress(nvml.NVMLError):
        if nvml.nvmlDeviceGetMigMode(handle)[0]:
            for number in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(nvml.NVMLError):
                    instances.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, number))
    return instances


def _device(nvml: Any, label: str, handle: Any) -> Device:
    uuid = nvml.nvmlDeviceGetUUID(handle)
    found = memory(uuid) or Memory(0, 0)
    return Device(label, uuid, found.total, found.free)
