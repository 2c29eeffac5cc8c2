"""File locks that end with their holder, and that others can test without taking them."""

import fcntl
import os
import struct
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")
_GET, _SET, _SET_AND_WAIT = 36, 37, 38  # F_OFD_*, which some builds of Python lack.


class Lock:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def acquire(self, shared: bool = False, wait: bool = False) -> bool:
        request = _request(fcntl.F_RDLCK if shared else fcntl.F_WRLCK)
        try:
            fcntl.fcntl(self.descriptor, _SET_AND_WAIT if wait else _SET, request)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1


def is_held(path: Path, shared_only: bool = False) -> bool:
    try:
        with path.open("rb") as file:
            answer = fcntl.fcntl(file, _GET, _request(fcntl.F_WRLCK))
    except FileNotFoundError:
        return False
    kind: int = _FLOCK.unpack(answer)[0]
    return kind == fcntl.F_RDLCK if shared_only else kind != fcntl.F_UNLCK


def _request(kind: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, 0, 0, 0)
