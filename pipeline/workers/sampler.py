"""`run --profile`: a thread that notes, now and then, which of the job's lines the others are on.

It goes by the clock, so a line that waits counts like one that computes.
"""

import functools
import gc
import linecache
import os
import random
import site
import sys
import sysconfig
import time
from collections import defaultdict
from types import FrameType

from pipeline.protocol.messages import Line, Sampled
from pipeline.workers.context import Context

_INTERVAL_SECONDS = 0.04  # On average. It varies, so as not to fall in step with a job's rhythm.
_SEND_SECONDS = 0.1  # What the end of a run may lose.
# We must take the GIL, or we would see only the lines that give it up, as a read does.
_SWITCH_SECONDS = 0.0002
_MOMENT_SECONDS = 0.004
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_WORKERS, _BUILT_IN_JOBS = (f"{_PACKAGE}{name}{os.sep}" for name in ("workers", "jobs"))
_LIBRARIES = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()


def sample_forever(context: Context) -> None:
    chance, lines, total = random.Random(), defaultdict[Line, float](float), 0.0
    sent_at = before = time.monotonic()
    while True:
        _sleep_until_a_sample(chance)
        now = time.monotonic()
        # A long call that holds the GIL delays the sample until its end, and gets all that time.
        for line in _current_lines(context):
            total += now - before
            if line:
                lines[line] += now - before
        before = now
        if total and now - sent_at > _SEND_SECONDS:
            context.channel.send(Sampled(total, dict(lines)))
            lines, total, sent_at = defaultdict(float), 0.0, now


def _sleep_until_a_sample(chance: random.Random) -> None:
    """Quick switches would slow the job's own threads, so they last only for a moment."""
    due = time.monotonic() + (seconds := chance.uniform(0.5, 1.5) * _INTERVAL_SECONDS)
    time.sleep(seconds)
    if time.monotonic() - due < _INTERVAL_SECONDS / 2:  # Or a long call has just ended.
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        time.sleep(chance.uniform(0, _MOMENT_SECONDS))
        sys.setswitchinterval(usual)


def _current_lines(context: Context) -> list[Line | None]:
    """One for each thread that has records in hand. No frame outlives this, nor so its tensors."""
    if not (threads := context.board.threads_at_work()):
        return []
    # Python 3.11 may collect garbage while it makes a frame's object. A finalizer can then let the
    # frame's thread run on, and we would read freed memory.
    module, was_collecting = type(context.job).__module__, gc.isenabled()
    gc.disable()
    frames = sys._current_frames()
    places = [_place_of(frames.get(thread), module) for thread in threads]
    if was_collecting:
        gc.enable()
    return [_line(*place) if place else None for place in places]


def _place_of(frame: FrameType | None, job_module: str) -> tuple[str, int, str] | None:
    """The innermost line of the job's own, which stands for the libraries that it calls."""
    while frame:
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        if code.co_filename.startswith(_WORKERS):
            return None
        if _is_the_jobs(code.co_filename, module, job_module):
            return code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_qualname
        frame = frame.f_back
    return None


@functools.cache
def _line(file: str, number: int, function: str) -> Line:
    return Line(file, number, function.partition(".<locals>.<")[0], linecache.getline(file, number))


@functools.cache
def _is_the_jobs(file: str, module: str, job_module: str) -> bool:
    if file.startswith(_PACKAGE):
        return file.startswith(_BUILT_IN_JOBS) and job_module.startswith("pipeline.jobs")
    # Libraries generate code too, as for a dataclass.
    is_installed = file.startswith((*_LIBRARIES, "<frozen", "<string>"))
    return not is_installed or module.partition(".")[0] == job_module.partition(".")[0]
