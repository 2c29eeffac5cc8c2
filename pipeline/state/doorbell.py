"""Wakes an idle daemon, so that it need not poll. A ring that is lost only delays it."""

import contextlib
import os

from pipeline.state.folder import StateFolder

_FOLDER = "doorbells"


class Doorbell:
    def __init__(self, state: StateFolder, name: str) -> None:
        path = state.file(state.folder(_FOLDER) / name, fifo=True)
        # Open the pipe for writing too, or it would stay readable once a writer has closed it.
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self.has_rung = False

    def descriptors(self) -> list[int]:
        return [self.descriptor]

    def before_wait(self) -> float:
        return float("inf")

    def after_wait(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.has_rung |= bool(os.read(self.descriptor, 2**16))

    def close(self) -> None:
        os.close(self.descriptor)


def ring(state: StateFolder) -> None:
    for path in (state.path / _FOLDER).glob("*"):
        with contextlib.suppress(OSError):  # Nobody is listening, or the pipe is full.
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                os.write(descriptor, b"!")
            finally:
                os.close(descriptor)
