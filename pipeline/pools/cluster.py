"""The Ray engine's pool. Ray places the actors, reports their loss, and carries the chunks.

The input stage stays on this host, where the files are.
"""

import contextlib
import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from pipeline.core.errors import CannotFinish, UsageError
from pipeline.core.log import amount
from pipeline.core.settings import Settings
from pipeline.definition.spec import JobInfo, JobSpec
from pipeline.host import threads
from pipeline.host.gpus import Inventory
from pipeline.host.limits import Limit, usable_cores
from pipeline.pools.local import LocalPool
from pipeline.pools.pool import Handle
from pipeline.pools.relay import Relay, Stop, fetched, shipped, stored
from pipeline.pools.resources import Resources, memory_limit
from pipeline.protocol.messages import (
    Device,
    Died,
    Event,
    Instruction,
    Parcel,
    Processed,
    Role,
    Task,
    Vanished,
)
from pipeline.protocol.stages import Stage
from pipeline.records.chunk import Chunk

_SHIPPED_BYTES = 64 * 2**20
_SLIVER = 0.01  # The share of a core that the first preprocess worker reserves.


class _Remote:
    """A worker in an actor. The actor outlives it, as it owns the chunks that the worker made."""

    def __init__(self, actor: Any, telling: Any, role: Role) -> None:
        self.actor, self.role = actor, role
        self.outbox: list[Instruction | Role | Stop] = [role]
        self.telling = telling  # The `tell` under way. One at a time keeps the messages in order.
        self.listening: Any = None  # The `listen` under way.
        self.tasks: set[int] = set()
        self.answered = self.stopping = False


