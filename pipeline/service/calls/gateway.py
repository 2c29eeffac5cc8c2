"""The process that speaks HTTP, so that no caller can slow the supervisor."""

import asyncio
import contextlib
import gc
import hmac
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

from aiohttp import hdrs, web
from setproctitle import setproctitle

from pipeline.core import log
from pipeline.host import processes
from pipeline.host.channel import SupervisorEnd
from pipeline.service.calls.line import Call, Line
from pipeline.service.calls.messages import Tally, Terms
from pipeline.service.calls.routes import Embeddings, Records, Refusal

_ROUTES: dict[str, type[Records | Embeddings]] = {
    "/v1/call": Records,
    "/v1/embeddings": Embeddings,
}
_TRANSFER_SECONDS = 60  # For a caller to send its request, or to read its reply.
_SMALL_BYTES = 2**16
_TALLY_SECONDS = 0.5
_JSON = "application/json"


class Gateway:
    """Once it has accepted a call it answers it, also when it has been told to stop."""

    def __init__(self, channel: SupervisorEnd) -> None:
        self._channel, self._line = channel, Line()
        self._loop = asyncio.get_running_loop()
        self._terms = Terms(None, 0, None)
        self._changed = asyncio.Event()
        self._open_calls = 0
        self._will_ask = False
        self._loop.add_reader(channel, self._hear)

    async def serve(self, listeners: list[socket.socket]) -> None:
        await self._changed.wait()
        # aiohttp would log a malformed request, with its token.
        silent = logging.getLogger("pipeline.http")
        silent.disabled = True
        server = web.Server(self._handle, access_log=None, logger=silent, handler_cancellation=True)
        accepting = [
            await self._loop.create_server(server, sock=each, backlog=socket.SOMAXCONN)
            for each in listeners
        ]
        gc.freeze()
        told = Tally()
        while not self._terms.is_stopping or self._open_calls:
            for each in accepting if self._terms.is_stopping else ():
                each.close()
            if told != (told := self._line.tally(time.monotonic())):
                self._send(told)
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _TALLY_SECONDS)
        server.pre_shutdown()
        await server.shutdown(_TRANSFER_SECONDS)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._open_calls += 1
        try:
            return await self._answer(request)
        except Refusal as refusal:
            headers = {hdrs.RETRY_AFTER: "1"} if refusal.status in (429, 503) else {}
            headers |= {hdrs.WWW_AUTHENTICATE: "Bearer"} if refusal.status == 401 else {}
            return web.Response(
                body=refusal.body, status=refusal.status, headers=headers, content_type=_JSON
            )
        finally:
            self._open_calls -= 1
            if self._terms.is_stopping:
                self._changed.set()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        terms, started = self._terms, time.monotonic()
        if request.path == "/health":
            if not terms.is_ready or terms.is_stopping:
                raise _unavailable(terms)
            return web.Response(body=b'{"status":"ready"}', content_type=_JSON)
        is_local = isinstance(request.get_extra_info("sockname"), str)
        if not (is_local or _has_token(request, terms.token)):
            raise Refusal(401, "Send daemon.token in the header Authorization: Bearer TOKEN.")
        if not (route := _ROUTES.get(request.path)):
            raise Refusal(404, f"The routes are POST {', POST '.join(_ROUTES)} and GET /health.")
        if request.method != hdrs.METH_POST:
            raise Refusal(405, "Use POST.")
        self._admit()
        with self._holding() as hold:
            asked = route(await self._read(request, hold), terms)
            answered = asyncio.Event()
            if (call := Call(asked.records, answered.set)).left:
                self._admit()  # Others may have come while the body did.
                await self._wait_in_line(call, answered)
            outcomes = asked.failures | call.outcomes
            body = asked.reply([outcomes[at] for at in range(len(outcomes))], is_local)
            self._line.answered((now := time.monotonic()) - started, now)
            response = web.Response(body=body, content_type=_JSON)
            if len(body) > _SMALL_BYTES:
                hold(len(body))
                await _write(request, response)
            return response

    def _admit(self) -> None:
        if self._terms.is_stopping or not self._terms.was_ready:
            raise _unavailable(self._terms)
        if self._line.refuses(time.monotonic()):
            raise Refusal(429, "Too many calls are waiting. Try again shortly.")

    @contextlib.contextmanager
    def _holding(self) -> Iterator[Callable[[int], None]]:
        held = 0

        def hold(nbytes: int) -> None:
            nonlocal held
            held += nbytes
            self._line.held_bytes += nbytes

        try:
            yield hold
        finally:
            self._line.held_bytes -= held

    async def _read(self, request: web.BaseRequest, hold: Callable[[int], None]) -> bytes:
        most, body, content = self._terms.most_bytes, bytearray(), request.content
        is_too_large = (request.content_length or 0) > most
        if not is_too_large and request.headers.get(hdrs.EXPECT, "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        try:
            async with asyncio.timeout(None if content.is_eof() else _TRANSFER_SECONDS):
                while not is_too_large and (piece := await content.readany()):
                    if body:
                        self._admit()
                    body += piece
                    hold(len(piece))
                    is_too_large = len(body) > most
        except (TimeoutError, web.RequestPayloadError):
            raise Refusal(400, "The body did not arrive whole. Send it again.") from None
        if is_too_large:
            raise Refusal(413, f"The body is larger than limits.record_bytes, {log.size(most)}.")
        return bytes(body)

    async def _wait_in_line(self, call: Call, answered: asyncio.Event) -> None:
        self._line.join(call)
        if not self._will_ask:  # After the other requests that have already arrived.
            self._will_ask = True
            self._loop.call_soon(self._ask)
        try:
            await answered.wait()
        finally:
            self._line.leave(call)

    def _ask(self) -> None:
        self._will_ask = False
        if (asked := self._line.ask(time.monotonic())).rows:
            self._send(asked)

    def _hear(self) -> None:
        for message in self._channel.receive():
            if isinstance(message, Terms):
                self._terms = message
                self._changed.set()
            else:
                self._line.hear(message, time.monotonic())
        if self._channel.ended:
            os._exit(1)
        self._ask()

    def _send(self, message: object) -> None:
        self._channel.send(message)
        if self._channel.unsent:
            self._loop.add_writer(self._channel, self._flush)

    def _flush(self) -> None:
        self._channel.flush()
        if not self._channel.unsent:
            self._loop.remove_writer(self._channel)


def _has_token(request: web.BaseRequest, token: str | None) -> bool:
    scheme, _, given = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    encode = partial(str.encode, errors="surrogateescape")
    is_bearer = scheme.lower() == "bearer"
    return bool(token and is_bearer and hmac.compare_digest(encode(given.strip()), encode(token)))


def _unavailable(terms: Terms) -> Refusal:
    return Refusal(503, f"The service is {'stopping' if terms.is_stopping else 'loading its job'}.")


async def _write(request: web.BaseRequest, response: web.Response) -> None:
    try:
        async with asyncio.timeout(_TRANSFER_SECONDS):
            await response.prepare(request)
            await response.write_eof()
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()


def main() -> None:
    channel, lifeline, *listeners = map(int, sys.argv[1:])
    processes.arm_lifeline(lifeline, os.getpid())
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The supervisor says when to stop.
    processes.allow_many_open_files()
    setproctitle("pipeline: calls")

    async def serve() -> None:
        gateway = Gateway(SupervisorEnd(socket.socket(fileno=channel)))
        await gateway.serve([socket.socket(fileno=each) for each in listeners])

    asyncio.run(serve())
