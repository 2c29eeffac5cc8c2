"""One worker process as its parent sees it: how to reach it, whether it is well, how it ended."""

import contextlib
import os
import re
import signal
import subprocess
import time
from typing import Any

from pipeline.core.settings import LimitSettings
from pipeline.host import board, syscalls
from pipeline.host.channel import SupervisorEnd
from pipeline.host.launch import Ties
from pipeline.host.processes import DUMP_SIGNAL, Vitals, vitals
from pipeline.host.slabs import Lease
from pipeline.policy.memory import Footprint
from pipeline.protocol.messages import Cause, Died

_FROZEN_SECONDS = 1.0
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT}


class Child:
    def __init__(self, stage: str, ties: Ties, popen: "subprocess.Popen[bytes] | None") -> None:
        self.stage, self.popen = stage, popen
        self.channel = SupervisorEnd(ties.channel)
        self._lifeline, self._board = ties.lifeline, ties.board
        self.pid = 0
        self.pidfd = -1
        self.ready = self.warm = False
        self.waiting = False
        self.leases: dict[int, tuple[Lease, Any]] = {}  # By task: its output's slab, and its input.
        self.inherited_bytes = 0
        self.footprint = Footprint(0, 0, 0)
        self.cpu_seconds = 0.0
        self.kill_reason: tuple[Cause, str, str] | None = None  # Why we ended it, or it gave up.
        self._hung: dict[int, list[int] | None] | None = None
        self._loading_since = time.monotonic()
        self._frozen_since = 0.0
        self._calls: dict[tuple[int, ...], float] = {}

    def examine(self, limits: LimitSettings, now: float) -> None:
        """End the process if it is frozen or stuck."""
        if self.kill_reason or not (found := self.pid and vitals(self.pid)):
            return
        self._measure(found)
        self._frozen_since = (self._frozen_since or now) if found.stopped else 0.0
        if self.waiting:
            self._loading_since = now
        if found.stopped:
            self._calls = {}
            if now - self._frozen_since > _FROZEN_SECONDS:
                self.kill("innocent", "it was stopped by a signal")
        elif not self.ready:
            if now - self._loading_since > limits.load_seconds:
                self._kill_stuck(
                    f"it was not ready within limits.load_seconds, {limits.load_seconds:g} s"
                )
        else:
            doubt = board.in_doubt(self._board)  # Read first: an excuse comes before its end.
            self._calls = {call: self._calls.get(call, now) for call in board.calls(self._board)}
            # setup_db may build indexes, which is loading and not a record's call.
            name = "load_seconds" if self.stage == "input" else "call_seconds"
            allowed = getattr(limits, name)
            late = [call for call, since in self._calls.items() if now - since > allowed]
            if late and not doubt:
                self._hung = board.running(self._board, late)
                self._kill_stuck(f"it did not return within limits.{name}, {allowed:g} s")

    @property
    def calls(self) -> int:
        return len(self._calls)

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
        found = vitals(self.pid) if self.pid else None
        if found and found.wait_status is not None:  # Unreaped, so the group is still its own.
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        cause, error, stack = self.kill_reason or self._own_end(found and found.wait_status)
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
            if found := vitals(self.pid):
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

    def _kill_stuck(self, error: str) -> None:
        self._signal(DUMP_SIGNAL)
        dumped = ""
        for _ in range(25):
            time.sleep(0.02)
            dumped, before = board.last_words(self._board), dumped
            if dumped and dumped == before:
                break
        self.kill("hung", error, self._stacks())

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
