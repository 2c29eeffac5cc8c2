"""What each route makes of a request's body, and of its records' outcomes."""

import base64
import functools
import pickle
import struct
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from pipeline.core import log
from pipeline.core.errors import BadRecord
from pipeline.protocol.messages import Failure
from pipeline.protocol.stages import Stage
from pipeline.records.texts import TOKENS, BareText, SearchText
from pipeline.service.calls.messages import MOST_RECORDS, Outcome, Packed, ServiceState
from pipeline.service.calls.refusal import Refusal
from pipeline.service.searches.messages import ToSearch

JSON = "application/json"
MOST_HITS, MOST_SEARCH_BYTES = 1000, 2**20
_SAFE_BYTES = 2**20  # An array this short cannot have so many members that they matter.
_CONTAINER_BYTES, _VALUE_BYTES = 64, 16  # About the least that Python takes for each.
# The cause would tell a stranger which files this host has.
_NO_IMAGE = "The record has no image that can be read. The socket says why."


class _CallRequest(msgspec.Struct):
    records: msgspec.Raw


class _EmbeddingsRequest(msgspec.Struct):
    input: msgspec.Raw
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    input_type: Any = None


class _SearchRequest(msgspec.Struct, forbid_unknown_fields=True):
    query: str
    limit: Annotated[int, msgspec.Meta(ge=1, le=MOST_HITS)] = 10
    where: msgspec.Raw = msgspec.Raw(b"null")
    rerank: bool = False


class Records:
    """`/v1/call`. A record stays JSON text until `preprocess`, whose memory is limited."""

    def __init__(self, body: bytearray, service: ServiceState) -> None:
        form = '{"records": [...]}'
        self._opens_files = service.opens_files
        self.records: list[Packed | None] = []
        self.failures: dict[int, Outcome] = {}
        for at, raw in enumerate(_members(decoded(body, _CallRequest, form).records, form)):
            try:
                self.records.append(_affordable(str(raw, "utf-8"), service.memory_bytes))
            except (UnicodeError, BadRecord) as error:
                self.records.append(None)
                self.failures[at] = Failure(at, Stage.INPUT, str(error))

    def reply(self, outcomes: Sequence[Outcome], is_local: bool) -> bytes:
        results = (
            b'{"result":%b}' % each if isinstance(each, bytes) else self._error(each, is_local)
            for each in outcomes
        )
        return b'{"results":[%b]}' % b",".join(results)

    def _error(self, failure: Failure, is_local: bool) -> bytes:
        error = {"stage": failure.stage.value, "message": log.hide_passwords(failure.error)}
        if is_local and failure.traceback:
            error["traceback"] = log.hide_passwords(failure.traceback)
        if self._opens_files and failure.stage is Stage.PREPROCESS and not is_local:
            error["message"] = _NO_IMAGE
        return msgspec.json.encode({"error": error})


class Embeddings:
    """`/v1/embeddings`. It answers with the job's model, whichever is asked for."""

    def __init__(self, body: bytearray, service: ServiceState) -> None:
        if not service.embeds:
            raise Refusal(404, "This service's job is not embed. Use /v1/call.")
        self._embeds = service.embeds
        form = '{"input": ["text", ...]}'
        self._request = decoded(body, _EmbeddingsRequest, form)
        given = self._request.input
        members = [given] if memoryview(given)[0] == ord('"') else _members(given, form)
        if members and bytes(memoryview(members[0])[:1]) in b"[0123456789":
            raise Refusal(
                400,
                "input holds tokens, and another model's tokens mean nothing here. Send texts. "
                "With LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False.",
            )
        texts = [decoded(each, str, form) for each in members]
        if not texts:
            raise Refusal(400, "input is an empty list. Give at least one text.")
        is_query = self._request.input_type in ("query", "search_query")
        records = (SearchText(x) if is_query else BareText({self._embeds.text: x}) for x in texts)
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
        return _with_vector(outcome, self._embeds.into, f"input[{at}]")

    def _vector(self, vector: list[float]) -> list[float] | str:
        if self._request.dimensions not in (None, len(vector)):
            raise Refusal(400, f"The model gives {len(vector)} dimensions. Leave out dimensions.")
        if self._request.encoding_format != "base64":
            return vector
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


class SearchRequest:
    """`/v1/search`. The job embeds its query as it would a call's record."""

    def __init__(self, body: bytearray, service: ServiceState) -> None:
        assert service.search is not None
        self._field, self._opens_files = service.search.info.vector_field, service.opens_files
        form = '{"query": "text", "limit": 10, "where": {}, "rerank": false}'
        self._request = decoded(body, _SearchRequest, form)
        if not self._request.query.strip():
            raise Refusal(400, "The query must be some text.")
        self.record = pickle.dumps(SearchText(self._request.query))

    def to_search(self, embedded: Outcome, is_local: bool, number: int) -> ToSearch:
        if isinstance(embedded, Failure):
            is_the_querys = embedded.stage is Stage.PREPROCESS
            message = log.hide_passwords(embedded.error)
            if self._opens_files and is_the_querys and not is_local:
                message = _NO_IMAGE
            raise Refusal(400 if is_the_querys else 500, f"Cannot embed the query: {message}")
        vector, asked = _with_vector(embedded, self._field, "the query")[self._field], self._request
        if not any(vector):
            raise Refusal(400, "The model gives the query no usable vector.")
        where = "{}" if bytes(asked.where) == b"null" else str(asked.where, "utf-8", "replace")
        return ToSearch(number, asked.query, vector, asked.limit, where, asked.rerank)


def list_of_models(service: ServiceState) -> bytes:
    model = {"id": service.model, "object": "model", "created": 0, "owned_by": "pipeline"}
    return msgspec.json.encode({"object": "list", "data": [model]})


def _with_vector(outcome: bytes, field: str, of_what: str) -> dict[str, Any]:
    result = msgspec.json.decode(outcome)
    vector = result.get(field) if isinstance(result, dict) else None
    if not (isinstance(vector, list) and {float}.issuperset(map(type, vector))):
        raise Refusal(500, f"The job made no vector of {of_what}.")
    return dict(result)


def decoded(body: bytearray | msgspec.Raw, kind: Any, form: str) -> Any:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(400, f"{error}. Send JSON in UTF-8 with {form}.") from None


def _affordable(record: str, memory_bytes: int) -> str:
    """Finding out by the deaths of workers would hold up every other caller."""
    if len(record) > _SAFE_BYTES:
        containers, values = record.count("[") + record.count("{"), record.count(",")
        if _CONTAINER_BYTES * containers + _VALUE_BYTES * values > memory_bytes // 2:
            raise BadRecord("The record has more values than limits.memory_bytes has room for.")
    return record


def _members(array: msgspec.Raw, form: str) -> list[msgspec.Raw]:
    """A few kilobytes of gzip can hold millions of them, so they are counted as they are read."""
    if len(array) <= _SAFE_BYTES:
        members: list[msgspec.Raw] = decoded(array, list[msgspec.Raw], form)
    else:
        members = list(filter(len, msgspec.structs.astuple(decoded(array, _first_members(), form))))
    if len(members) > MOST_RECORDS:
        raise Refusal(413, f"A call may have {MOST_RECORDS:,} records. Split it.")
    return members


@functools.cache
def _first_members() -> type[msgspec.Struct]:
    """The type of an array of which all is skipped beyond one member too many."""
    fields = [(f"at_{at}", msgspec.Raw, msgspec.Raw()) for at in range(MOST_RECORDS + 1)]
    return msgspec.defstruct("FirstMembers", fields, array_like=True)
