"""The queue between the supervisor and one worker: a multiprocessing connection of their own.

No lock or buffer is shared with a third process, so a killed worker can wedge nothing.
"""

import pickle
import socket
import struct
import threading
from multiprocessing.connection import Connection
from typing import Any

_LENGTH = struct.Struct("!i")
_LONG_LENGTH = struct.Struct("!iQ")  # Follows a length of -1, for 2 GiB and more.


class WorkerEnd:
    """Blocks, and may be written to from any thread."""

    def __init__(self, descriptor: int) -> None:
        self._connection: Connection[Any, Any] = Connection(descriptor)
        self._sending = threading.Lock()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, protocol=5)
        with self._sending:
            self._connection.send_bytes(data)

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except EOFError:  # The supervisor has gone. Its channel can close before its lifeline.
            raise SystemExit(1) from None

    def close(self) -> None:
        self._connection.close()


class SupervisorEnd:
    """Never blocks, not even on a worker that froze in the middle of a message."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._unread = bytearray()
        self.unsent = bytearray()
        self.ended = False

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, protocol=5)
        if len(data) < 2**31:
            self.unsent += _LENGTH.pack(len(data))
        else:
            self.unsent += _LONG_LENGTH.pack(-1, len(data))
        self.unsent += data
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                sent = self._socket.send(self.unsent, socket.MSG_NOSIGNAL)
                del self.unsent[:sent]
        except BlockingIOError:
            pass
        except OSError:  # The worker is gone, which its pidfd reports.
            self.unsent.clear()

    def receive(self) -> list[Any]:
        """Every message that has arrived whole."""
        try:
            while data := self._socket.recv(2**16):
                self._unread += data
            self.ended = True
        except BlockingIOError:
            pass
        except OSError:
            self.ended = True
        messages = []
        while len(self._unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                break
            messages.append(pickle.loads(self._unread[_LENGTH.size : end]))
            del self._unread[:end]
        return messages

    def close(self) -> None:
        self._socket.close()
