"""The local engine's pool: processes on this host, with chunks in shared memory."""

import contextlib
import os
import select
import socket
import time
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.errors import CannotFinish, UsageError
from pipeline.core.settings import Settings
from pipeline.definition.spec import JobInfo, JobSpec
from pipeline.host import arena, launch, processes, slabs
from pipeline.host.gpus import find_gpus
from pipeline.policy.memory import relieve
from pipeline.pools.child import Child, EndReason
from pipeline.pools.pool import Handle
from pipeline.pools.resources import Resources, local_resources, memory_limit
from pipeline.protocol.messages import (
    Answered,
    Born,
    Described,
    Died,
    Event,
    Fatal,
    InputTask,
    Instruction,
    Leave,
    Parcel,
    Payload,
    Poisoned,
    Processed,
    Ready,
    Resumed,
    Role,
    Task,
    Usage,
    Waiting,
)
from pipeline.records.chunk import Chunk

_EXAMINE_SECONDS = 0.1
_IDLE_SECONDS = 2.0
_GENTLE_SECONDS = 10
_TEMPLATE_DEATHS = 5


class Held(NamedTuple):
    """A chunk in the arena. Its slabs are reused once nothing refers to it."""

    payload: Payload
    leases: tuple[slabs.Lease, ...]


def describe_job(settings: Settings, spec: JobSpec) -> JobInfo:
    """Import the job in a process of its own, and return what it says about itself."""
    with contextlib.closing(LocalPool(settings, spec)) as pool:
        while pool.info is None:
            pool.poll(_EXAMINE_SECONDS)
        return pool.info


