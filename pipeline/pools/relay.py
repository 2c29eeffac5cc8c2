"""The Ray actor. It runs one of the local engine's own workers, so both engines share all the
stage code, and a crash or a hang is traced to its record in the same way."""

import tempfile
from pathlib import Path

import ray
from msgspec import Struct
from msgspec.structs import replace

from pipeline.host.gpus import find_gpus
from pipeline.host.limits import usable_cores
from pipeline.pools.child import Child
from pipeline.pools.local import LocalPool
from pipeline.pools.resources import first_batch
from pipeline.protocol.messages import (
    Died,
    Event,
    Instruction,
    Parcel,
    Processed,
    Role,
    Task,
    Unusable,
    Usage,
    Vanished,
)

_WAIT_SECONDS = 0.02  # The supervisor's next call may be waiting behind this one.


class Stop(Struct):
    gently: bool


def shipped(pool: LocalPool, event: Event) -> Event:
    """The event, with its chunk where every node can get it."""
    if isinstance(event, Processed) and event.passed:
        parcel = ray.put(pool.pack(event.passed.parcel))
        return replace(event, passed=replace(event.passed, parcel=parcel))
    return event


def fetched(parcel: Parcel) -> list[bytes] | None:
    try:
        return ray.get(parcel)  # type: ignore[no-any-return]
    except ray.exceptions.RayError:
        return None


class Relay:
    def __init__(self, modules: dict[str, bytes]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="pipeline-job-")
        for name, source in modules.items():
            file = Path(self._folder.name, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(source)
        self._pool: LocalPool | None = None
        self._child: Child | None = None
        self._last_input: tuple[Parcel, Parcel] = None, None

    def exchange(self, messages: list[Instruction | Role | Stop], wait: bool) -> list[Event]:
        """Pass messages to the worker, and return those that it has sent."""
        answers = [answer for message in messages if (answer := self._pass_on(message))]
        assert self._pool is not None
        for _, message in self._pool.poll(_WAIT_SECONDS if wait and not messages else 0):
            if isinstance(message, Died):
                self._child = None
            if wait or not isinstance(message, Usage) or message.bloated:
                answers.append(shipped(self._pool, message))
        return answers

    def _pass_on(self, message: Instruction | Role | Stop) -> Event | None:
        if isinstance(message, Role):
            return self._start(message)
        if self._pool is None or self._child is None:
            return Died("innocent", "") if isinstance(message, Stop) else None
        if isinstance(message, Stop):
            self._pool.stop(self._child, message.gently)
            return None
        if isinstance(message, Task):
            if message.parcel != self._last_input[0]:  # Slices of a block tend to follow.
                if (pieces := fetched(message.parcel)) is None:
                    return Vanished(message.id)
                self._last_input = message.parcel, self._pool.unpack(pieces)
            message = replace(message, parcel=self._last_input[1])
        self._pool.send(self._child, message)
        return None

    def _start(self, role: Role) -> Unusable | None:
        self._pool = self._pool or LocalPool(role.settings, None)
        role = replace(role, cores=min(role.cores, usable_cores().value))
        if role.spec:
            search_path = [self._folder.name, *role.spec.search_path]
            role = replace(role, spec=replace(role.spec, search_path=search_path))
        if role.device and role.device.uuid:
            inventory = find_gpus()  # Ray has left only this actor's GPU visible.
            if not inventory.gpus:
                return Unusable(f"on its node, {inventory.absence}")
            gpu = inventory.gpus[0]
            start = first_batch(role.settings, gpu).value if role.first_batch > 1 else 1
            role = replace(role, device=gpu, first_batch=start)
        self._child = self._pool.start(role)
        return None
