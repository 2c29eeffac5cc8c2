"""`pipeline.connect`: calls a running daemon or sync."""

import contextlib
import http.client
import itertools
import os
import socket
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from pipeline.core.config import Flags, load_settings
from pipeline.core.errors import BadRecord, CannotFinish, RecordError, UsageError
from pipeline.inputs.records import Broken, parse
from pipeline.mongo.extended_json import json_bytes
from pipeline.service.calls.messages import SOCKET
from pipeline.state.folder import short_path

_RECORDS_A_CALL = 256
_BUSY_SECONDS = 30  # For which a service that is full, or still loading, is asked again.
_CONNECT_SECONDS = 10

Answer = dict[str, Any]  # It holds `result` or `error`.


def connect(
    *,
    config: str | os.PathLike[str] | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    url: str | None = None,
    token: str | None = None,
) -> "Service":
    """The service of a state folder, or the one at `url`. Threads and forks may share it."""
    if url and token:
        return Service(url, token)
    settings = load_settings(Flags(config=config, state_dir=state_dir))
    return Service(url or Path(settings.state_dir, SOCKET), token or settings.daemon.token)


class _Local(http.client.HTTPConnection):
    def __init__(self, path: Path) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        with short_path(self._path) as name:
            self.sock.connect(name)


class Service:
    """A call stores nothing, so one that meets a closed connection is simply sent again."""

    def __init__(self, place: str | Path, token: str | None) -> None:
        self._place, self._route = place, "/v1/call"
        self._headers = {"Content-Type": "application/json"}
        self._idle: dict[int, list[http.client.HTTPConnection]] = {}  # By process.
        if isinstance(place, str):
            self._url = urlsplit(place if "://" in place else f"http://{place}")
            if self._url.scheme not in ("http", "https") or "@" in place:
                raise UsageError("url must be like http://HOST:PORT. Give the token apart from it.")
            if not (token and token.isascii() and token.isprintable()):
                raise UsageError("A url needs the service's token: give token, or daemon.token.")
            self._route = self._url.path.rstrip("/") + self._route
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

    def _answers(self, records: Iterable[Any]) -> Iterator[Answer]:
        encoded = map(_encoded, records)
        while some := list(itertools.islice(encoded, _RECORDS_A_CALL)):
            answers = iter(self._ask([each for each in some if isinstance(each, bytes)]))
            yield from (next(answers) if isinstance(each, bytes) else each for each in some)

    def _ask(self, records: list[bytes]) -> list[Answer]:
        deadline, pause = time.monotonic() + _BUSY_SECONDS, 0.02
        while records:
            status, reply = self._post(b'{"records":[%b]}' % b",".join(records))
            if status == 200 and "results" in reply:
                return list(reply["results"])
            message = reply.get("error", {}).get("message", "That is no pipeline service.")
            if status in (400, 413):  # One record may be the cause.
                if not (half := len(records) // 2):
                    return [_failed(message)]
                return self._ask(records[:half]) + self._ask(records[half:])
            if status not in (429, 503) or time.monotonic() > deadline:
                kind = UsageError if status in (401, 404) else CannotFinish
                raise kind(f"{self._place} answered {status}. {message}")
            time.sleep(pause := min(1.0, 2 * pause))
        return []

    def _post(self, body: bytes) -> tuple[int, dict[str, Any]]:
        idle = self._idle.setdefault(os.getpid(), [])
        while True:
            connection = None
            with contextlib.suppress(IndexError):
                connection = idle.pop()
            is_new, connection = connection is None, connection or self._connected()
            try:
                connection.request("POST", self._route, body, self._headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
            except BaseException as error:
                connection.close()
                if not isinstance(error, OSError | http.client.HTTPException):
                    raise
                if is_new:
                    raise CannotFinish(f"{self._place} gave no answer: {error}.") from None
                continue
            idle.append(connection)
            is_json = "json" in response.headers.get("Content-Type", "")
            return response.status, parse(text) if is_json else {}

    def _connected(self) -> http.client.HTTPConnection:
        try:
            if isinstance(self._place, Path):
                connection: http.client.HTTPConnection = _Local(self._place)
            else:
                is_secure = self._url.scheme == "https"
                kind = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
                connection = kind(self._url.netloc, timeout=_CONNECT_SECONDS)
            connection.connect()
        except (OSError, http.client.InvalidURL) as error:
            why = getattr(error, "strerror", None) or error
            raise CannotFinish(
                f"No service answers at {self._place}: {why}. "
                "Start `pipeline daemon` or `pipeline sync`, or name its config, state_dir or url."
            ) from None
        connection.sock.settimeout(None)  # limits.call_seconds bounds the answer.
        return connection


def _encoded(record: Any) -> bytes | Answer:
    if isinstance(record, Broken):
        return _failed(record.error)
    try:
        return json_bytes(record)
    except BadRecord as error:
        return _failed(str(error))


def _failed(message: str) -> Answer:
    return {"error": {"stage": "input", "message": message}}