class LocalPool:
    elastic = True

    def __init__(self, settings: Settings, spec: JobSpec | None) -> None:
        """Without a spec there is no template, and every worker starts fresh."""
        if launch.INSIDE_WORKER in os.environ:
            raise UsageError(
                "A job's module started a pipeline while a worker was importing it. Put that "
                'call under `if __name__ == "__main__":`.'
            )
        processes.allow_many_open_files()
        self._settings, self._spec = settings, spec
        self._memory_limit = memory_limit(settings).value
        early = launch.take_early_template()
        descriptor = early.arena if early else launch.create_arena()
        self._slabs = slabs.Slabs(descriptor, spare_limit=self._memory_limit // 16)
        self._poller = select.epoll()
        self._watched: dict[int, Child] = {}
        self._children: list[Child] = []
        self._template: Child | None = None
        self._template_deaths = 0
        self._requests: socket.socket | None = None
        self._forkable = False
        self._gpu_for_import = ""
        self._examined_at = 0.0
        self._leaving: dict[Child, float] = {}
        self.info: JobInfo | None = None
        if spec:
            self._start_template(early)

    def resources(self, needs_device: bool) -> Resources:
        return local_resources(self._settings, needs_device)

    def start(self, role: Role) -> Child:
        gpu = role.device.uuid if role.device else ""
        ties = launch.Ties()
        if self._forkable and not gpu:
            template = self._template or self._start_template()
            self._ask_template(0, ties.theirs)
            ties.handed_over()
            child = Child(role.stage, ties, None)
            child.inherited_bytes = template.footprint.now
        else:
            cores = role.cores if role.device and not gpu else 1
            shared, visible = [self._slabs.descriptor], gpu or self._gpu_for_import
            popen = launch.spawn("pipeline.workers.worker", ties, shared, visible, cores)
            child = Child(role.stage, ties, popen)
        self._adopt(child)
        self.send(child, role)
        return child

    def send(self, worker: Handle, message: Instruction | Role | JobSpec) -> None:
        assert isinstance(worker, Child)
        if isinstance(message, Task | InputTask):
            lease = self._slabs.lease(worker.stage, worker.pid)
            held = message.parcel if isinstance(message, Task) else None
            worker.leases[message.id] = lease, held
            message = replace(message, slab=lease.number)
            if isinstance(held, Held):
                message = replace(message, parcel=held.payload)
        worker.channel.send(message)
        if worker.channel.unsent and worker.channel.fileno() in self._watched:
            self._poller.modify(worker.channel, select.EPOLLIN | select.EPOLLOUT)

    def stop(self, worker: Handle, gently: bool = False) -> None:
        assert isinstance(worker, Child)
        if gently and worker.ready and not worker.kill_reason:
            worker.kill_reason = EndReason("innocent")
            worker.channel.send(Leave())
            self._leaving[worker] = time.monotonic() + _GENTLE_SECONDS
        else:
            worker.kill("innocent")

    def descriptors(self) -> list[int]:
        return [self._poller.fileno()]

    def before_wait(self) -> float:
        busy = self._leaving or any(
            not each.ready or any(held for _, held in each.leases.values())
            for each in self._children
        )
        return _EXAMINE_SECONDS if busy else _IDLE_SECONDS

    def poll(self, seconds: float = 0) -> list[tuple[Handle, Event]]:
        events: list[tuple[Handle, Event]] = []
        ready = [(self._watched[each], each, flags) for each, flags in self._poller.poll(seconds)]
        for child, descriptor, flags in ready:
            # An earlier event may have closed the descriptor, and a new one may have its number.
            if self._watched.get(descriptor) is not child:
                continue
            if flags & select.EPOLLOUT:
                child.channel.flush()
                if not child.channel.unsent:
                    self._poller.modify(descriptor, select.EPOLLIN)
            self._hear(child, events, ended=descriptor == child.pidfd)
        now = time.monotonic()
        if now - self._examined_at > _EXAMINE_SECONDS:
            self._examined_at = now
            self._examine(now, events)
        return events

    def hold(self, chunk: Chunk) -> Held:
        lease = self._slabs.lease(None)
        payload = arena.put(self._slabs.descriptor, lease.number, chunk)
        self._slabs.filled(payload)
        return Held(payload, (lease,))

    def open(self, parcel: Parcel) -> Chunk:
        assert isinstance(parcel, Held)
        chunk: Chunk = arena.Opened(self._slabs.descriptor, parcel.payload).value
        return chunk

    def pack(self, held: Parcel) -> list[memoryview]:
        """A chunk's bytes, to go to another host: its pickle and then its arrays."""
        assert isinstance(held, Held)
        return arena.views(self._slabs.descriptor, [held.payload.pickle, *held.payload.buffers])

    def unpack(self, pieces: list[bytes]) -> Held:
        lease = self._slabs.lease(None)
        payload = arena.put_pieces(self._slabs.descriptor, lease.number, pieces)
        self._slabs.filled(payload)
        return Held(payload, (lease,))

    def rest(self) -> None:
        self._slabs.trim()

    def close(self) -> None:
        self._spec = None
        self._end([child for child in self._children if child is not self._template])
        self._end(list(self._children))  # The template goes last, since it reaps the others.
        for child in self._children:
            child.reap()
        self._poller.close()
        self._slabs.close()

    def _end(self, children: list[Child]) -> None:
        """Kill those that are not already leaving, and wait for all of them to end."""
        for child in children:
            if child not in self._leaving:
                child.kill("innocent")
        deadline = time.monotonic() + _GENTLE_SECONDS + 1
        while any(child.pid and child in self._children for child in children):
            if time.monotonic() > deadline:
                break
            self.poll(0.05)

    def _start_template(self, early: launch.Template | None = None) -> Child:
        started = early or launch.start_template(self._slabs.descriptor, self._gpu_for_import)
        self._requests = started.requests
        self._template = child = self._adopt(Child(None, started.ties, started.popen))
        assert self._spec is not None
        self.send(child, self._spec)
        return child

    def _ask_template(self, pid: int, descriptors: list[int]) -> None:
        if self._requests:
            with contextlib.suppress(OSError):  # If this fails, we see the child's channel end.
                flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
                socket.send_fds(self._requests, [processes.REQUEST.pack(pid)], descriptors, flags)

    def _adopt(self, child: Child) -> Child:
        self._children.append(child)
        self._watch(child.channel.fileno(), child)
        if child.popen:
            self._attach(child, child.popen.pid)
        return child

    def _attach(self, child: Child, pid: int) -> None:
        if child.pid:  # A forked worker's id is reported twice.
            return
        child.attach(pid)
        if child.pid:
            self._watch(child.pidfd, child)
            if child.kill_reason:
                child.kill(*child.kill_reason)

    def _watch(self, descriptor: int, child: Child) -> None:
        self._watched[descriptor] = child
        self._poller.register(descriptor, select.EPOLLIN)

    def _unwatch(self, descriptor: int) -> None:
        if self._watched.pop(descriptor, None):
            self._poller.unregister(descriptor)

    def _hear(self, child: Child, events: list[tuple[Handle, Event]], ended: bool) -> None:
        messages = [self._noted(child, message) for message in child.channel.receive()]
        if child.channel.ended:
            self._unwatch(child.channel.fileno())
        if ended or (child.channel.ended and not child.pid):
            self._unwatch(child.channel.fileno())
            self._unwatch(child.pidfd)
            self._children.remove(child)
            self._leaving.pop(child, None)
            messages.append(child.reap())
            if child.pid and not child.popen:
                self._ask_template(child.pid, [])
        for message in messages:
            if message is None:
                continue
            if child.stage is None:
                self._from_template(child, message)
            elif not isinstance(message, Described):
                events.append((child, message))

    def _noted(
        self, child: Child, message: Event | Born | Described | Poisoned
    ) -> Event | Described | None:
        """Update the pool's own account from a message. Returns it if others need it too."""
        match message:
            case Born():
                self._attach(child, message.pid)
                return None
            case Poisoned():
                child.kill_reason = EndReason("crashed", message.error, message.traceback)
                return None
            case Ready() | Described():
                child.note_ready()
            case Waiting() | Resumed():
                child.waiting = isinstance(message, Waiting)
            case Answered() | Processed():
                child.note_warm()
                lease, source = child.leases.pop(message.task)
                if isinstance(message, Processed) and message.passed:
                    held = self._held(message.passed.parcel, lease, source)
                    return replace(message, passed=replace(message.passed, parcel=held))
        return message

    def _held(self, payload: Parcel, lease: slabs.Lease, source: Parcel) -> Held:
        """A task's output also holds those of its input's slabs in which it has left arrays."""
        assert isinstance(payload, Payload)
        self._slabs.filled(payload)
        used = {offset // arena.SLAB_BYTES for offset, _ in payload.buffers}
        of_source = source.leases if isinstance(source, Held) else ()
        return Held(payload, (lease, *(each for each in of_source if each.number in used)))

    def _from_template(self, child: Child, message: Event | Described) -> None:
        if isinstance(message, Died) and child is self._template:
            assert self._requests is not None
            self._requests.close()
            self._template = self._requests = None
        if self._spec is None:
            return
        match message:
            case Described():
                self._template_deaths = 0
                self.info = self.info or message.info
                self._forkable = message.forkable and not self._gpu_for_import
                if not self._forkable:
                    child.kill("innocent")
            case Fatal():
                if not self._allow_gpu_for_import(str(message.error)):
                    raise message.error
            case Died() if not child.ready:
                self._template_deaths += 1
                if message.cause in ("crashed", "hung") and not self._gpu_for_import:
                    raise UsageError(
                        f"Cannot import {self._spec.label}: {message.error}.\n{message.traceback}"
                    )
                if self._template_deaths > _TEMPLATE_DEATHS:
                    raise CannotFinish(f"Cannot import {self._spec.label}: {message.error}.")
                if self.info is None:
                    self._start_template()

    def _allow_gpu_for_import(self, error: str) -> bool:
        """If the import failed for want of a GPU, let later ones see one. Returns whether so."""
        if self._gpu_for_import or not ("CUDA" in error or "GPU" in error):
            return False
        if gpus := find_gpus().gpus:
            self._gpu_for_import = gpus[0].uuid
            log.warn(
                "the job uses the GPU as it is imported, so every worker will hold that memory. "
                "Load the model in load_model, or on first use, to avoid that."
            )
        return bool(gpus)

    def _examine(self, now: float, events: list[tuple[Handle, Event]]) -> None:
        for child, deadline in self._leaving.items():
            if now > deadline:
                child.kill("innocent")
        for child in self._children:
            child.examine(self._settings.limits, now)
        workers = [each for each in self._children if each.ready and each is not self._template]
        living = [each for each in workers if not each.kill_reason]
        shared = self._slabs.used_bytes() + (self._template.footprint.now if self._template else 0)
        relief = relieve([each.footprint for each in living], shared, self._memory_limit)
        for number, child in enumerate(living):
            if relief == (number, "kill"):
                child.kill(
                    "memory",
                    f"it took {log.size(child.footprint.now)} of memory, and limits.memory_bytes "
                    f"allows all workers {log.size(self._memory_limit)}",
                )
            bloated = relief is not None and relief[0] == number
            events.append((child, Usage(child.cpu_seconds, child.footprint.now, bloated)))
