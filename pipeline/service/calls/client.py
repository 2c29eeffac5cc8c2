"""`pipeline.connect`: calls a running daemon or sync."""

import contextlib
import http.client
import itertools
import json
import math
import os
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from pipeline.core.config import Flags, load_settings
from pipeline.core.errors import BadQuery, BadRecord, NoAnswer, RecordError, UsageError
from pipeline.core.settings import Settings
from pipeline.inputs.records import Broken, parse
from pipeline.mongo.extended_json import DOLLAR, ESCAPED_DOLLAR, json_bytes
from pipeline.service.calls.messages import SOCKET
from pipeline.state.folder import short_path

_RECORDS_A_CALL = 256
_BUSY_SECONDS = 30  # For which a service that is full, or still loading, is asked again.
_CONNECT_SECONDS = 10
_NEW_CONNECTIONS = 3  # On which a call is sent, if each is closed without an answer.

Answer = dict[str, Any]  # It holds `result` or `error`.


def connect(
    *,
    config: str | os.PathLike[str] | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    url: str | None = None,
    token: str | None = None,
    timeout: float | None = None,
) -> "Service":
    """The service of a state folder, or the one at `url`. Threads and forks may share it.

    A call that has no answer within `timeout` seconds raises `CannotFinish`.
    """
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    if url and token:
        return Service(url, token, timeout)
    return service_of(load_settings(Flags(config=config, state_dir=state_dir)), url, token, timeout)


def service_of(
    settings: Settings, url: str | None, token: str | None = None, timeout: float | None = None
) -> "Service":
    place = url or Path(settings.state_dir, SOCKET)
    return Service(place, token or settings.daemon.token, timeout)


class _Local(http.client.HTTPConnection):
    def __init__(self, path: Path, timeout: float) -> None:
        super().__init__("localhost", timeout=timeout)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        with short_path(self._path) as name:
            self.sock.connect(name)


