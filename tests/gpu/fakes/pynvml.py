"""Stands in for NVML. The GPUs are those in the file that $FAKE_GPUS names, read at each call."""

import json
import os
from pathlib import Path
from types import SimpleNamespace


class NVMLError(Exception):
    pass


class NVMLError_LibraryNotFound(NVMLError):
    pass


def _host():
    return json.loads(Path(os.environ["FAKE_GPUS"]).read_text())


def _gpu(uuid):
    everything = [each for gpu in _host()["gpus"] for each in (gpu, *gpu.get("mig", ()))]
    return next(gpu for gpu in everything if gpu["uuid"] == uuid)


def nvmlInit():
    if fault := _host()["fault"]:
        raise NVMLError(fault)


def nvmlDeviceGetCount():
    return len(_host()["gpus"])


def nvmlDeviceGetHandleByIndex(index):
    gpu = _host()["gpus"][index]
    if gpu.get("forbidden"):
        raise NVMLError("Insufficient Permissions")
    return gpu["uuid"]


def nvmlDeviceGetHandleByUUID(uuid):
    return _gpu(uuid)["uuid"]


def nvmlDeviceGetUUID(handle):
    return handle


def nvmlDeviceGetName(handle):
    return "Fake"


def nvmlDeviceGetMemoryInfo(handle):
    gpu = _gpu(handle)
    if gpu.get("unified"):
        raise NVMLError("Not Supported")
    return SimpleNamespace(total=gpu["total"], free=gpu["total"] - gpu["used"])


def nvmlDeviceGetUtilizationRates(handle):
    if "load" not in _gpu(handle):
        raise NVMLError("Not Supported")
    return SimpleNamespace(gpu=_gpu(handle)["load"])


def nvmlDeviceGetComputeRunningProcesses(handle):
    listed = _gpu(handle).get("processes", ())
    return [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in listed]


def nvmlDeviceGetMigMode(handle):
    if "mig" not in _gpu(handle):
        raise NVMLError("Not Supported")
    return [1, 1]


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, index):
    instances = _gpu(handle)["mig"]
    if index >= len(instances):
        raise NVMLError("Not Found")
    return instances[index]["uuid"]
