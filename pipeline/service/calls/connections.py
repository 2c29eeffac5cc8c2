"""Accepts the gateway's connections, and closes those that only take up a descriptor."""

import asyncio
import resource
import socket
import time
from collections.abc import Callable
from typing import Any

_FIRST_REQUEST_SECONDS = 10  # For a connection that has not yet shown that it may call.
_IDLE_SECONDS = 60
_SPARE_DESCRIPTORS = 64
_MOST_CONNECTIONS = 8192
_FULL_SECONDS = 0.05


class Connections:
    """A connection is idle unless it has a request under way from someone who may call."""

    def __init__(self, make_protocol: Callable[[], Any]) -> None:
        self._make_protocol = make_protocol
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = max(16, min(allowed - _SPARE_DESCRIPTORS, _MOST_CONNECTIONS))
        # Each idle one with the time since which it is, the oldest first.
        self._strangers: dict[Any, float] = {}
        self._callers: dict[Any, float] = {}
        self._busy: set[Any] = set()

    async def accept_forever(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
                while not self._make_room():
                    await asyncio.sleep(_FULL_SECONDS)
                transport, _ = await loop.connect_accepted_socket(self._make_protocol, connection)
            except OSError:  # The caller has gone again, or the host is out of descriptors.
                await asyncio.sleep(_FULL_SECONDS)
                continue
            if transport not in self._busy and transport not in self._callers:
                self._strangers[transport] = time.monotonic()

    def request_began(self, transport: Any) -> None:
        self._strangers.pop(transport, None)
        self._callers.pop(transport, None)
        self._busy.add(transport)

    def request_ended(self, transport: Any) -> None:
        self._busy.discard(transport)
        if transport is not None and not transport.is_closing():
            self._callers[transport] = time.monotonic()

    def close_overdue(self) -> None:
        now = time.monotonic()
        for idle, most in (self._strangers, _FIRST_REQUEST_SECONDS), (self._callers, _IDLE_SECONDS):
            for transport, since in list(idle.items()):
                if transport.is_closing() or now - since > most:
                    del idle[transport]
                    transport.abort()

    def _make_room(self) -> bool:
        if self._count >= self._most:
            self.close_overdue()
        if self._count >= self._most and (idle := self._strangers or self._callers):
            del idle[oldest := next(iter(idle))]
            oldest.abort()
        return self._count < self._most

    @property
    def _count(self) -> int:
        return len(self._strangers) + len(self._callers) + len(self._busy)
