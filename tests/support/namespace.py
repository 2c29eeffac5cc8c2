"""Ray contacts outside addresses, so it only ever runs in a network with nothing but loopback."""

import os
import subprocess
import sys
from functools import cache

import pytest

_UNSHARE = ["unshare", *["--map-root-user"] * bool(os.geteuid())]
OWN_NETWORK = [*_UNSHARE, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
OWN_MOUNTS = [*_UNSHARE, "--mount"]
RAY_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@cache
def _works(*prefix):
    return subprocess.run([*prefix, sys.executable, "-c", ""], capture_output=True).returncode == 0


def require(prefix):
    if not _works(*prefix):
        pytest.skip("this needs `unshare`, `ip`, and the right to make namespaces")


def inside(command, kind):
    """The words that run something in the "net" or "mount" namespace of a running command."""
    user = ["--user", "--preserve-credentials"] * bool(os.geteuid())
    return ["nsenter", "--target", str(command.process.pid), *user, f"--{kind}", "--wd=."]
