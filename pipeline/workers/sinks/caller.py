"""Results that go back to a caller: as the job made them, or as JSON."""

from collections.abc import Iterable
from typing import Any

from pipeline.definition.shipping import pickled
from pipeline.mongo.documents import Part
from pipeline.mongo.extended_json import result_bytes
from pipeline.workers.sinks.base import Sink


class Caller(Sink):
    def encode(
        self, result: Any, key: Any, fingerprint: bytes, part: Part | None, digest: bytes = b""
    ) -> bytes:
        return pickled(result)

    def column(self, column: Any) -> Iterable[Any]:
        return list(column)


class JsonCaller(Caller):
    def encode(
        self, result: Any, key: Any, fingerprint: bytes, part: Part | None, digest: bytes = b""
    ) -> bytes:
        return result_bytes(result)
