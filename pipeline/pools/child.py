"""One worker process as its parent sees it: how to reach it, whether it is well, how it ended."""

import contextlib
import os
import re
import signal
import subprocess
import time

import psutil

from pipeline.core.settings import LimitSettings
from pipeline.host import board, syscalls
from pipeline.host.channel import SupervisorEnd
from pipeline.host.launch import Ties
from pipeline.host.processes import DUMP_SIGNAL
from pipeline.host.slabs import Lease
from pipeline.host.vitals import Vitals, vitals, wait_status
from pipeline.policy.memory import Footprint
from pipeline.protocol.messages import Cause, Died, Parcel
from pipeline.protocol.stages import Stage

_FROZEN_SECONDS = 1.0
_DUMP_SECONDS = 0.5
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT}


class Child:
    """It owns the worker's channel, lifeline and board, until `reap`. No method waits."""

    def __init__(self, stage: Stage | None, ties: Ties, popen: "subprocess.Popen[bytes] | None"):
        self.stage, self.popen = stage, popen  # The template has no stage.
        self.channel = SupervisorEnd(ties.channel)
        self._lifeline, self._board = ties.lifeline, ties.board
        self.pid = 0
        self.pidfd = -1
        self._process: psutil.Process | None = None
        self.ready = self.warm = False
        self.waiting = False
        self.leases: dict[int, tuple[Lease, Parcel]] = {}  # By task: its output's slab, its input.
        self.inherited_bytes = 0
        self.footprint = Footprint(0, 0, 0)
        self.cpu_seconds = 0.0
        self.kill_reason: tuple[Cause, str, str] | None = None  # Why we ended it, or it gave up.
        self._hung: dict[int, list[int] | None] | None = None
        self._dumping: tuple[str, float, str] | None = None  # The error, a deadline, the dump.
        self._loading_since = time.monotonic()
        self._frozen_since = 0.0
        self._calls: dict[tuple[int, ...], float] = {}

    def attach(self, pid: int) -> None:
        with contextlib.suppress(ProcessLookupError, psutil.Error):
            self._process = psutil.Process(pid)
            self.pidfd, self.pid = syscalls.pidfd_open(pid), pid

    def examine(self, limits: LimitSettings, now: float) -> None:
        """End the process if it is frozen or stuck."""
        if self._lifeline < 0 or not (found := self._process and vitals(self._process)):
            return
        if self._dumping:
            error, deadline, before = self._dumping
            self._dumping = error, deadline, (dumped := board.last_words(self._board))
            if now > deadline or (dumped and dumped == before):
                self.kill("hung", error, self._stacks())
            return
        self._measure(found)
        self._frozen_since = (self._frozen_since or now) if found.stopped else 0.0
        if self.waiting:
            self._loading_since = now
        if found.stopped:
            self._calls = {}
            if now - self._frozen_since > _FROZEN_SECONDS:
                self.kill("innocent", "it was stopped by a signal")
        elif self.kill_reason:  # It is on its way out, so no limit on its calls applies.
            return
        elif not self.ready:
            if now - self._loading_since > limits.load_seconds:
                error = f"it was not ready within limits.load_seconds, {limits.load_seconds:g} s"
                self._dump_stacks(error, now)
        else:
            doubt = board.in_doubt(self._board)  # Read first: an excuse comes before its end.
            self._calls = {call: self._calls.get(call, now) for call in board.calls(self._board)}
            # setup_db may build indexes, which is loading and not a record's call.
            name = "load_seconds" if self.stage is Stage.INPUT else "call_seconds"
            allowed = getattr(limits, name)
            late = [call for call, since in self._calls.items() if now - since > allowed]
            if late and not doubt:
                self._hung = board.running(self._board, late)
                self._dump_stacks(f"it did not return within limits.{name}, {allowed:g} s", now)

    def kill(self, cause: Cause, error: str, stack: str = "") -> None:
        self.kill_reason = self.kill_reason or (cause, error, stack)
        self.cut_lifeline()
        self._signal(signal.SIGKILL)

    def cut_lifeline(self) -> None:
        """The kernel then kills the worker's whole process group."""
        if self._lifeline >= 0:
            os.close(self._lifeline)
            self._lifeline = -1

    def reap(self) -> Died:
        """Once the process has ended: say why, and free what it held."""
        status = wait_status(self.pid) if self.pid else None
        if status is not None:  # Unreaped, so the group is still its own.
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        cause, error, stack = self.kill_reason or self._own_end(status)
        running = board.running(self._board) if self._hung is None else self._hung
        if self.popen:
            self.popen.wait()
        self.cut_lifeline()
        self.channel.close()
        for descriptor in (self._board, self.pidfd):
            if descriptor >= 0:
                os.close(descriptor)
        self.pidfd = -1
        self.leases.clear()
        return Died(cause, error, stack, running, alone=len(self._calls) <= 1)

    def _measure(self, found: Vitals) -> None:
        now = max(0, found.memory_bytes - self.inherited_bytes)
        _, at_start, when_warm = self.footprint
        self.footprint = Footprint(
            now, at_start if self.ready else now, when_warm if self.warm else now
        )
        self.cpu_seconds = found.cpu_seconds

    def reached(self, milestone: str) -> None:
        """Note its memory as it becomes "ready", or "warm" from its first task."""
        if not getattr(self, milestone):
            if found := self._process and vitals(self._process):
                self._measure(found)
            setattr(self, milestone, True)

    def _own_end(self, status: int | None) -> tuple[Cause, str, str]:
        if not self.pid:
            return "innocent", "it never started", ""
        stacks = self._stacks()
        if status and os.WIFSIGNALED(status) and os.WTERMSIG(status) in _FROM_OUTSIDE:
            name = signal.Signals(os.WTERMSIG(status)).name
            hint = ", perhaps by the kernel for want of memory" if name == "SIGKILL" else ""
            return "killed", f"it was killed with {name}{hint}", ""
        if status is None and not stacks:
            return "killed", "it was killed", ""
        if status is not None and os.WIFEXITED(status):
            return "crashed", f"it exited with status {os.WEXITSTATUS(status)}", stacks
        number = os.WTERMSIG(status or signal.SIGSEGV)
        name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
        return "crashed", f"it crashed with {name} ({signal.strsignal(number)})", stacks

    def _dump_stacks(self, error: str, now: float) -> None:
        """A later `examine` kills it, once the dump has stopped growing."""
        self._signal(DUMP_SIGNAL)
        self._dumping = error, now + _DUMP_SECONDS, ""

    def _stacks(self) -> str:
        """The dumped stacks, without the threads that were not in the job's code."""
        threads = board.last_words(self._board).partition("\nExtension modules")[0].split("\n\n")
        ours = [text for text in threads if "File" not in text or _in_hook(text)]
        return "\n\n".join(ours if any(map(_in_hook, threads)) else threads)

    def _signal(self, number: int) -> None:
        if self.pidfd >= 0:
            with contextlib.suppress(ProcessLookupError):
                syscalls.pidfd_send_signal(self.pidfd, number)


def _in_hook(stack: str) -> bool:
    return bool(
        re.search(r" in (_singly|call|attempt|_call|_length|set_up|_try_to_load)$", stack, re.M)
    )
