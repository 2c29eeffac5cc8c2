"""The Ray actor. It runs one of the local engine's own workers, so both engines share all the
stage code, and a crash or a hang is traced to its record in the same way."""

import os
import tempfile
import threading
import time
from math import inf
from multiprocessing import connection
from pathlib import Path

import numpy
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

_QUIET_SECONDS = 2.0


class Stop(Struct):
    gently: bool


def stored(pool: LocalPool, held: Parcel) -> Parcel:
    """Put a chunk in Ray's store. It goes as arrays, which Ray neither pickles nor copies out."""
    return ray.put([numpy.frombuffer(piece, "u1") for piece in pool.pack(held)])


def shipped(pool: LocalPool, event: Event) -> Event:
    """The event, with its chunk where every node can get it."""
    if isinstance(event, Processed) and event.passed:
        parcel = stored(pool, event.passed.parcel)
        return replace(event, passed=replace(event.passed, parcel=parcel))
    return event


def fetched(parcel: Parcel) -> list[bytes] | None:
    try:
        return ray.get(parcel)  # type: ignore[no-any-return]
    except ray.exceptions.RayError:
        return None


class Relay:
    """It has two threads: at most one `tell` and one `listen` are under way at once."""

    def __init__(self, modules: dict[str, bytes], thread_variables: dict[str, str]) -> None:
        self._thread_variables = thread_variables  # As the user set them for the command.
        self._folder = tempfile.TemporaryDirectory(prefix="pipeline-job-")
        for name, source in modules.items():
            file = Path(self._folder.name, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(source)
        self._pool: LocalPool | None = None
        self._child: Child | None = None
        self._last_input: tuple[Parcel, Parcel] = None, None
        self._was_unusable = False  # No worker was started, so we answer a Stop ourselves.
        self._unheard: list[Event] = []
        self._lock, self._told = threading.Lock(), os.eventfd(0)

    def tell(self, messages: list[Instruction | Role | Stop]) -> None:
        with self._lock:
            for message in messages:
                if event := self._pass_on(message):
                    self._unheard.append(event)
        os.eventfd_write(self._told, 1)

    def listen(self) -> list[Event]:
        """Wait for the worker's events. A report of its usage alone does not end the wait."""
        deadline = time.monotonic() + _QUIET_SECONDS
        usage: list[Event] = []
        while True:
            with self._lock:
                events, self._unheard = self._unheard, []
                watched, seconds = [self._told], inf
                if pool := self._pool:
                    for _, event in pool.poll():
                        if isinstance(event, Died):
                            self._child = None
                        if isinstance(event, Usage) and not event.bloated:
                            usage = [event]
                        else:
                            events.append(shipped(pool, event))
                    watched += pool.descriptors()
                    seconds = pool.before_wait()
            seconds = min(seconds, deadline - time.monotonic())
            if events or seconds <= 0:
                return usage + events
            if self._told in connection.wait(watched, seconds):
                os.eventfd_read(self._told)

    def _pass_on(self, message: Instruction | Role | Stop) -> Event | None:
        if isinstance(message, Role):
            unusable = self._start(message)
            self._was_unusable = unusable is not None
            return unusable
        if self._pool is None or self._child is None:
            if self._was_unusable and isinstance(message, Stop):
                return Died("innocent", "")
            return None
        if isinstance(message, Stop):
            self._pool.stop(self._child, message.gently)
            return None
        if isinstance(message, Task):
            # The slices of a block tend to come one after another, so the last chunk is kept.
            if message.parcel != self._last_input[0]:
                if (pieces := fetched(message.parcel)) is None:
                    return Vanished(message.id)
                self._last_input = message.parcel, self._pool.unpack(pieces)
            message = replace(message, parcel=self._last_input[1])
        self._pool.send(self._child, message)
        return None

    def _start(self, role: Role) -> Unusable | None:
        # Ray sets this variable in each actor, and its value must not pass for the user's.
        os.environ.pop("OMP_NUM_THREADS", None)
        os.environ.update(self._thread_variables)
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
