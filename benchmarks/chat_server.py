"""A simulated server with OpenAI's chat API. It costs little, as it shares the callers' cores.

Its arguments are the JSON of a `Server`'s, and a port. `GET /figures` says what it has done.
"""

import asyncio
import json
import re
import sys
import time
from collections import deque

from pipeline.host.processes import allow_many_open_files
from tests.policy.servers import Server

_LENGTH = re.compile(rb"(?i)content-length: *(\d+)")


def _response(status, value):
    body = json.dumps(value).encode()
    head = f"HTTP/1.1 {status} X\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return head.encode() + b"\r\n\r\n" + body


_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "Yes."}, "finish_reason": "stop"}
_USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}
ANSWER = _response(200, {"choices": [_CHOICE], "usage": _USAGE})
REFUSAL = _response(429, {"error": {"message": "Slow down."}})
TOO_LONG = _response(400, {"error": {"message": "The prompt is too long."}})


class Service:
    def __init__(self, model):
        self._model, self._queued, self._began = model, deque(), None
        self.answered = self.refused = 0

    @property
    def now(self):
        return time.monotonic() - self._began if self._began else 0.0

    def call(self, transport):
        self._began = self._began or time.monotonic()
        if self._model is None:
            self.answered += 1
            transport.write(ANSWER)
        elif self._model.accepts(self.now):
            self._queued.append(transport)
            self._serve()
        else:
            self.refused += 1
            transport.write(REFUSAL)

    def _serve(self):
        while self._queued and self._model.has_room(self.now):
            self._model.running += 1
            seconds = self._model.seconds(self.now)
            asyncio.get_running_loop().call_later(seconds, self._answer, self._queued.popleft())

    def _answer(self, transport):
        self._model.running -= 1
        self.answered += 1
        if not transport.is_closing():
            transport.write(ANSWER)
        self._serve()


class Connection(asyncio.Protocol):
    def __init__(self, service):
        self._service, self._unread = service, b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._unread += data
        head, end, body = self._unread.partition(b"\r\n\r\n")
        if not end or ((length := _LENGTH.search(head)) and len(body) < int(length[1])):
            return
        self._unread, service = b"", self._service
        if head.startswith(b"GET /figures"):
            figures = {"answered": service.answered, "refused": service.refused}
            self._transport.write(_response(200, figures | {"seconds": service.now}))
        elif head.startswith(b"GET"):
            self._transport.write(_response(200, {"data": [{"id": "simulated"}]}))
        elif b"too long" in body:
            self._transport.write(TOO_LONG)
        else:
            service.call(self._transport)


async def serve(arguments, port):
    service, loop = Service(arguments and Server(**arguments)), asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(service), "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    allow_many_open_files()
    asyncio.run(serve(json.loads(sys.argv[1]), int(sys.argv[2])))
