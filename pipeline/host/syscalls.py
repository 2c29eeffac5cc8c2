"""System calls that Python lacks if it was built against an old libc, as by conda-forge or uv."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # The same on every architecture.
_CLOSE_ON_EXEC = 1


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _CLOSE_ON_EXEC))


def pidfd_open(pid: int) -> int:
    return _syscall(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(descriptor: int, number: int) -> None:
    _syscall(_PIDFD_SEND_SIGNAL, descriptor, number, 0, 0)


def _syscall(*arguments: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, arguments)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
