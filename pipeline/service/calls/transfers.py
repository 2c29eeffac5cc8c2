"""Reads requests and writes replies, so that neither a large nor a slow one holds up the others."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from aiohttp import hdrs, web

from pipeline.core import log
from pipeline.service.calls.refusal import Refusal
from pipeline.service.calls.routes import JSON

TRANSFER_SECONDS = 60  # For a caller to send its request, or to read its reply.
_STALL_SECONDS = 10  # For each further piece of either.
_SMALL_BYTES = 2**16
_PIECE_BYTES = 2**18
# Past the first, no further large request is taken. Past the second, none at all is.
_MOST_BYTES_FOR_LARGE, _MOST_BYTES = 2**27, 2**29


class Transfer:
    """One request and its reply."""

    def __init__(self, request: web.BaseRequest, all_transfers: "Transfers") -> None:
        self._request, self._all = request, all_transfers
        self.held_bytes = 0

    async def read(self, most_bytes: int) -> bytearray:
        request, body = self._request, bytearray()
        self._check_size(request.content_length or 0, most_bytes)
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        next_deadline = _deadlines()
        try:
            while not request.content.at_eof():
                async with asyncio.timeout_at(
                    None if request.content.is_eof() else next_deadline()
                ):
                    piece = await request.content.readany()
                self._check_size(len(body) + len(piece), most_bytes)
                body += piece
                self._hold(len(piece))
        except (TimeoutError, web.RequestPayloadError):
            raise Refusal(400, "The body did not arrive whole. Send it again.") from None
        return body

    async def reply(self, body: bytes) -> web.StreamResponse:
        if len(body) <= _SMALL_BYTES:
            return web.Response(body=body, content_type=JSON)
        self._hold(len(body))
        response = web.StreamResponse(headers={hdrs.CONTENT_TYPE: JSON})
        response.content_length = len(body)
        next_deadline = _deadlines()
        try:
            await response.prepare(self._request)
            for start in range(0, len(body), _PIECE_BYTES):
                async with asyncio.timeout_at(next_deadline()):
                    await response.write(body[start : start + _PIECE_BYTES])
            async with asyncio.timeout_at(next_deadline()):
                await response.write_eof()
        except (TimeoutError, ConnectionError):
            if self._request.transport:
                self._request.transport.abort()
        return response

    def _check_size(self, size: int, most_bytes: int) -> None:
        if size > most_bytes:
            limit = log.size(most_bytes)
            raise Refusal(413, f"The body is larger than limits.record_bytes, {limit}.")
        of_others = self._all.held_bytes - self.held_bytes
        if of_others >= (_MOST_BYTES if size <= _SMALL_BYTES else _MOST_BYTES_FOR_LARGE):
            raise Refusal(429, "Too many large calls are under way. Try again shortly.")

    def _hold(self, count: int) -> None:
        self.held_bytes += count
        self._all.held_bytes += count


class Transfers:
    def __init__(self) -> None:
        self.held_bytes = 0  # Of requests and replies, from their first byte to their last.

    @contextlib.contextmanager
    def of(self, request: web.BaseRequest) -> Iterator[Transfer]:
        transfer = Transfer(request, self)
        try:
            yield transfer
        finally:
            self.held_bytes -= transfer.held_bytes


def _deadlines() -> Callable[[], float]:
    """Returns a function that gives the time by which a transfer's next piece must be through."""
    now = asyncio.get_running_loop().time
    end = now() + TRANSFER_SECONDS
    return lambda: min(end, now() + _STALL_SECONDS)