class Service:
    """A call stores nothing, so one that meets a closed connection is simply sent again."""

    def __init__(self, place: str | Path, token: str | None, timeout: float | None = None) -> None:
        self._place, self._prefix, self._timeout = place, "", timeout or math.inf
        self._headers = {"Content-Type": "application/json"}
        self._idle: dict[int, list[http.client.HTTPConnection]] = {}  # By process.
        if isinstance(place, str):
            self._url = urlsplit(place if "://" in place else f"http://{place}")
            if self._url.scheme not in ("http", "https") or "@" in place:
                raise UsageError("url must be like http://HOST:PORT. Give the token apart from it.")
            if not (token and token.isascii() and token.isprintable()):
                raise UsageError("A url needs the service's token: give token, or daemon.token.")
            self._prefix = self._url.path.rstrip("/")
            self._headers["Authorization"] = f"Bearer {token}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for connection in self._idle.pop(os.getpid(), []):
            connection.close()

    def call(self, record: dict[str, Any]) -> Any:
        """Its result: `None` if it was dropped, a list if it was split. Raises `RecordError`."""
        return next(self.map([record]))

    def map(self, records: Iterable[dict[str, Any]]) -> Iterator[Any]:
        """Each record's result in order. One that fails raises when its turn comes."""
        for index, answer in enumerate(self._answers(records)):
            if error := answer.get("error"):
                stage, message = error["stage"], error["message"]
                raise RecordError(index, stage, message, error.get("traceback", ""))
            yield answer["result"]

    def search(
        self,
        text: str | os.PathLike[str],
        *,
        limit: int = 10,
        where: str | Mapping[str, Any] | None = None,
        rerank: bool = False,
    ) -> list[dict[str, Any]]:
        """The stored results nearest to the text, as `pipeline.search` gives them."""
        query = os.fspath(text) if isinstance(text, os.PathLike) else text
        asked = {"query": query, "limit": limit, "rerank": rerank, "where": None}
        if where is not None:
            from pipeline.mongo.filters import filter_text, parse_filter

            asked["where"] = json.loads(filter_text(parse_filter(where)))
        status, reply = self._request("/v1/search", json.dumps(asked, default=repr).encode())
        if status != 200:
            raise BadQuery(reply["error"]["message"])
        return list(reply["results"])

    def _answers(self, records: Iterable[Any]) -> Iterator[Answer]:
        encoded = map(_encoded, records)
        while some := list(itertools.islice(encoded, _RECORDS_A_CALL)):
            answers = iter(self._ask([each for each in some if isinstance(each, bytes)]))
            yield from (next(answers) if isinstance(each, bytes) else each for each in some)

    def _ask(self, records: list[bytes]) -> list[Answer]:
        if not records:
            return []
        status, reply = self._request("/v1/call", b'{"records":[%b]}' % b",".join(records))
        if status == 200:
            return list(reply["results"])
        if half := len(records) // 2:  # One record may be the cause.
            return self._ask(records[:half]) + self._ask(records[half:])
        return [_failed(reply["error"]["message"])]

    def _request(self, route: str, body: bytes) -> tuple[int, dict[str, Any]]:
        """Returns results, or a refusal of this very body. It raises any other refusal."""
        started, pause = time.monotonic(), 0.02
        while True:
            status, reply = self._post(route, body, started + self._timeout)
            if (status == 200 and "results" in reply) or (
                status in (400, 413) and "error" in reply
            ):
                return status, reply
            pause = min(1.0, 2 * pause)
            has_time = time.monotonic() + pause < started + min(_BUSY_SECONDS, self._timeout)
            if status not in (429, 503) or not has_time:
                message = reply.get("error", {}).get("message", "That is no pipeline service.")
                kind = UsageError if status in (401, 404) else NoAnswer
                raise kind(f"{self._place} answered {status}. {message}")
            time.sleep(pause)

    def _post(self, route: str, body: bytes, deadline: float) -> tuple[int, dict[str, Any]]:
        idle, new_connections = self._idle.setdefault(os.getpid(), []), 0
        while True:
            try:
                connection = idle.pop()
            except IndexError:
                connection, new_connections = self._connected(), new_connections + 1
            try:
                response, text = self._exchange(connection, route, body, deadline)
            except BaseException as error:
                connection.close()
                if not isinstance(error, OSError | http.client.HTTPException):
                    raise
                if time.monotonic() >= deadline:
                    raise NoAnswer(
                        f"{self._place} gave no answer in {self._timeout:g} s."
                    ) from None
                if new_connections == _NEW_CONNECTIONS:
                    raise NoAnswer(f"{self._place} gave no answer: {error}.") from None
                continue
            if connection.sock is not None:
                idle.append(connection)
            is_json = "json" in response.headers.get("Content-Type", "")
            return response.status, _parsed(text) if is_json else {}

    def _exchange(
        self, connection: http.client.HTTPConnection, route: str, body: bytes, deadline: float
    ) -> tuple[http.client.HTTPResponse, str]:
        seconds = max(0.001, deadline - time.monotonic())
        connection.sock.settimeout(None if math.isinf(seconds) else seconds)
        # A service that refuses a large body stops reading it, and its answer says why.
        with contextlib.suppress(BrokenPipeError):
            connection.request("POST", self._prefix + route, body, self._headers)
        response = connection.getresponse()
        return response, response.read().decode(errors="replace")

    def _connected(self) -> http.client.HTTPConnection:
        seconds = min(_CONNECT_SECONDS, self._timeout)
        try:
            if isinstance(self._place, Path):
                connection: http.client.HTTPConnection = _Local(self._place, seconds)
            else:
                is_secure = self._url.scheme == "https"
                kind = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
                connection = kind(self._url.netloc, timeout=seconds)
            connection.connect()
        except (OSError, http.client.InvalidURL) as error:
            why = getattr(error, "strerror", None) or error
            raise NoAnswer(
                f"No service answers at {self._place}: {why}. "
                "Start `pipeline daemon` or `pipeline sync`, or name its config, state_dir or url."
            ) from None
        return connection


def _parsed(text: str) -> dict[str, Any]:
    if f'"{ESCAPED_DOLLAR}' not in text:
        return parse(text)
    reply: dict[str, Any] = _with_dollars(parse(text.replace(f'"{ESCAPED_DOLLAR}', f'"{DOLLAR}')))
    return reply


def _with_dollars(value: Any) -> Any:
    if isinstance(value, dict):
        return {name.replace(DOLLAR, "$"): _with_dollars(inner) for name, inner in value.items()}
    return list(map(_with_dollars, value)) if isinstance(value, list) else value


def _encoded(record: Any) -> bytes | Answer:
    if isinstance(record, Broken):
        return _failed(record.error)
    try:
        return json_bytes(record)
    except BadRecord as error:
        return _failed(str(error))


def _failed(message: str) -> Answer:
    return {"error": {"stage": "input", "message": message}}
