"""Runs the private mongod, and restarts it, for as long as any command uses it."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from pipeline.host.locks import Lock
from pipeline.host.processes import arm_lifeline

_QUICK_FAILURES = 3
_LOG_BYTES = 16 * 2**20


def main() -> None:
    mongod, folder, socket = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # Only the users' lock says when to stop.
    events: queue.SimpleQueue[str] = queue.SimpleQueue()
    users = Lock(folder / "users.lock")

    def report(event: str, wait: Callable[[], object]) -> None:
        def run() -> None:
            wait()
            events.put(event)

        threading.Thread(target=run, daemon=True).start()

    report("unused", lambda: users.acquire(wait=True))
    failures = 0
    while failures < _QUICK_FAILURES:
        started = time.monotonic()
        server, lifeline = _start(mongod, folder, socket)
        report("exited", server.wait)
        while (event := _next(events)) is None:
            _trim_log(folder)
        if event == "unused":
            server.terminate()
            server.send_signal(signal.SIGCONT)
            events.get()
            # The keeper's lock is released first, so that a command which is waiting for the
            # users' lock finds no keeper, and starts a new one.
            os.closerange(3, users.descriptor)
            os.closerange(users.descriptor + 1, 2**16)
            os._exit(0)
        os.close(lifeline)
        if server.returncode != -signal.SIGKILL:
            failures = failures + 1 if time.monotonic() - started < 60 else 1
            time.sleep(0.5)
    lines = (folder / "mongod.log").read_text(errors="replace").splitlines()[-400:]
    errors = [line for line in lines if '"s":"F"' in line or '"s":"E"' in line] or lines
    first_error = errors[0][:800] if errors else ""
    (folder / "problem.txt").write_text(f"exit status {server.returncode}. {first_error}")
    os._exit(1)


def _next(events: "queue.SimpleQueue[str]") -> str | None:
    try:
        return events.get(timeout=600)
    except queue.Empty:
        return None


def _trim_log(folder: Path) -> None:
    if (folder / "mongod.log").stat().st_size > _LOG_BYTES:
        os.truncate(folder / "mongod.log", 0)


def _start(mongod: str, folder: Path, socket: str) -> tuple["subprocess.Popen[bytes]", int]:
    (folder / "data").mkdir(exist_ok=True)
    theirs, ours = os.pipe()
    with (folder / "mongod.log").open("ab") as output:
        _trim_log(folder)
        server = subprocess.Popen(
            [
                *(mongod, "--dbpath", str(folder / "data"), "--quiet", "--slowms", "60000"),
                *("--bind_ip", socket, "--nounixsocket"),
                # The default is half the host's memory. The page cache serves us as well.
                *("--wiredTigerCacheSizeGB", "0.25"),
                *("--setParameter", "diagnosticDataCollectionEnabled=false"),
            ],
            stdout=output,
            stderr=output,
            pass_fds=[theirs],
        )
    arm_lifeline(theirs, server.pid, signal.SIGTERM)
    os.close(theirs)
    return server, ours
