"""Calls a chat server, and tells whose fault each of its errors is."""

import asyncio
import re
from collections import Counter
from typing import Any

import aiohttp
import msgspec

from pipeline.core.errors import BadRecord, CannotFinish, RetryLater
from pipeline.models.remote import Endpoint, Response

_TOO_LONG = re.compile(r"(?i)context.(length|size|window)|too (long|large)|maximum.*tokens")
_FILTERED = re.compile(r"(?i)content.(filter|policy|management)|invalid_prompt")
_SERVER_ERRORS = 0, 500  # With 0, the connection broke.
_SERVER_ERRORS_OF_A_RECORD = 5
_CONNECT_SECONDS = 30
_MOST_REPLY_BYTES = 2**24
_HARMLESS = b'[{"role":"user","content":"Say OK."}]'


class Chat:
    """`settings` are the request's fields, apart from its messages."""

    def __init__(self, endpoint: Endpoint, settings: dict[str, Any]) -> None:
        self._endpoint, self._settings = endpoint, settings
        self._session: aiohttp.ClientSession | None = None
        self._has_answered = self._has_completed = False
        self._posting = 0
        self._probing = asyncio.Lock()
        self._server_errors: Counter[bytes] = Counter()
        self.tokens: Counter[str] = Counter()

    async def close(self) -> None:
        session, self._session, self._probing = self._session, None, asyncio.Lock()
        if session:
            await session.close()

    async def answer(self, messages: bytes) -> str:
        reply = await self._post(messages)
        if reply.status in _SERVER_ERRORS:
            reply = await self._after_server_error(messages, reply)
        self._server_errors.pop(messages, None)
        if reply.status in (400, 413, 422):
            await self._after_bad_request(reply)
        self._endpoint.raise_unless_served(reply)
        return self._text_in(reply)

    async def _post(self, messages: bytes) -> Response:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                headers=self._endpoint.headers,
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        settings, url = self._settings, self._endpoint.url_of("chat/completions")
        body = msgspec.json.encode({**settings, "messages": msgspec.Raw(messages)})
        self._posting += 1
        try:
            async with self._session.post(url, data=body, allow_redirects=False) as response:
                if (response.content_length or 0) > _MOST_REPLY_BYTES:
                    raise BadRecord("The answer is larger than a document may be.")
                reply = Response(response.status, response.headers, await response.read())
        except aiohttp.ClientConnectorError as error:
            raise RetryLater().because(f"{self._endpoint.name}: {error.strerror}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            return Response(0, {}, (str(error) or "it did not answer").encode())
        finally:
            self._posting -= 1
        if reply.status == 400 and "max_tokens" in settings and b"max_completion" in reply.body:
            # OpenAI's newer models insist on this name, which other servers do not know.
            renamed = {"max_tokens": "max_completion_tokens"}
            self._settings = {renamed.get(name, name): each for name, each in settings.items()}
            return await self._post(messages)
        self._has_answered |= reply.status == 200
        return reply

    async def _after_server_error(self, messages: bytes, reply: Response) -> Response:
        """Such an error is waited out, unless the server keeps failing on this prompt alone."""
        self._server_errors[messages] += 1
        is_suspect = self._server_errors[messages] % _SERVER_ERRORS_OF_A_RECORD == 0
        if not is_suspect or (await self._post(_HARMLESS)).status != 200:
            self._endpoint.raise_unless_served(reply)
        if (again := await self._post(messages)).status in _SERVER_ERRORS:
            del self._server_errors[messages]
            raise BadRecord(f"The server fails on this prompt: {self._endpoint.said(again)}")
        return again

    async def _after_bad_request(self, reply: Response) -> None:
        self._endpoint.raise_if_out_of_credit(reply)
        async with self._probing:  # Any call that passes shows that the options are right.
            while self._posting and not self._has_answered:
                await asyncio.sleep(0.05)
            if not self._has_answered and (probe := await self._post(_HARMLESS)).status != 200:
                self._endpoint.raise_unless_served(probe)
        said = self._endpoint.said(reply)
        if reply.status == 413 or _TOO_LONG.search(said):
            raise BadRecord(f"The prompt is too long for the model: {said}")
        if _FILTERED.search(said):
            raise BadRecord(f"The server's content filter refused the prompt: {said}")
        raise BadRecord(f"The server refused the prompt: {said}")

    def _text_in(self, reply: Response) -> str:
        try:
            completion = msgspec.json.decode(reply.body, type=_Completion)
            choice = completion.choices[0]
        except (msgspec.DecodeError, IndexError):
            said = self._endpoint.said(reply)
            if b'"error"' in reply.body[:100]:  # Some proxies pass an error on with status 200.
                raise BadRecord(f"The server gave an error in place of an answer: {said}") from None
            if self._has_completed or b'"choices"' in reply.body:
                raise BadRecord(f"The server's answer cannot be read: {said}") from None
            raise CannotFinish(
                f"{self._endpoint.name} does not answer as OpenAI's chat API does: {said} "
                "Check the option url."
            ) from None
        self._has_completed = True
        if usage := completion.usage:
            self.tokens.update(input=usage.prompt_tokens or 0, output=usage.completion_tokens or 0)
        if choice.finish_reason == "length":
            raise BadRecord("The answer was cut off. Raise max_tokens, or shorten the prompt.")
        if choice.finish_reason == "content_filter":
            raise BadRecord("The server's content filter stopped the answer.")
        if choice.message.refusal:
            raise BadRecord(f"The model refused: {choice.message.refusal[:500]}")
        if not (choice.message.content or "").strip():
            raise BadRecord("The answer is empty.")
        return choice.message.content or ""


class _Message(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None


class _Alternative(msgspec.Struct):
    message: _Message = msgspec.field(default_factory=_Message)
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(msgspec.Struct):
    choices: list[_Alternative]
    usage: _Usage | None = None
