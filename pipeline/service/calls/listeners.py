"""The sockets on which calls arrive. The supervisor holds them, so they outlive a gateway."""

import contextlib
import socket

from pipeline.core import log
from pipeline.core.errors import UsageError
from pipeline.host.locks import Lock
from pipeline.service.calls.messages import SOCKET
from pipeline.state.folder import StateFolder, short_path

_BACKLOG = 4096


def listen(
    state: StateFolder, address: str | None, stack: contextlib.ExitStack
) -> list[socket.socket]:
    listeners = [stack.enter_context(_on_tcp(address))] if address else []
    lock = stack.enter_context(contextlib.closing(Lock(state.file(state.path / "calls.lock"))))
    path = state.path / SOCKET
    local = stack.enter_context(socket.socket(socket.AF_UNIX))
    if not lock.acquire():
        log.warn(f"another service answers on {path}. For calls, give this one its own state_dir.")
        return listeners
    try:
        path.unlink(missing_ok=True)
        with short_path(path) as name:
            state.create(path, lambda: local.bind(name))
    except OSError as error:  # Some file systems hold no sockets. Submissions need none.
        log.warn(f"no calls are answered on {path}: {error.strerror}.")
        return listeners
    stack.callback(path.unlink, missing_ok=True)
    local.listen(_BACKLOG)
    return [local, *listeners]


def host_and_port(address: str) -> tuple[str, int]:
    """Splits HOST:PORT. An IPv6 host loses its brackets, and an empty one is the loopback."""
    host, _, port = address.rpartition(":")
    return host.strip("[]") or "127.0.0.1", int(port)


def _on_tcp(address: str) -> socket.socket:
    host, port = host_and_port(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on daemon.address {address}: {error}.") from None
