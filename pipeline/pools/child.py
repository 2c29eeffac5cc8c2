"""One worker process as its parent sees it: how to reach it, whether it is well, how it ended."""

import contextlib
import os
import re
import signal
import subprocess
import time
from typing import NamedTuple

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


# A stack with one of these functions in it belongs to a thread that is running the job's code.
_CALLS_A_HOOK = re.compile(
    r" in (_singly|call|attempt|_length|set_up|_try_to_load|infer_async)$", re.M
)


class EndReason(NamedTuple):
    cause: Cause
    error: str = ""
    stacks: str = ""


class _Dump(NamedTuple):
    """A hung worker has been told to dump its stacks."""

    error: str
    deadline: float
    text: str = ""  # What it had written at the last look.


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
        self.kill_reason: EndReason | None = None  # Why we ended it, or why it gave up.
        self._hung: dict[int, list[int] | None] | None = None  # The records of the late calls.
        self._dump: _Dump | None = None
        self._loading_since = time.monotonic()
        self._frozen_since = 0.0
        self._calls: dict[tuple[int, ...], float] = {}  # When each call was first seen.

    def attach(self, pid: int) -> None:
        with contextlib.suppress(ProcessLookupError, psutil.Error):
            self._process = psutil.Process(pid)
            self.pidfd, self.pid = syscalls.pidfd_open(pid), pid

    def examine(self, limits: LimitSettings, now: float) -> None:
        """End the process if it is frozen or stuck."""
        if self._lifeline < 0:  # We have killed it already.
            return
        if (found := self._vitals()) is None:
            return
        if self._dump:
            self._kill_once_dumped(self._dump, now)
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
            self._look_for_late_calls(limits, now)

    def kill(self, cause: Cause, error: str = "", stacks: str = "") -> None:
        self.kill_reason = self.kill_reason or EndReason(cause, error, stacks)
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
        if status is not None:  # It is a zombie, so no other process has its group's id yet.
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

    def note_ready(self) -> None:
        if not self.ready:
            self._measure(self._vitals())
            self.ready = True

    def note_warm(self) -> None:
        """It has finished a task, and so has loaded whatever it loads on first use."""
        if not self.warm:
            self._measure(self._vitals())
            self.warm = True

    def _vitals(self) -> Vitals | None:
        return vitals(self._process) if self._process else None

    def _measure(self, found: Vitals | None) -> None:
        if found is None:
            return
        used = max(0, found.memory_bytes - self.inherited_bytes)
        at_start = self.footprint.at_start if self.ready else used
        when_warm = self.footprint.when_warm if self.warm else used
        self.footprint = Footprint(used, at_start, when_warm)
        self.cpu_seconds = found.cpu_seconds

    def _look_for_late_calls(self, limits: LimitSettings, now: float) -> None:
        # Read this before the calls, since a worker excuses a call before it ends the doubt.
        in_doubt = board.in_doubt(self._board)
        self._calls = {call: self._calls.get(call, now) for call in board.calls(self._board)}
        if self.stage is Stage.INPUT:  # setup_db may build indexes, which counts as loading.
            name, allowed = "load_seconds", limits.load_seconds
        else:
            name, allowed = "call_seconds", limits.call_seconds
        late = [call for call, since in self._calls.items() if now - since > allowed]
        if late and not in_doubt:
            self._hung = board.running(self._board, late)
            self._dump_stacks(f"it did not return within limits.{name}, {allowed:g} s", now)

    def _own_end(self, status: int | None) -> EndReason:
        """Why the process ended, given that we did not end it."""
        if not self.pid:
            return EndReason("innocent", "it never started")
        stacks = self._stacks()
        if status and os.WIFSIGNALED(status) and os.WTERMSIG(status) in _FROM_OUTSIDE:
            name = signal.Signals(os.WTERMSIG(status)).name
            hint = ", perhaps by the kernel for want of memory" if name == "SIGKILL" else ""
            return EndReason("killed", f"it was killed with {name}{hint}")
        if status is None and not stacks:
            return EndReason("killed", "it was killed")
        if status is not None and os.WIFEXITED(status):
            return EndReason("crashed", f"it exited with status {os.WEXITSTATUS(status)}", stacks)
        number = os.WTERMSIG(status or signal.SIGSEGV)
        name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
        return EndReason("crashed", f"it crashed with {name} ({signal.strsignal(number)})", stacks)

    def _dump_stacks(self, error: str, now: float) -> None:
        self._signal(DUMP_SIGNAL)
        self._dump = _Dump(error, now + _DUMP_SECONDS)

    def _kill_once_dumped(self, dump: _Dump, now: float) -> None:
        text = board.dumped_stacks(self._board)
        has_stopped_growing = bool(text) and text == dump.text
        self._dump = dump._replace(text=text)
        if has_stopped_growing or now > dump.deadline:
            self.kill("hung", dump.error, self._stacks())

    def _stacks(self) -> str:
        """The dumped stacks, without the threads that were not in the job's code."""
        dump = board.dumped_stacks(self._board).partition("\nExtension modules")[0]
        threads = dump.split("\n\n")
        if _CALLS_A_HOOK.search(dump):
            threads = [text for text in threads if "File" not in text or _CALLS_A_HOOK.search(text)]
        return "\n\n".join(threads)

    def _signal(self, number: int) -> None:
        if self.pidfd >= 0:
            with contextlib.suppress(ProcessLookupError):
                syscalls.pidfd_send_signal(self.pidfd, number)
