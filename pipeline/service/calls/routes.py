"""What each route makes of a request's body, and of its records' outcomes."""

import base64
import pickle
import struct
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from pipeline.core import log
from pipeline.core.errors import BadRecord
from pipeline.inputs.records import checked
from pipeline.protocol.messages import Failure
from pipeline.protocol.stages import Stage
from pipeline.records.texts import TOKENS, BareText
from pipeline.service.calls.messages import MOST_RECORDS, Outcome, Packed, Terms


class Refusal(Exception):
    """Its body is in OpenAI's form, on every route."""

    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message

    @property
    def body(self) -> bytes:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(self.status)
        error = {"message": self.message, "type": kind, "param": None, "code": code}
        return msgspec.json.encode({"error": error})


class _CallRequest(msgspec.Struct):
    records: list[msgspec.Raw]


class _EmbeddingsRequest(msgspec.Struct):
    input: str | list[msgspec.Raw]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


class Records:
    """`/v1/call`. A record stays the JSON text that it was, until `preprocess`."""

    def __init__(self, body: bytes, terms: Terms) -> None:
        given = _decoded(body, _CallRequest, '{"records": [...]}').records
        _check_count(given)
        self.records: list[Packed | None] = []
        self.failures: dict[int, Outcome] = {}
        for at, raw in enumerate(given):
            try:
                checked(text := str(raw, "utf-8"))
                self.records.append(text)
            except (BadRecord, UnicodeError) as error:
                self.records.append(None)
                self.failures[at] = Failure(at, Stage.INPUT, str(error))

    def reply(self, outcomes: Sequence[Outcome], is_local: bool) -> bytes:
        results = (
            b'{"result":%b}' % each if isinstance(each, bytes) else _error(each, is_local)
            for each in outcomes
        )
        return b'{"results":[%b]}' % b",".join(results)


class Embeddings:
    """`/v1/embeddings`. It answers with the job's model, whichever is asked for."""

    def __init__(self, body: bytes, terms: Terms) -> None:
        if not terms.embeds:
            raise Refusal(404, "This service's job is not embed. Use /v1/call.")
        self._embeds = terms.embeds
        self._request = _decoded(body, _EmbeddingsRequest, '{"input": ["text", ...]}')
        if isinstance(texts := self._request.input, str):
            texts = [texts]
        else:
            _check_count(texts)
            form = "texts: another model's tokens mean nothing here"
            texts = [_decoded(each, str, form) for each in texts]
        if not texts:
            raise Refusal(400, "input is an empty list. Give at least one text.")
        records = (BareText({self._embeds.text: text}) for text in texts)
        self.records: list[Packed | None] = list(map(pickle.dumps, records))
        self.failures: dict[int, Outcome] = {}

    def reply(self, outcomes: Sequence[Outcome], is_local: bool) -> bytes:
        results = [self._result(at, each) for at, each in enumerate(outcomes)]
        data = [
            {"object": "embedding", "index": at, "embedding": self._vector(each[self._embeds.into])}
            for at, each in enumerate(results)
        ]
        tokens = sum(each.get(TOKENS, 0) for each in results)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        reply = {"object": "list", "data": data, "model": self._embeds.model, "usage": usage}
        return msgspec.json.encode(reply)

    def _result(self, at: int, outcome: Outcome) -> dict[str, Any]:
        if isinstance(outcome, Failure):
            message = f"input[{at}] failed in {outcome.stage}: {log.hide_passwords(outcome.error)}"
            raise Refusal(400 if outcome.stage is Stage.PREPROCESS else 500, message)
        result = msgspec.json.decode(outcome)
        vector = result.get(self._embeds.into) if isinstance(result, dict) else None
        if not (isinstance(vector, list) and {float}.issuperset(map(type, vector))):
            raise Refusal(500, f"The job made no vector of input[{at}].")
        return dict(result)

    def _vector(self, vector: list[float]) -> list[float] | str:
        if self._request.dimensions not in (None, len(vector)):
            raise Refusal(400, f"The model gives {len(vector)} dimensions. Leave out dimensions.")
        if self._request.encoding_format != "base64":
            return vector
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _decoded(body: bytes | msgspec.Raw, kind: type, form: str) -> Any:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(400, f"{error}. Send JSON in UTF-8 with {form}.") from None


def _check_count(records: list[Any]) -> None:
    if len(records) > MOST_RECORDS:
        raise Refusal(413, f"A call may have {MOST_RECORDS:,} records. Split it.")


def _error(failure: Failure, is_local: bool) -> bytes:
    error = {"stage": failure.stage.value, "message": log.hide_passwords(failure.error)}
    if is_local and failure.traceback:
        error["traceback"] = log.hide_passwords(failure.traceback)
    return msgspec.json.encode({"error": error})
