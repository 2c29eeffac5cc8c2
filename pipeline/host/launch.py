"""Starts worker processes. It imports little, so that a command can start its template first."""

import os
import socket
import subprocess
from typing import NamedTuple

from pipeline.host import board, processes, syscalls, threads

INSIDE_WORKER = "_PIPELINE_WORKER"


class Ties:
    """What joins a worker to the supervisor. `theirs` are the worker's descriptors."""

    def __init__(self) -> None:
        self.channel, channel = socket.socketpair()
        lifeline, self.lifeline = os.pipe()
        self.board = board.create()
        self.theirs = [channel.detach(), lifeline, self.board]

    def handed_over(self) -> None:
        """Close our copies of the worker's channel and lifeline. The board stays shared."""
        for descriptor in self.theirs[:2]:
            os.close(descriptor)


class Template(NamedTuple):
    ties: Ties
    popen: "subprocess.Popen[bytes]"
    requests: socket.socket
    arena: int


_early: list[Template] = []


def create_arena() -> int:
    descriptor = syscalls.memfd_create("pipeline-chunks")
    os.ftruncate(descriptor, 2**56)  # It takes no memory, and lets any slab be mapped.
    return descriptor


def start_template_early() -> None:
    """Let the template's imports run beside the command's own."""
    if INSIDE_WORKER not in os.environ:
        _early.append(start_template(create_arena(), gpu=""))


def take_early_template() -> Template | None:
    return _early.pop() if _early else None


def start_template(arena: int, gpu: str) -> Template:
    ties = Ties()
    requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        popen = spawn("pipeline.workers.template", ties, [arena, theirs.fileno()], gpu, cores=1)
    return Template(ties, popen, requests, arena)


def spawn(
    module: str, ties: Ties, more: list[int], gpu: str, cores: int
) -> "subprocess.Popen[bytes]":
    descriptors = *ties.theirs, *more
    environment = threads.limited_environment(cores)
    environment.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    environment.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    environment.pop("NOTIFY_SOCKET", None)
    environment |= {
        "CUDA_VISIBLE_DEVICES": gpu,
        "TOKENIZERS_PARALLELISM": "false",
        INSIDE_WORKER: "1",
    }
    popen = subprocess.Popen(
        processes.python_command(module, *descriptors),
        stdin=subprocess.DEVNULL,
        stdout=2,  # Standard output is for results alone.
        pass_fds=descriptors,
        env=environment,
        process_group=0,
    )
    ties.handed_over()
    return popen
