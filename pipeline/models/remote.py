"""A server with OpenAI's API: its address and key, its model, and what its statuses mean."""

import contextlib
import email.utils
import json
import math
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from pipeline.core.errors import CannotFinish, RetryLater, UsageError
from pipeline.protocol.orders import Revisions

KEY_VARIABLE, KEY_CREDENTIAL = "OPENAI_API_KEY", "api-key"
_NO_CREDIT = re.compile(r"(?i)insufficient.(quota|credit|balance|funds)|billing_|credit balance")
_LISTING_SECONDS = 20
_SHOWN_CHARACTERS = 500


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class Endpoint:
    def __init__(self, url: str) -> None:
        try:
            self._url = parts = urlsplit(url)
            is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound or "@" in parts.netloc:
            raise UsageError(
                "The option url must be like http://localhost:8000/v1, with no password in it. "
                f"The key is {KEY_VARIABLE}."
            )
        self._path = parts.path.rstrip("/").removesuffix("/chat/completions")
        self.name = f"{parts.scheme}://{parts.netloc}{self._path}"
        self._key = _key()
        self.headers = {"Content-Type": "application/json"}
        if self._key:
            self.headers["Authorization"] = f"Bearer {self._key}"

    def url_of(self, route: str) -> str:
        return f"{self.name}/{route}" + (f"?{self._url.query}" if self._url.query else "")

    def model(self, named: str) -> str:
        """The named one, or else the server's only one. Either way the server must be up."""
        reply = self._list_models()
        if named and reply.status != 401:
            return named
        if reply.status != 404:
            self.raise_unless_served(reply)
        try:
            names = [str(each["id"]) for each in json.loads(reply.body)["data"]]
        except (ValueError, LookupError, TypeError):
            raise CannotFinish(
                f"{self.name} lists no models. Check the option url, which usually ends in /v1, "
                "or name one with --option model=NAME."
            ) from None
        if len(names) != 1:
            choices = ", ".join(names[:30]) or "none"
            raise UsageError(f"Name a model with --option model=NAME. {self.name} has: {choices}.")
        return names[0]

    def raise_unless_served(self, reply: Response) -> None:
        """For the statuses that are no record's fault."""
        status = reply.status
        if status == 200:
            return
        answered = f"{self.name} answered {status}" if status else self.name
        said = f"{answered}: {self.said(reply)}"
        self.raise_if_out_of_credit(reply)
        if status in (0, 408, 409, 429) or status >= 500:
            raise RetryLater(_retry_after(reply.headers)).because(said.rstrip("."))
        if status in (401, 403):
            remedy = f"Check {KEY_VARIABLE}, or the systemd credential {KEY_CREDENTIAL}."
        elif status in (400, 422):
            remedy = "It refuses any prompt, so check model, schema, max_tokens and temperature."
        else:
            remedy = "Check the options url and model. A redirect is never followed."
        raise CannotFinish(f"{said} {remedy}")

    def raise_if_out_of_credit(self, reply: Response) -> None:
        said = self.said(reply)
        if reply.status == 402 or (reply.status in (400, 403, 429) and _NO_CREDIT.search(said)):
            raise CannotFinish(
                f"{self.name} answered {reply.status}: {said} Add credit, and run again to resume."
            )

    def said(self, reply: Response) -> str:
        """The server's own words, without the key, which some of them repeat."""
        text = reply.body.decode(errors="replace")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            error = json.loads(text)["error"]
            kind = error.get("code") or error.get("type") if isinstance(error, dict) else None
            text = error if isinstance(error, str) else str(error["message"])
            text += f" ({kind})" if isinstance(kind, str) else ""
        text = text.replace(self._key, "***") if self._key else text
        return " ".join(text.split())[:_SHOWN_CHARACTERS].rstrip(".") + "."

    def _list_models(self) -> Response:
        import http.client  # It uses no proxy and follows no redirect, so only `url` is contacted.

        is_secure = self._url.scheme == "https"
        kind = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        target = self.url_of("models").removeprefix(f"{self._url.scheme}://{self._url.netloc}")
        try:
            with contextlib.closing(kind(self._url.netloc, timeout=_LISTING_SECONDS)) as connection:
                connection.request("GET", target, headers=self.headers)
                response = connection.getresponse()
                headers = {name.lower(): value for name, value in response.getheaders()}
                return Response(response.status, headers, response.read())
        except (OSError, http.client.HTTPException) as error:
            why = getattr(error, "strerror", None) or error
            raise CannotFinish(
                f"Nothing answers at {self.name}: {why}. Start the server, or check the option url."
            ) from None


def served_revisions(url: str, named: str, stored: str) -> Revisions:
    """The model's name stands for its revision. A run with nothing to do needs no server."""
    try:
        chosen = named or Endpoint(url).model("")
    except CannotFinish:
        if not stored:
            raise
        chosen = stored
    return Revisions(chosen, chosen, chosen)


def _key() -> str:
    key = os.environ.get(KEY_VARIABLE, "")
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    if not key and folder and (file := Path(folder, KEY_CREDENTIAL)).exists():
        key = file.read_text(encoding="utf-8-sig")
    if not (key := key.strip()).isascii() or not key.isprintable():
        raise UsageError(f"The key in {KEY_VARIABLE} has characters that no key has.")
    return key


def _retry_after(headers: Mapping[str, str]) -> float | None:
    given, seconds = headers.get("retry-after", ""), math.nan
    with contextlib.suppress(ValueError):
        if milliseconds := headers.get("retry-after-ms"):
            seconds = float(milliseconds) / 1000
        elif given[:1].isalpha():
            seconds = email.utils.parsedate_to_datetime(given).timestamp() - time.time()
        else:
            seconds = float(given)
    return max(0.0, seconds) if math.isfinite(seconds) else None
