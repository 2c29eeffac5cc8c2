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
from functools import partial

from aiohttp import hdrs, web
from setproctitle import setproctitle

from pipeline.host import processes
from pipeline.host.channel import SupervisorEnd
from pipeline.service.calls.call_queue import Call, CallQueue
from pipeline.service.calls.connections import Connections
from pipeline.service.calls.helper import send_soon
from pipeline.service.calls.messages import CallFigures, Outcome, Packed, ServiceState
from pipeline.service.calls.refusal import Refusal
from pipeline.service.calls.routes import (
    JSON,
    MOST_SEARCH_BYTES,
    Embeddings,
    Records,
    SearchRequest,
    list_of_models,
)
from pipeline.service.calls.transfers import TRANSFER_SECONDS, Transfer, Transfers
from pipeline.service.searches.link import SearcherLink

_ROUTES: dict[str, type[Records | Embeddings]] = {
    "/v1/call": Records,
    "/v1/embeddings": Embeddings,
}
_SEARCH, _MODELS = "/v1/search", "/v1/models"
_REVIEW_SECONDS = 0.5
_OUTAGE_SECONDS = 5.0  # For which an accepted call waits, in case MongoDB is only failing over.


class _Waiting:
    """A call that is waited for."""

    def __init__(self, records: list[Packed | None]) -> None:
        self.ended = asyncio.Event()
        self.call = Call(records, self.ended.set)
        self.left, self.moved_at = self.call.left, time.monotonic()
        self.refusal: Refusal | None = None


