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
    own = Descriptors(*map(int, sys.argv[1:5]))
    requests = socket.socket(fileno=int(sys.argv[5]))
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
        if not descriptors:  # The supervisor has read this child's exit status, so reap it.
            with contextlib.suppress(ChildProcessError):
                os.waitpid(REQUEST.unpack(data)[0], os.WNOHANG)
            continue
        child = Descriptors(descriptors[0], descriptors[1], descriptors[2], own.arena)
        pid = os.fork()
        # Both processes report the child's id, as either may be stopped or killed before it can.
        # Until the child has done so it stays in our process group, and so ends with us.
        _report_birth(child.channel, pid or os.getpid())
        if pid == 0:
            for inherited in (requests, channel):
                inherited.close()
            os.close(own.lifeline)
            serve(child, loaded)
        for descriptor in descriptors:
            os.close(descriptor)


def _report_birth(channel: int, pid: int) -> None:
    with contextlib.closing(WorkerEnd(os.dup(channel))) as end, contextlib.suppress(OSError):
        end.send(Born(pid))


def _runtime_started() -> bool:
    """Threads do not survive a fork, and whatever waits for them hangs."""
    torch = sys.modules.get("torch")
    cuda_started = torch is not None and torch.cuda.is_initialized()
    return len(os.listdir("/proc/self/task")) > 1 or cuda_started or tensorflow_has_started()


def _shareable_descriptors() -> set[int]:
    """The open files and sockets. Forked workers would share each one's position."""
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not stat.S_ISCHR(os.fstat(descriptor).st_mode):
                found.add(descriptor)
    return found
