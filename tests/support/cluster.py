"""A real Ray cluster. Run as a script inside a namespace, it holds the nodes open."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.support import namespace
from tests.support.project import ROOT, Command


class Cluster:
    def __init__(self, *cores_of_nodes, gpus=0):
        """Ray takes our word for the `gpus` of each node."""
        namespace.require(namespace.OWN_NETWORK)
        self._folder = Path(tempfile.mkdtemp(prefix="ray-"))  # Short, for the sockets in it.
        self._settings = namespace.RAY_ENVIRONMENT | {
            "RAY_TMPDIR": str(self._folder),
            "RAY_AUTH_MODE": "disabled",
        }
        environment = os.environ | self._settings | {"HOME": str(self._folder)}
        words = *namespace.OWN_NETWORK, sys.executable, "-m", __name__, gpus, *cores_of_nodes
        self._holder = Command(words, self._folder, environment | {"PYTHONPATH": str(ROOT)}, "ray")

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.push(self)
            self._holder.wait_until(lambda: "address " in self._holder.stdout, "Ray's start")
            stack.pop_all()
        return self

    def __exit__(self, *_):
        self._holder.end()
        shutil.rmtree(self._folder, ignore_errors=True)

    def serve(self, project):
        address = self._holder.stdout.partition("address ")[2].split()[0]
        project.prefix = namespace.inside(self._holder, "net")
        project.environment |= self._settings
        project.environment |= {"PIPELINE_ENGINE": "ray", "PIPELINE_RAY__ADDRESS": address}
        project.workers_live_under = self._holder

    def kill_last_node(self):
        self._holder.process.send_signal(signal.SIGUSR1)
        self._holder.wait_until(lambda: "removed" in self._holder.stdout, "the node's end")


def main():
    from ray.cluster_utils import Cluster

    cluster = Cluster(enable_token_auth=False)
    gpus, *cores_of_nodes = map(int, sys.argv[1:])
    for number, cores in enumerate(cores_of_nodes):
        os.environ["TEST_NODE"] = str(number)
        head = {} if number else {"include_dashboard": False}
        node = cluster.add_node(num_cpus=cores, num_gpus=gpus, object_store_memory=2**28, **head)
    signal.signal(signal.SIGUSR1, lambda *_: None)
    print("address", cluster.address, flush=True)
    signal.pause()
    cluster.remove_node(node, allow_graceful=False)
    print("removed", flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
