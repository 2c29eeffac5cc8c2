"""Wakes an idle daemon, so that it need not poll. A ring that is lost only delays it."""

import contextlib
import os
import select

from pipeline.state.folder import StateFolder

_FOLDER = "doorbells"


class Doorbell:
    def __init__(self, state: StateFolder, name: str) -> None:
        path = state.file(state.folder(_FOLDER) / name, fifo=True)
        # Open for writing too, or it would be readable for ever once a ringer has left.
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def wait(self, seconds: float) -> None:
        poll = select.poll()
        poll.register(self.descriptor, select.POLLIN)
        if poll.poll(1000 * seconds):
            with contextlib.suppress(BlockingIOError):
                os.read(self.descriptor, 2**16)

    def close(self) -> None:
        os.close(self.descriptor)


def ring(state: StateFolder) -> None:
    for path in (state.path / _FOLDER).glob("*"):
        with contextlib.suppress(OSError):  # Nobody listens, or it has been rung enough.
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                os.write(descriptor, b"!")
            finally:
                os.close(descriptor)
