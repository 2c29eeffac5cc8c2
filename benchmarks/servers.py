"""The servers that a benchmark needs, each on a free loopback port for the length of a block."""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

from benchmarks.measure import ROOT

START_SECONDS = 60


def mongo_uri(port):
    return f"mongodb://127.0.0.1:{port}/?directConnection=true"


@contextmanager
def mongod(binary):
    with tempfile.TemporaryDirectory(prefix="mongod-") as folder:
        command = [binary, "--dbpath", folder, "--bind_ip", "127.0.0.1", "--nounixsocket", "--port"]
        with _serving(command) as port:
            yield port


def redis():
    return _serving(["redis-server", "--bind", "127.0.0.1", "--save", "", "--port"])


def delay_proxy(target_port, round_trip_seconds):
    module = "benchmarks.delay_proxy"
    return _serving([sys.executable, "-m", module, str(target_port), str(round_trip_seconds)])


@contextmanager
def _serving(command_before_port):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    command = [*command_before_port, str(port)]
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


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
