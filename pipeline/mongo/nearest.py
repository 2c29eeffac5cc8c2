"""Finds the stored vectors nearest to one, exactly, holding two batches of them at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy

from pipeline.core.errors import UsageError
from pipeline.definition.spec import JobInfo
from pipeline.mongo.client import Db
from pipeline.mongo.documents import (
    BOOKKEEPING,
    MADE_WITH,
    MERGED_FIELDS,
    REVISION,
    is_of_revision,
    mark_path,
    marks_in,
    results_of,
)
from pipeline.mongo.vector_batches import Array, Document, OtherVectors, VectorBatch, cosines
from pipeline.records.identity import comparable

_BATCH_BYTES = 2**20  # Small enough to stay in the CPU's cache while it is decoded and scored.
_FETCHED_AT_ONCE = 200  # Their _ids must fit in one query, and each may take 64 KiB.
_SAMPLE = 8


class Hit(NamedTuple):
    score: float
    id: Any


class StoredVectors:
    """A job's results that match a filter. `nearest` fills in the counts and the sample."""

    def __init__(
        self, db: Db, info: JobInfo, field: str, where: Document, revisions: frozenset[bytes] | None
    ) -> None:
        self._revisions = revisions
        self._codec = db.codec_options.with_options(unicode_decode_error_handler="replace")
        self._collection = db.get_collection(info.collection, self._codec)
        self._info, self.field = info, field
        # A job's own `write` leaves no mark in what it writes.
        self._ours = {} if info.custom_write else results_of(info.name)
        self._query = {"$and": [self._ours, where]}
        self._chance = numpy.random.default_rng(0)
        self._drawn: list[tuple[float, Any]] = []
        self.name = self._collection.full_name
        self.most_ms: int | None = None  # For which MongoDB may work on each query.
        self.compared = self.unusable = self.of_others = 0

    @property
    def unvouched(self) -> list[Any]:
        """A random few `_id`s of the results that do not say what they were made with."""
        return [each for _, each in self._drawn]

    def check(self) -> None:
        """The commonest mistakes show before a model need be loaded."""
        if self._collection.find_one(self._ours, {"_id": 1}) is None:
            raise UsageError(
                f"{self.name} holds no results of the job {self._info.name!r}. Run the job first, "
                "or give search the same --collection, --database, --uri and --state-dir. "
                "Results stored in place are in their source's collection."
            )
        path = f"{mark_path(self._info.name)}.{MADE_WITH}"
        alike: Document = {path: {"$in": [None, self._info.made_with]}}
        if self._revisions:
            known = [each or None for each in self._revisions]
            alike[f"{mark_path(self._info.name)}.{REVISION}"] = {"$in": known}
        found = (
            self._collection.find_one(q, {"_id": 1}) for q in (self._query | alike, self._query)
        )
        if next(found) is None and next(found) is not None:
            raise OtherVectors("their marks say so")
        other = {path: {"$exists": True, "$ne": self._info.made_with}}
        if self._info.custom_write and self._collection["pipeline"].find_one(other):
            raise OtherVectors("their marks say so")

    def nearest(self, vector: Array, limit: int) -> list[Hit]:
        """The best first. Of equals, the one that the server gave first."""
        best, least = list[Hit](), -numpy.inf
        for batch in self._batches(len(vector)):
            self._draw_unvouched(batch)
            scores = cosines(batch.rows, vector)
            usable = numpy.isfinite(scores)
            self.compared += int(usable.sum())
            self.of_others += batch.of_others
            self.unusable += len(scores) - int(usable.sum()) - batch.of_others
            for at in numpy.flatnonzero(usable & (scores > least)).tolist():
                best.append(Hit(float(scores[at]), batch.document(at)["_id"]))
            if len(best) >= 2 * limit:
                best = _best_of(best, limit)
                least = best[-1].score
        return _best_of(best, limit)

    def fetch(self, ids: list[Any]) -> list[Document | None]:
        """None for one that has gone, or has stopped matching."""
        found = {
            comparable(document["_id"]): document
            for start in range(0, len(ids), _FETCHED_AT_ONCE)
            for document in self._collection.find(
                {"_id": {"$in": ids[start : start + _FETCHED_AT_ONCE]}, **self._query},
                max_time_ms=self.most_ms,
            )
        }
        return [found.get(comparable(each)) for each in ids]

    def matching_ids(self, among: list[Any] | None = None, most_ms: int | None = None) -> list[Any]:
        narrowings: list[Document] = [{}]
        if among is not None:
            starts = range(0, len(among), _FETCHED_AT_ONCE)
            narrowings = [{"_id": {"$in": among[at : at + _FETCHED_AT_ONCE]}} for at in starts]
        cursors = (
            self._collection.find(
                each | self._query,
                {"_id": 1},
                batch_size=2**16,
                max_time_ms=most_ms or self.most_ms,
            )
            for each in narrowings
        )
        return [document["_id"] for cursor in cursors for document in cursor]

    def with_only_vectors(self) -> Iterator[Document]:
        """Those that were made as a query's vector is."""
        fields = {self.field: 1, mark_path(self._info.name): 1}
        documents = self._collection.find(self._query, fields, batch_size=1000)
        return (each for each in documents if not self.is_of_another(each))

    def _batches(self, size: int) -> Iterator[VectorBatch]:
        """The server works on the next batch while we work on this one."""
        count = max(16, _BATCH_BYTES // (4 * size + 128))
        fields = {self.field: 1, BOOKKEEPING: 1}
        cursor: Any = self._collection.find_raw_batches(
            self._query, fields, batch_size=count, max_time_ms=self.most_ms
        )
        with cursor, ThreadPoolExecutor(1) as reader:
            coming = reader.submit(next, cursor, None)
            while (data := coming.result()) is not None:
                coming = reader.submit(next, cursor, None)
                yield VectorBatch(data, self.field, size, self._codec, self.is_of_another)

    def _draw_unvouched(self, batch: VectorBatch) -> None:
        """Each gets a random ticket, and the lowest tickets are kept."""
        tickets = self._chance.random(len(batch.rows)) + list(map(self.is_vouched, batch.kinds))
        for row in tickets.argsort()[:_SAMPLE].tolist():
            if tickets[row] < (self._drawn[-1][0] if len(self._drawn) == _SAMPLE else 1):
                self._drawn.append((tickets[row], batch.document(row)["_id"]))
                self._drawn = sorted(self._drawn, key=lambda each: each[0])[:_SAMPLE]

    def is_of_another(self, document: Document) -> bool:
        """Whether its mark says that it was made otherwise than the query is."""
        mark = marks_in(document).get(self._info.name, {})
        is_alike = mark.get(MADE_WITH) in (None, self._info.made_with)
        return bool(mark) and not (is_alike and is_of_revision(mark, self._revisions))

    def is_vouched(self, document: Document) -> bool:
        """Whether its marks say how its vector was made."""
        marks = marks_in(document)
        digest = marks.pop(self._info.name, {}).get(MADE_WITH)
        # If another job merges into the same field, the vector may be either's.
        shared = any(self.field in each.get(MERGED_FIELDS, ()) for each in marks.values())
        return digest is not None and not shared


def _best_of(hits: list[Hit], limit: int) -> list[Hit]:
    return sorted(hits, key=lambda hit: -hit.score)[:limit]
