"""The process that imports the job once, describes it, and forks the workers that need no GPU."""

import contextlib
import gc
import os
import socket
import stat
import sys

from setproctitle import setproctitle

from pipeline.core.errors import PipelineError
from pipeline.definition.loading import LoadedJob
from pipeline.host.channel import WorkerEnd
from pipeline.host.processes import REQUEST
from pipeline.protocol.messages import Born, Described, Fatal
from pipeline.workers.runtimes.frameworks import tensorflow_has_started
from pipeline.workers.worker import Descriptors, serve, settle_in


def main() -> None:
    own, requests = Descriptors(*map(int, sys.argv[1:5])), socket.socket(fileno=int(sys.argv[5]))
    requests.set_inheritable(False)
    channel = settle_in(own)
    setproctitle("pipeline: template")
    open_before = _shareable_descriptors()
    try:
        loaded = LoadedJob(channel.receive())
        forkable = not _runtime_started() and _shareable_descriptors() <= open_before
        info = loaded.info(loaded.instance())
    except PipelineError as error:
        channel.send(Fatal(error))
        os._exit(1)
    channel.send(Described(info, forkable and not _runtime_started()))
    gc.freeze()  # Or a child's first collection would copy every page of the import.

    while True:
        data, descriptors, _, _ = socket.recv_fds(requests, REQUEST.size, 3)
        if not data:
            os._exit(0)
        if not descriptors:  # The supervisor has read how this child ended.
            with contextlib.suppress(ChildProcessError):
                os.waitpid(REQUEST.unpack(data)[0], os.WNOHANG)
            continue
        child = Descriptors(descriptors[0], descriptors[1], descriptors[2], own.arena)
        if (pid := os.fork()) == 0:
            for inherited in (requests, channel):
                inherited.close()
            os.close(own.lifeline)
            serve(child, loaded)
        # The child says this too: either of us may be frozen or killed before it can.
        with contextlib.closing(WorkerEnd(child.channel)) as childs, contextlib.suppress(OSError):
            childs.send(Born(pid))
        os.close(child.lifeline)
        os.close(child.board)


def _runtime_started() -> bool:
    """Threads do not survive a fork, and whatever waits for them hangs."""
    torch = sys.modules.get("torch")
    cuda_started = torch is not None and torch.cuda.is_initialized()
    return len(os.listdir("/proc/self/task")) > 1 or cuda_started or tensorflow_has_started()


def _shareable_descriptors() -> set[int]:
    """Files and sockets, in which forked workers would trample on each other's position."""
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not stat.S_ISCHR(os.fstat(descriptor).st_mode):
                found.add(descriptor)
    return found
