"""systemd's notification protocol: one datagram for each message."""

import contextlib
import os
import socket
import time

from pipeline.core.log import printable


class Notifier:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watchdog_seconds = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
        self.beat_seconds = min(2.0, watchdog_seconds / 4) if watchdog_seconds else 2.0
        self._beat_at = 0.0
        self._starting, self._stopping = True, False

    def ready(self) -> None:
        self._starting = False
        self._send("READY=1")
        self.hurry()

    def hurry(self) -> None:
        """Have the next beat go out at once, as the status has changed."""
        self._beat_at = 0.0

    def reloading(self) -> None:
        self._starting = True
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        if not self._stopping:
            self._send("STOPPING=1")
        self._starting, self._stopping = False, True

    def beat(self, status: str) -> None:
        """The supervisor's own loop calls this, so the watchdog notices if that loop hangs."""
        if time.monotonic() - self._beat_at >= self.beat_seconds:
            self._beat_at = time.monotonic()
            # A model may load for longer than the unit's start limit; load_seconds limits that.
            extension = "\nEXTEND_TIMEOUT_USEC=90000000" if self._starting else ""
            self._send(f"WATCHDOG=1\nSTATUS={' '.join(printable(status).split())}{extension}")

    def _send(self, message: str) -> None:
        if self._address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out,
            ):
                out.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, self._address)
