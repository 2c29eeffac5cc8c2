"""Loads a job's model in this very process, for `try` and `map(inline=True)`."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from pipeline.core import log
from pipeline.core.errors import CannotFinish
from pipeline.core.settings import Settings
from pipeline.definition.job import Job
from pipeline.host import gpus
from pipeline.pools.resources import local_resources
from pipeline.protocol.messages import Device
from pipeline.workers.runtimes.base import Runtime
from pipeline.workers.runtimes.frameworks import imported_runtimes, uses_another_framework


class LocalModel(NamedTuple):
    device: Device
    runtime: Runtime


def load_here(
    job: Job,
    settings: Settings,
    may_hide_gpus: bool,
    explained: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> LocalModel:
    """On the first of the chosen devices, or else on the CPU, as a run would.

    Unless the other GPUs may be hidden from this process, the job is given its GPU's number.
    `explained` surrounds each load, and is given the words for its failure.
    """
    inventory = local_resources(settings, needs_device=True).inventory
    device, number = gpus.choose(settings.device.use, inventory)[0], 0
    if may_hide_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = device.uuid
    elif device.uuid:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # As nvidia-smi numbers them.
        number = inventory.gpus.index(device)
    if device.uuid:
        with explained(f"The model would not load on {device.label}"):
            reason = _load_on_gpu(job, number)
        if not reason:
            return LocalModel(device, _runtime(True, number))
        if settings.device.use != "auto":
            raise CannotFinish(f"Cannot use {device.label}: {reason}.")
        log.warn(f"{device.label} IS NOT BEING USED: {reason}.")
    with explained(f"The model would not load on {gpus.CPU.label}"):
        _load(job, "cpu")
    return LocalModel(gpus.CPU, _runtime(False, 0))


def _load_on_gpu(job: Job, number: int) -> str:
    """Returns why the GPU cannot be used. The job may import its framework only as it loads."""
    if reason := _why_unusable(number):
        return reason
    try:
        _load(job, f"cuda:{number}")
    except Exception:
        if not _why_unusable(number):
            raise
    return _why_unusable(number)


def _load(job: Job, device: str) -> None:
    if (model := job.load_model(device)) is not None:
        job.model = model


def _why_unusable(number: int) -> str:
    reasons = [each.unusable() for each in imported_runtimes(True, 1.0, False, number)]
    return str(reasons[0]) if reasons and all(reasons) and not uses_another_framework() else ""


def _runtime(on_gpu: bool, number: int) -> Runtime:
    runtimes = imported_runtimes(on_gpu, 1.0, False, number)
    usable = (each for each in runtimes if not (on_gpu and each.unusable()))
    runtime = next(usable, Runtime(on_gpu, 1.0))
    runtime.after_load()
    return runtime
