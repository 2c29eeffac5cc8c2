"""The sizes that a run starts with, and the reason for each."""

from typing import Any

from msgspec import Struct, to_builtins

from pipeline.core.log import size
from pipeline.core.settings import Settings
from pipeline.definition.spec import JobInfo
from pipeline.host import gpus
from pipeline.host.limits import Limit
from pipeline.policy.budget import cpu_lanes
from pipeline.policy.concurrency.trials import FIRST_CALLS
from pipeline.pools.resources import Resources, first_batch, local_resources
from pipeline.protocol.messages import Device
from pipeline.protocol.stages import Stage

_WORKER_BYTES = 96 * 2**20  # A guess at a worker's memory, until one has been measured.
_THREADS = 4
_SETTABLE = Stage.PREPROCESS, Stage.LOOKUP, Stage.WRITE


class Plan(Struct, frozen=True):
    resources: Resources
    devices: list[Device]
    slots: dict[Stage, Limit]  # How many tasks each stage but infer works on at once.

    def slots_of(self, stage: Stage) -> int:
        return len(self.devices) if stage is Stage.INFER else self.slots[stage].value


def make_plan(settings: Settings, resources: Resources, info: JobInfo | None) -> Plan:
    """With no job, it is the plan for one that has every stage."""
    devices = [gpus.REMOTE] if info and info.is_async else []
    if info is None or info.needs_device:
        devices = gpus.choose(settings.device.use, resources.inventory)
    if devices == [gpus.CPU]:
        devices *= resources.hosts
    cores = resources.cores.value
    cards = sum(bool(device.uuid) for device in devices)
    by_cores = Limit(cores, "one for each core")
    if cards and cores > 2 * cards:
        by_cores = Limit(cores - cards, "one for each core, less one for each GPU's consumer")
    affordable = max(1, resources.memory.value // 2 // _WORKER_BYTES)
    by_memory = Limit(affordable, f"what half of {size(resources.memory.value)} holds")
    threads = Limit(
        _THREADS, "threads, enough to hide MongoDB's latency; more if they are all busy"
    )
    slots = {
        Stage.INPUT: threads,
        Stage.PREPROCESS: min(by_cores, by_memory, key=lambda limit: limit.value),
        Stage.LOOKUP: threads,
        Stage.WRITE: threads,
    }
    if info and info.serial_write:
        slots[Stage.WRITE] = Limit(1, "a process, as write is not thread_safe")
    for stage in _SETTABLE:
        if isinstance(chosen := getattr(settings.workers, stage), int):
            slots[stage] = Limit(chosen, f"set by workers.{stage}")
    return Plan(resources, devices, slots)


def first_streams(settings: Settings, device: Device, cores: int, thread_safe: bool) -> Limit:
    if device == gpus.REMOTE:
        most = settings.limits.calls_at_once
        calls = FIRST_CALLS if most == "auto" else min(most, FIRST_CALLS)
        return Limit(calls, "calls at once; more while the server answers faster and refuses none")
    if isinstance(settings.device.streams, int):
        return Limit(settings.device.streams, "set by device.streams")
    if device.uuid:
        return Limit(2, "so that copies overlap the model; more if that is faster")
    reason = "one for each spare core" if thread_safe else "infer is not thread_safe"
    return Limit(cpu_lanes(cores, thread_safe), reason)


def explained_plan(settings: Settings, info: JobInfo | None) -> dict[str, Any]:
    """For `pipeline plan`."""
    resources = local_resources(settings, needs_device=True)
    plan = make_plan(settings, resources, info)
    stages = list(_SETTABLE)
    if info and "lookup" not in info.hooks:
        stages.remove(Stage.LOOKUP)
    cores = max(1, resources.cores.value // max(1, len(plan.devices)))
    thread_safe = info is None or info.thread_safe
    return {
        "cores": resources.cores._asdict(),
        "memory_bytes": resources.memory._asdict(),
        "gpus": to_builtins(resources.inventory.gpus),
        "no_gpu_reason": resources.inventory.absence,
        "workers": {stage: plan.slots[stage]._asdict() for stage in stages},
        "devices": [
            {
                "name": device.label,
                "batch_size": first_batch(settings, device)._asdict(),
                "streams": first_streams(settings, device, cores, thread_safe)._asdict(),
            }
            for device in plan.devices
        ],
    }
