"""A process that works for another, and dies with it: the gateway, or the searcher."""

import os
import socket
import subprocess
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipeline.host.channel import SupervisorEnd
from pipeline.host.processes import python_command

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Helper:
    """The module's `main` gets the descriptors of a channel, a lifeline and the `sockets`."""

    def __init__(self, module: str, sockets: Sequence[socket.socket] = ()) -> None:
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        descriptors = theirs.fileno(), lifeline, *(each.fileno() for each in sockets)
        self._process = subprocess.Popen(
            python_command(module, *descriptors),
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=descriptors,
            process_group=0,
        )
        theirs.close()
        os.close(lifeline)
        self.channel = SupervisorEnd(ours)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.channel.close()
        os.close(self._lifeline)


def send_soon(channel: SupervisorEnd, message: object, loop: "AbstractEventLoop") -> None:
    """What does not fit now is sent as the other side reads."""

    def flush() -> None:
        channel.flush()
        if not channel.unsent:
            loop.remove_writer(channel)

    channel.send(message)
    if channel.unsent:
        loop.add_writer(channel, flush)