class RayPool:
    elastic = False
    _open = 0  # How many pools are open. A daemon has two while it reloads.

    def __init__(self, settings: Settings, spec: JobSpec) -> None:
        self._settings = settings
        self._local = LocalPool(settings, spec)
        self._workers: list[_Remote] = []
        self._spare: dict[tuple[Stage, bool], list[Any]] = defaultdict(list)
        self._unheard: list[tuple[Handle, Event]] = []
        self._woken, self._wake = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        RayPool._open += 1
        try:
            self._connect()
            self._modules = ray.put(_neighbours(spec) if settings.ray.address else {})
        except BaseException:
            self.close()
            raise

    @property
    def info(self) -> JobInfo | None:
        return self._local.info

    def resources(self, needs_device: bool) -> Resources:
        total, nodes = ray.cluster_resources(), _nodes()
        gpus = [
            Device(f"GPU {n} of the cluster", f"ray-{n}") for n in range(int(total.get("GPU", 0)))
        ]
        count = max(1, int(total.get("CPU", 0)))
        cores = Limit(count, f"the Ray cluster's {amount(nodes, 'node')}")
        inventory = Inventory(gpus, "the cluster has no GPU")
        return Resources(cores, memory_limit(self._settings), inventory, nodes)

    def start(self, role: Role) -> Handle:
        if role.stage is Stage.INPUT:
            return self._local.start(role)
        spare = self._spare[_kind(role)]
        actor, telling = spare.pop() if spare else (self._new_actor(role), None)
        self._workers.append(_Remote(actor, telling, role))
        return self._workers[-1]

    def send(self, worker: Handle, message: Instruction) -> None:
        if not isinstance(worker, _Remote):
            self._local.send(worker, message)
            return
        worker.outbox.append(message)
        if isinstance(message, Task):
            worker.tasks.add(message.id)

    def stop(self, worker: Handle, gently: bool = False) -> None:
        if not isinstance(worker, _Remote):
            self._local.stop(worker, gently)
        elif worker.answered:
            worker.stopping = True
            worker.outbox.append(Stop(gently))
        else:  # Ray has found no place for it yet.
            ray.kill(worker.actor)
            self._workers.remove(worker)
            self._unheard.append((worker, Died("innocent", "")))

    def hold(self, chunk: Chunk) -> Parcel:
        return stored(self._local, self._local.hold(chunk))

    def open(self, parcel: Parcel) -> Chunk | None:
        pieces = fetched(parcel)
        return None if pieces is None else self._local.open(self._local.unpack(pieces))

    def descriptors(self) -> list[int]:
        return [*self._local.descriptors(), self._woken]

    def before_wait(self) -> float:
        for worker in self._workers:
            self._call(worker)
        return 0 if self._unheard else self._local.before_wait()

    def poll(self) -> list[tuple[Handle, Event]]:
        with contextlib.suppress(BlockingIOError):
            os.read(self._woken, 2**16)
        events, self._unheard = self._unheard, []
        events += [(child, shipped(self._local, event)) for child, event in self._local.poll()]
        for worker in list(self._workers):
            events += [(worker, event) for event in self._answers(worker)]
        return events

    def rest(self) -> None:
        self._local.rest()
        self._end_spare_actors()

    def close(self) -> None:
        deadline = time.monotonic() + 15
        while any(worker.stopping for worker in self._workers) and time.monotonic() < deadline:
            time.sleep(min(0.01, self.before_wait()))
            self.poll()
        self._end_spare_actors()
        for worker in self._workers:
            ray.kill(worker.actor)
        self._local.close()
        RayPool._open -= 1
        if not RayPool._open:
            ray.shutdown()
        wake, self._wake = self._wake, -1
        os.close(wake)
        os.close(self._woken)

    def _end_spare_actors(self) -> None:
        """An actor with no worker still reserves its cores and GPUs."""
        while self._spare:
            for actor, _ in self._spare.popitem()[1]:
                ray.kill(actor)

    def _connect(self) -> None:
        address = self._settings.ray.address
        if RayPool._open == 1:
            if ray.is_initialized():
                raise UsageError("This process already uses Ray. Call ray.shutdown() first.")
            os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
            own = {} if address else {"include_dashboard": False, "num_cpus": usable_cores().value}
            try:
                # With no address at all, Ray would join any cluster that it finds.
                ray.init(address or "local", logging_level=logging.ERROR, **own)
            except Exception as error:
                raise CannotFinish(
                    f"Cannot reach Ray at {address or 'this host'}: {error}"
                ) from None
        if _nodes() > 1 and self._settings.mongo.uri in (None, "private"):
            raise UsageError(
                f"The cluster has {_nodes()} nodes, and the private MongoDB can serve only this "
                "one. Pass --uri with a server that every node can reach."
            )

    def _new_actor(self, role: Role) -> Any:
        stage, on_gpu = _kind(role)
        options = {
            # Only preprocess reserves cores, so the other stages find a place on any cluster.
            "num_cpus": self._cores_to_reserve() if stage is Stage.PREPROCESS else 0,
            "num_gpus": int(on_gpu),
            "scheduling_strategy": "SPREAD",
            "max_concurrency": 2,
        }
        return ray.remote(Relay).options(**options).remote(self._modules, threads.users_variables())

    def _cores_to_reserve(self) -> float:
        if siblings := sum(worker.role.stage is Stage.PREPROCESS for worker in self._workers):
            # Workers beyond the cluster's cores, which only a setting asks for, would wait forever.
            return int(siblings < ray.cluster_resources().get("CPU", 0))
        # The first must start even on a full cluster. A sliver keeps the others off its core.
        return _SLIVER if ray.available_resources().get("CPU", 0) >= _SLIVER else 0

    def _call(self, worker: _Remote) -> None:
        if worker.outbox and not worker.telling:
            worker.telling = self._future(worker.actor.tell.remote(worker.outbox))
            worker.outbox = []
        worker.listening = worker.listening or self._future(worker.actor.listen.remote())

    def _future(self, call: Any) -> Any:
        future = call.future()
        future.add_done_callback(self._awaken)
        return future

    def _awaken(self, _: object) -> None:
        with contextlib.suppress(OSError, ValueError):
            os.write(self._wake, b"!")

    def _answers(self, worker: _Remote) -> Iterator[Event]:
        messages: list[Event] = []
        try:
            if worker.listening and worker.listening.done():
                messages = worker.listening.result()
                worker.listening, worker.answered = None, True
            if worker.telling and worker.telling.done():
                worker.telling.result()  # This raises if the call failed.
                worker.telling, worker.answered = None, True
        except ray.exceptions.RayTaskError as error:
            raise CannotFinish(f"A Ray worker failed: {error}") from None
        except ray.exceptions.RayError as error:
            messages.append(_lost_actor(worker, error))
        for message in messages:
            if isinstance(message, Processed | Vanished):
                worker.tasks.discard(message.task)
            yield message
            if isinstance(message, Died):
                self._workers.remove(worker)
                if worker.answered:
                    self._spare[_kind(worker.role)].append((worker.actor, worker.telling))
                return


def _lost_actor(worker: _Remote, error: Exception) -> Died:
    ray.kill(worker.actor)
    worker.answered = False
    reason = f"Ray lost its actor, or its node: {' '.join(str(error).split())[:300]}"
    # Ray's memory monitor kills whole actors, so a record may have been the cause.
    return Died("killed", reason, running=dict.fromkeys(worker.tasks), alone=False)


def _kind(role: Role) -> tuple[Stage, bool]:
    return role.stage, bool(role.device and role.device.uuid)


def _nodes() -> int:
    return sum(node["Alive"] for node in ray.nodes())


def _neighbours(spec: JobSpec) -> dict[str, bytes]:
    """The modules and packages beside the job, by their relative paths."""
    modules: dict[str, bytes] = {}
    for root in map(Path, spec.search_path[:1]):
        files = list(root.glob("*.py"))
        for marker in root.glob("*/__init__.py"):
            files += marker.parent.rglob("*.py")
        for file in files:
            modules[str(file.relative_to(root))] = file.read_bytes()
    if sum(map(len, modules.values())) > _SHIPPED_BYTES:
        raise UsageError("Over 64 MiB of Python lies beside the job. Give it a folder of its own.")
    return modules