class Gateway:
    """Once it has accepted a call it answers it, also when it has been told to stop."""

    def __init__(self, channel: SupervisorEnd) -> None:
        self._channel, self._queue = channel, CallQueue()
        self._loop = asyncio.get_running_loop()
        self._service = ServiceState(None, 0, None)
        self._changed = asyncio.Event()
        self._open_calls = 0
        self._waiting: set[_Waiting] = set()
        self._transfers = Transfers()
        self._will_ask = False
        self._searcher = SearcherLink(lambda: self._service.patience_seconds)
        self._loop.add_reader(channel, self._hear)

    async def serve(self, listeners: list[socket.socket]) -> None:
        await self._changed.wait()
        # aiohttp would log a malformed request, with its token.
        silent = logging.getLogger("pipeline.http")
        silent.disabled = True
        server = web.Server(self._handle, access_log=None, logger=silent, handler_cancellation=True)
        self._connections = Connections(server)
        accepting = [
            asyncio.create_task(self._connections.accept_forever(each)) for each in listeners
        ]
        gc.freeze()
        sent = CallFigures()
        while not self._service.is_stopping or self._open_calls:
            if self._service.is_stopping and listeners:
                for task in accepting:
                    task.cancel()
                await asyncio.wait(accepting)
                while listeners:
                    listeners.pop().close()
            self._connections.close_overdue()
            self._end_overdue_calls(now := time.monotonic())
            if (figures := self._queue.figures(now)) != sent:
                self._send(sent := figures)
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _REVIEW_SECONDS)
        server.pre_shutdown()
        await server.shutdown(TRANSFER_SECONDS)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._open_calls += 1
        try:
            return await self._answer(request)
        except Refusal as refusal:
            self._queue.refused += refusal.status == 429
            headers = {hdrs.RETRY_AFTER: "1"} if refusal.status in (429, 503) else {}
            headers |= {hdrs.WWW_AUTHENTICATE: "Bearer"} if refusal.status == 401 else {}
            return web.Response(
                body=refusal.body, status=refusal.status, headers=headers, content_type=JSON
            )
        finally:
            self._open_calls -= 1
            if self._service.is_stopping:
                self._changed.set()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        service, transport = self._service, request.transport
        if request.path == "/health":
            if not service.is_ready or service.is_stopping or service.outage:
                raise _unavailable(service)
            return web.Response(body=b'{"status":"ready"}', content_type=JSON)
        is_local = isinstance(request.get_extra_info("sockname"), str)
        if not (is_local or _has_token(request, service.token)):
            raise Refusal(401, "Send daemon.token in the header Authorization: Bearer TOKEN.")
        self._connections.request_began(transport)
        try:
            with self._transfers.of(request) as transfer:
                return await transfer.reply(await self._reply_to(request, transfer, is_local))
        finally:
            self._connections.request_ended(transport)

    async def _reply_to(
        self, request: web.BaseRequest, transfer: Transfer, is_local: bool
    ) -> bytes:
        service, started = self._service, time.monotonic()
        if request.path == _MODELS:
            return list_of_models(service)
        if request.path not in (*_ROUTES, _SEARCH):
            posted = ", ".join([*_ROUTES, _SEARCH])
            raise Refusal(404, f"The routes are POST {posted}, and GET {_MODELS} and /health.")
        if request.method != hdrs.METH_POST:
            raise Refusal(405, "Use POST.")
        self._check_available()
        if request.path == _SEARCH:
            body = await self._search(transfer, is_local)
        else:
            asked = _ROUTES[request.path](await transfer.read(service.most_bytes), service)
            outcomes = asked.failures | await self._outcomes(asked.records)
            body = asked.reply([outcomes[at] for at in range(len(outcomes))], is_local)
        self._queue.answered((now := time.monotonic()) - started, now)
        return body

    async def _search(self, transfer: Transfer, is_local: bool) -> bytes:
        if not (service := self._service).search:
            raise Refusal(404, "This service does not search. Set search.serve = true for that.")
        body = await transfer.read(service.most_bytes)
        if len(body) > MOST_SEARCH_BYTES:
            raise Refusal(413, f"A search may have {MOST_SEARCH_BYTES:,} bytes.")
        asked = SearchRequest(body, service)
        embedded = (await self._outcomes([asked.record]))[0]
        if self._service.search != service.search:  # The vector may be the other model's.
            raise Refusal(503, "The service has just reloaded its job. Try again.")
        return await self._searcher.reply_to(partial(asked.to_search, embedded, is_local))

    def _check_available(self) -> None:
        if self._service.is_stopping or self._service.outage or not self._service.was_ready:
            raise _unavailable(self._service)

    async def _outcomes(self, records: list[Packed | None]) -> dict[int, Outcome]:
        waiting = _Waiting(records)
        if not waiting.left:
            return {}
        self._check_available()  # That may have changed while the body came.
        if not self._queue.has_room_for(waiting.call, time.monotonic()):
            raise Refusal(429, "Too many calls are waiting. Try again shortly.")
        self._queue.join(waiting.call)
        self._waiting.add(waiting)
        if not self._will_ask:  # After the other requests that have already arrived.
            self._will_ask = True
            self._loop.call_soon(self._ask)
        try:
            await waiting.ended.wait()
        finally:
            self._waiting.discard(waiting)
            self._queue.leave(waiting.call)
        if waiting.refusal:
            raise waiting.refusal
        return waiting.call.outcomes

    def _end_overdue_calls(self, now: float) -> None:
        service = self._service
        for waiting in self._waiting:
            if waiting.left != waiting.call.left:
                waiting.left, waiting.moved_at = waiting.call.left, now
            elif service.outage and now - waiting.moved_at > _OUTAGE_SECONDS:
                waiting.refusal = _unavailable(service)
            elif now - waiting.moved_at > service.patience_seconds:
                waiting.refusal = Refusal(
                    504,
                    f"None of its records was answered for {service.patience_seconds:g} s. "
                    "`pipeline status` says what the service is waiting for.",
                )
            if waiting.refusal:
                waiting.ended.set()

    def _ask(self) -> None:
        self._will_ask = False
        if (asked := self._queue.ask(time.monotonic())).rows:
            self._send(asked)

    def _hear(self) -> None:
        for message in self._channel.receive():
            if isinstance(message, ServiceState):
                self._service = message
                self._searcher.use(message.search if message.was_ready else None)
                self._changed.set()
            else:
                self._queue.hear(message, time.monotonic())
        if self._channel.ended:
            os._exit(1)
        self._ask()

    def _send(self, message: object) -> None:
        send_soon(self._channel, message, self._loop)


def _has_token(request: web.BaseRequest, token: str | None) -> bool:
    scheme, _, given = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    encode = partial(str.encode, errors="surrogateescape")
    is_bearer = scheme.lower() == "bearer"
    return bool(token and is_bearer and hmac.compare_digest(encode(given.strip()), encode(token)))


def _unavailable(service: ServiceState) -> Refusal:
    if service.is_stopping:
        return Refusal(503, "The service is stopping.")
    doing = f"waiting for {service.outage}" if service.outage else "loading its job"
    return Refusal(503, f"The service is {doing}.")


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
