"""What a pool has to work with."""

import functools

from msgspec import Struct

from pipeline.core.log import size
from pipeline.core.settings import Settings
from pipeline.host import gpus
from pipeline.host.limits import Limit, usable_cores, usable_memory
from pipeline.policy.budget import first_batch_items
from pipeline.protocol.messages import Device


class Resources(Struct, frozen=True):
    cores: Limit
    memory: Limit
    inventory: gpus.Inventory
    hosts: int = 1


# What is available falls as our own workers grow, so a reload must not measure it again.
memory_at_start = functools.cache(usable_memory)


def memory_limit(settings: Settings) -> Limit:
    if isinstance(settings.limits.memory_bytes, int):
        return Limit(settings.limits.memory_bytes, "set by limits.memory_bytes")
    usable = memory_at_start()
    return Limit(int(0.8 * usable.value), f"80% of {usable.reason}")


def local_resources(settings: Settings, needs_device: bool) -> Resources:
    if not needs_device:
        inventory = gpus.Inventory([], "the job needs none")
    elif settings.device.use == "cpu":
        inventory = gpus.Inventory([], "device.use is cpu")
    else:
        inventory = gpus.find_gpus()
    return Resources(usable_cores(), memory_limit(settings), inventory)


def first_batch(settings: Settings, device: Device) -> Limit:
    if isinstance(settings.device.batch_size, int):
        return Limit(settings.device.batch_size, "set by device.batch_size")
    if device == gpus.REMOTE:
        return Limit(1, "an async infer gets one item a call")
    start = f"from {size(device.free_bytes)} free" if device.uuid else "small, as suits a CPU"
    return Limit(first_batch_items(device.free_bytes), f"{start}; it grows while throughput does")
