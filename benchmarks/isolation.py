"""Moves the benchmark into a network namespace that has only loopback.

Ray and Daft contact outside addresses by default, and nothing timed should wait for a network.
"""

import os
import shutil
import subprocess
import sys

from benchmarks.workloads import MODEL

MONGOD_VARIABLE = "BENCHMARK_MONGOD"
ISOLATED_VARIABLE = "BENCHMARK_ISOLATED"
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes Ray use loopback
}


def download_model():
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.md", "model.safetensors"])


def locate_mongod():
    if found := os.environ.get(MONGOD_VARIABLE) or shutil.which("mongod"):
        return found
    from pipeline.mongo.private.install import find_mongod

    return str(find_mongod())


def go_offline(*, needs_model, must_isolate):
    """Downloads what is needed, then starts this command again inside the namespace."""
    if ISOLATED_VARIABLE in os.environ:
        return
    if needs_model:
        download_model()
    os.environ.update({MONGOD_VARIABLE: locate_mongod(), **OFFLINE})
    unshare = ["unshare", "--net"] + (["--map-root-user"] if os.geteuid() else [])
    enter = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if shutil.which("unshare") and subprocess.run([*enter, "true"], check=False).returncode == 0:
        os.environ[ISOLATED_VARIABLE] = "1"
        os.execvp("unshare", [*enter, sys.executable, *sys.orig_argv[1:]])
    if must_isolate:
        sys.exit(
            "Ray and Daft run only in a network namespace, and none could be made. Install "
            "`unshare` and `ip` and allow user namespaces, or leave both out with --contenders."
        )
