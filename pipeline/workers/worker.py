"""A worker process from start to end, whether it was forked from the template or started fresh."""

import faulthandler
import gc
import os
import signal
import sys
from typing import NamedTuple, NoReturn

from setproctitle import setproctitle

from pipeline.core import log
from pipeline.definition.built_in import built_in_of
from pipeline.definition.loading import LoadedJob
from pipeline.definition.randomness import reseed_libraries
from pipeline.host import processes
from pipeline.host.board import Board
from pipeline.host.channel import WorkerEnd
from pipeline.protocol.messages import Leave, Ready, Role
from pipeline.protocol.stages import Stage
from pipeline.workers.consumers.device import DeviceConsumer
from pipeline.workers.context import Context, Handler
from pipeline.workers.input import Input
from pipeline.workers.lookup import Lookup
from pipeline.workers.preprocess import Preprocess
from pipeline.workers.write import Write

_HANDLERS: dict[Stage, type[Handler]] = {
    Stage.INPUT: Input,
    Stage.PREPROCESS: Preprocess,
    Stage.LOOKUP: Lookup,
    Stage.INFER: DeviceConsumer,
    Stage.WRITE: Write,
}


class Descriptors(NamedTuple):
    channel: int
    lifeline: int
    board: int
    arena: int


def main() -> None:
    serve(Descriptors(*map(int, sys.argv[1:5])), None)


def settle_in(descriptors: Descriptors) -> WorkerEnd:
    """Tie this process, and whatever it starts, to the supervisor's life."""
    os.setpgid(0, 0)
    log.to_stderr()
    processes.arm_lifeline(descriptors.lifeline, -os.getpid())
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # We are not the terminal's foreground group.
    faulthandler.enable(descriptors.board)
    faulthandler.register(processes.DUMP_SIGNAL, descriptors.board)
    processes.allow_many_open_files()
    processes.keep_freed_memory()
    return WorkerEnd(descriptors.channel)


def _handler(context: Context) -> Handler:
    if context.role.stage is Stage.INFER and context.info.is_async:
        from pipeline.workers.consumers.remote import RemoteConsumer  # asyncio is slow to import.

        return RemoteConsumer(context)
    return _HANDLERS[context.role.stage](context)


def serve(descriptors: Descriptors, loaded: LoadedJob | None) -> NoReturn:
    channel = settle_in(descriptors)
    role: Role = channel.receive()
    setproctitle(f"pipeline: {role.stage}")
    # A consumer keeps the seed that the import set, as its model may be built from that.
    if loaded and role.stage is not Stage.INFER:
        reseed_libraries()
    processes.volunteer_for_memory_killer()
    context = Context(role, channel, descriptors.arena, Board(descriptors.board))
    with context.fatal_errors():
        if role.spec is not None:
            context.job = (loaded or LoadedJob(role.spec)).instance()
        if built_in := built_in_of(context.job):
            built_in.pinned_revision, built_in.settled = role.model_revision, role.info.built_in
            built_in.is_replacement = role.is_replacement
        handler = _handler(context)
        if role.profiled and role.spec is not None:
            from pipeline.workers.sampler import sample_forever

            context.start_thread(lambda: sample_forever(context))
        gc.freeze()
        channel.send(Ready(built_in.advice() if built_in and role.device else ""))
        while not isinstance(message := channel.receive(), Leave):
            handler.accept(message)
    sys.exit()
