"""Notices a call that keeps the event loop from running the others."""

import asyncio
import gc
import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from types import FrameType

from pipeline.definition.code import library_folders
from pipeline.policy.batching import Entry
from pipeline.workers.context import Context

_SAMPLE_SECONDS = 0.02
_STALLS_WORTH_TELLING = 10
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


class BlockingWatch:
    """While a call holds the loop, its records are on the board, so that a hang is traced."""

    def __init__(
        self,
        context: Context,
        loop: asyncio.AbstractEventLoop,
        thread: int,
        calls: Mapping["asyncio.Task[None]", Sequence[Entry]],
    ) -> None:
        self._context, self._loop, self._thread, self._calls = context, loop, thread, calls
        self._is_needed = threading.Event()

    def has_calls(self, has_calls: bool) -> None:
        if has_calls != self._is_needed.is_set():
            (self._is_needed.set if has_calls else self._is_needed.clear)()

    def watch_forever(self) -> None:
        slot, stalls = self._context.board.slot, 0
        before = shown = None
        while True:
            call = asyncio.current_task(self._loop)
            entries = self._calls.get(call) if call else None
            if not entries or call is not before:
                slot.clear()
                shown = None
            else:
                if shown is not call:
                    slot.show(owner.mark_of(position) for _, _, owner, position in entries)
                    shown = call
                stalls += 1
                if stalls % _STALLS_WORTH_TELLING == 0 and (place := self._place()):
                    self._context.notice(
                        f"infer blocks the event loop at {place}, which holds up every other call. "
                        "Await an async client there, or use asyncio.to_thread.",
                        topic="blocking",
                    )
            before = call
            self._is_needed.wait()
            time.sleep(_SAMPLE_SECONDS)

    def _place(self) -> str:
        """The innermost line of the user's own code, unless that is only importing something."""
        gc.disable()  # See the sampler, which reads another thread's frames in the same way.
        try:
            frame: FrameType | None = sys._current_frames().get(self._thread)
            while frame and frame.f_code.co_filename.startswith((*library_folders(), _OURS)):
                frame = frame.f_back
            if frame is None or frame.f_code.co_filename.startswith("<frozen"):
                return ""
            return f"{os.path.basename(frame.f_code.co_filename)} line {frame.f_lineno}"
        finally:
            gc.enable()
