"""Finds a stored result by the digest of the input that the model made it from."""

import threading
from collections.abc import Collection, Iterable
from typing import Any

import xxhash
from pymongo.errors import OperationFailure, PyMongoError

from pipeline.core.errors import BadRecord
from pipeline.definition.spec import JobInfo
from pipeline.mongo.client import Db, is_outage
from pipeline.mongo.documents import (
    BOOKKEEPING,
    FINGERPRINT,
    MERGED_FIELDS,
    MODEL_INPUT,
    MODEL_OUTPUT,
    added_by,
    mark_path,
    marks_in,
)
from pipeline.mongo.values import BsonEncoder
from pipeline.records.identity import OUT_OF_DATE

Document = dict[str, Any]

_INDEX_SECONDS = 20  # An index that takes longer is built meanwhile, and used once it is there.
_DIGESTS_A_QUERY = 4096


def input_path(job: str) -> str:
    """It is also the name of the index on it."""
    return f"{mark_path(job)}.{MODEL_INPUT}"


def model_output(info: JobInfo, result: Any) -> Document:
    """The part of a result that the model made."""
    if info.made_fields:
        return {name: result[name] for name in info.made_fields if name in result}
    return {name: value for name, value in result.items() if name not in ("_id", BOOKKEEPING)}


def output_digest(encoder: BsonEncoder, output: Document) -> bytes:
    return xxhash.xxh3_64_digest(encoder.encode(output))


class StoredResults:
    def __init__(self, info: JobInfo) -> None:
        self._info, self._path = info, input_path(info.name)
        self._encoder = BsonEncoder(info.vectors)
        self._indexing: threading.Thread | None = None
        self.projection = [BOOKKEEPING, *info.made_fields] if info.made_fields else None
        self.index_refusal = ""

    def outputs_in(self, documents: Iterable[Document]) -> dict[bytes, Document]:
        """By their inputs' digests. One that someone has since edited is left out."""
        outputs = {}
        for document in documents:
            marks = marks_in(document)
            mark = marks.pop(self._info.name, {})
            if MODEL_OUTPUT not in mark or MODEL_INPUT not in mark:
                continue
            if MERGED_FIELDS in mark:
                names = [name for name in mark[MERGED_FIELDS] if name in document]
            else:
                merged_by_others = set().union(*map(added_by, marks.values()))
                names = [name for name in document if name not in merged_by_others]
            output = model_output(self._info, {name: document[name] for name in names})
            if mark.get(FINGERPRINT) != OUT_OF_DATE and self._is_intact(output, mark):
                outputs[mark[MODEL_INPUT]] = output
        return outputs

    def find(self, db: Db, digests: Collection[bytes]) -> dict[bytes, Document]:
        """Finds nothing for as long as there is no index."""
        collection, ordered = db[self._info.collection], list(digests)
        found: list[Document] = []
        try:
            for start in range(0, len(ordered), _DIGESTS_A_QUERY):
                found += self._one_for_each(collection, ordered[start : start + _DIGESTS_A_QUERY])
        except OperationFailure as error:
            if is_outage(error):
                raise
            return self.find(db, digests) if self._make_index(collection) else {}
        return self.outputs_in(found)

    def _one_for_each(self, collection: Any, digests: list[bytes]) -> list[Document]:
        # The server skips from one value of the index to the next, however often each repeats.
        stages: list[Document] = [
            {"$match": {self._path: {"$in": digests}}},
            {"$sort": {self._path: 1}},
            {"$group": {"_id": f"${self._path}", "first": {"$first": "$$ROOT"}}},
            {"$replaceWith": "$first"},
        ]
        if self.projection:
            stages.append({"$project": dict.fromkeys(self.projection, 1)})
        return list(collection.aggregate(stages, hint=self._path, batchSize=len(digests)))

    def _make_index(self, collection: Any) -> bool:
        """Returns whether it has just been made."""
        if self.index_refusal or (self._indexing and self._indexing.is_alive()):
            return False
        made = threading.Event()

        def make() -> None:
            try:
                if self._path in collection.index_information():
                    return  # It is being built, or the query has failed for another reason.
                collection.create_index(self._path, name=self._path, sparse=True)
                made.set()
            except PyMongoError as error:
                self.index_refusal = "" if is_outage(error) else str(error).partition(", full")[0]

        self._indexing = threading.Thread(target=make, daemon=True)
        self._indexing.start()
        self._indexing.join(_INDEX_SECONDS)
        return made.is_set()

    def _is_intact(self, output: Document, mark: Document) -> bool:
        try:
            return bool(output_digest(self._encoder, output) == mark[MODEL_OUTPUT])
        except BadRecord:
            return False
