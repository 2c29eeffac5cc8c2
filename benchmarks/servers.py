"""The servers that a benchmark needs, each on a free loopback port for the length of a block."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import psutil

from benchmarks.measure import ROOT

START_SECONDS = 120


def mongo_uri(port):
    return f"mongodb://127.0.0.1:{port}/?directConnection=true"


@contextmanager
def mongod(binary, *flags):
    with tempfile.TemporaryDirectory(prefix="mongod-") as folder:
        command = [binary, "--dbpath", folder, "--bind_ip", "127.0.0.1", "--nounixsocket", *flags]
        with serving([*command, "--port"]) as port:
            yield port


def redis():
    return serving(["redis-server", "--bind", "127.0.0.1", "--save", "", "--port"])


def delay_proxy(target_port, round_trip_seconds):
    module = "benchmarks.delay_proxy"
    return serving([sys.executable, "-m", module, str(target_port), str(round_trip_seconds)])


@contextmanager
def serving(command_before_port):
    command = [*command_before_port, str(port := free_port())]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _accepts(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{' '.join(command)} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.05)
            yield port
        finally:
            server.terminate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


@contextmanager
def running(command, ready, environment=None):
    """Yields the process once its log says `ready`, and ends it with all that it started."""
    with tempfile.TemporaryFile("a+") as log:
        words, inherited = list(map(str, command)), os.environ | (environment or {})
        process = psutil.Popen(words, cwd=ROOT, env=inherited, stdout=log, stderr=log)
        process.said = lambda: os.pread(log.fileno(), 2**20, 0).decode()
        try:
            wait_until(process, lambda: ready in process.said())
            yield process
        finally:
            started = []
            with suppress(psutil.NoSuchProcess):
                started = [*process.children(recursive=True), process]
            for each in started:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


def wait_until(process, condition):
    deadline = time.monotonic() + START_SECONDS
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"Gave up waiting:\n{process.said()[-2000:]}")
        time.sleep(0.02)


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
