"""Times a whole command, and watches the processes that it starts."""

import compileall
import contextlib
import os
import re
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT_SECONDS = 600
SAMPLING_SHARE = 0.02  # of one core, at most


class RunFailed(Exception):
    """A command failed, or stored the wrong results."""


class TreeWatcher:
    """Samples a process and its descendants. Subclasses say what to read from them."""

    shortest_interval_seconds = 0.1

    def __init__(self):
        self.seen = set()

    def sample(self, processes):
        pass

    def watch(self, root, finished):
        deadline = time.monotonic() + TIME_LIMIT_SECONDS
        self.seen.add(root)
        interval = self.shortest_interval_seconds
        while not finished.wait(interval):
            started = time.thread_time()
            with contextlib.suppress(psutil.Error):
                processes = [root, *root.children(recursive=True)]
                self.seen.update(processes)
                self.sample(processes)
            cost = time.thread_time() - started
            interval = max(self.shortest_interval_seconds, cost / SAMPLING_SHARE)
            if time.monotonic() > deadline:
                self.end_survivors()

    def end_survivors(self):
        for process in list(self.seen):
            with contextlib.suppress(psutil.Error):
                process.kill()  # psutil checks that the id has not been reused


class PeakMemory(TreeWatcher):
    """Sums PSS, which counts a shared page once however many processes map it.

    The product's arena is counted whole, as no process need have its pages mapped.
    """

    peak_bytes = 0

    def sample(self, processes):
        total = mapped_shared = 0
        for process in processes:
            with contextlib.suppress(OSError):
                rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                kibibytes = dict(re.findall(r"^(\w+): +(\d+) kB", rollup, re.M))
                total += 1024 * int(kibibytes.get("Pss", 0))
                mapped_shared += 1024 * int(kibibytes.get("Pss_Shmem", 0))
        unmapped = max(0, _arena_bytes(processes[0]) - mapped_shared)
        self.peak_bytes = max(self.peak_bytes, total + unmapped)


def _arena_bytes(supervisor):
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{supervisor.pid}/fd").iterdir():
            if "pipeline-chunks" in os.readlink(link):
                return 512 * link.stat().st_blocks
    return 0


class CpuTimes(TreeWatcher):
    """Each process's title and CPU seconds as last seen, so short of its last moments."""

    shortest_interval_seconds = 0.02

    def __init__(self):
        super().__init__()
        self.by_process = {}

    def sample(self, processes):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                if title := " ".join(process.cmdline()).strip():
                    title = "supervisor" if process is processes[0] else title
                    self.by_process[process.pid] = (title, times.user + times.system)


@dataclass(frozen=True)
class Measurement:
    seconds: float
    output: str
    errors: str


@cache
def _compile_sources():
    """As an install does. Under PYTHONDONTWRITEBYTECODE, each process would do it again."""
    for package in ("pipeline", "benchmarks"):
        compileall.compile_dir(ROOT / package, quiet=1)


def measure(command, environment=None, watcher=None):
    """Runs a command in the repository root, from its start to its exit."""
    _compile_sources()
    watcher = watcher or TreeWatcher()
    # The user's own settings would be tuning.
    inherited = {
        name: text for name, text in os.environ.items() if not name.startswith("PIPELINE_")
    }
    command = [str(word) for word in command]
    finished = threading.Event()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = psutil.Popen(
            command,
            cwd=ROOT,
            env=inherited | (environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
        )
        watching = threading.Thread(target=watcher.watch, args=(process, finished))
        watching.start()
        try:
            # Unlike a polling wait, this returns the moment that the process exits.
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            seconds = time.perf_counter() - started
        finally:
            finished.set()
            watching.join()
            watcher.end_survivors()
            status = process.wait()
        output.seek(0)
        errors.seek(0)
        if status != 0:
            raise RunFailed(f"{' '.join(command)} exited with {status}:\n{errors.read()[-3000:]}")
        return Measurement(seconds, output.read(), errors.read())
