"""The default write: bulk, durable, and the same however often it is repeated."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

from bson.raw_bson import RawBSONDocument
from pymongo import DeleteOne, ReplaceOne, UpdateOne
from pymongo.errors import BulkWriteError, DocumentTooLarge, OperationFailure

from pipeline.definition.spec import JobInfo
from pipeline.mongo.client import Db, as_fatal, brief, is_outage
from pipeline.mongo.documents import (
    BOOKKEEPING,
    FINGERPRINT,
    FORMAT,
    MERGED_FIELDS,
    PART_COUNT,
    VERSION,
    part_id,
)
from pipeline.mongo.insert import insert
from pipeline.mongo.orphan_writes import outlast_writes
from pipeline.mongo.progress import marks_collection
from pipeline.policy.blame import split
from pipeline.records.chunk import Chunk, Parts, Stored
from pipeline.records.identity import comparable
from pipeline.records.plain import all_are

Refusals = dict[int, dict[str, Any]]  # The server's errors, by position.
_Write = tuple[int, Any, bytes]  # The record's index in its chunk, an _id, and the document.

_DUPLICATE_KEY = 11000
_NOTHING = Stored()


class Writer:
    """`patiently` runs a call until no outage interrupts it."""

    def __init__(self, db: Db, info: JobInfo, patiently: Callable[[Callable[[], Any]], Any]):
        self._collection = marks_collection(db, info)
        self._info = info
        self._patiently = patiently
        self._mark = f"{BOOKKEEPING}.{info.name}"
        self._made_by_job = {
            f"{self._mark}.{VERSION}": {"$lte": FORMAT},
            f"{self._mark}.{MERGED_FIELDS}": {"$exists": False},
        }

    def write(self, chunk: Chunk) -> dict[int, str]:
        """Store a chunk. Returns what went wrong, by the record's index."""
        return self._merge(chunk) if self._info.merge else self._replace(chunk)

    def mark_done(self, chunk: Chunk) -> None:
        """Record the progress of a custom write."""
        operations = [
            UpdateOne({"_id": {"$eq": key}}, {"$unset": {self._mark: ""}})
            if _dropped(value)
            else UpdateOne(
                {"_id": {"$eq": key}},
                {"$set": {self._mark: {VERSION: FORMAT, FINGERPRINT: fingerprint}}},
                upsert=True,
            )
            for key, fingerprint, value in zip(chunk.keys, chunk.prints, chunk.values, strict=True)
        ]
        self._must(operations)

    def _replace(self, chunk: Chunk) -> dict[int, str]:
        if all_are(chunk.values, bytes) and not any(chunk.stored):
            return self._put(list(zip(count(), chunk.keys, chunk.values)), [])
        new: list[_Write] = []
        known: list[_Write] = []
        several: list[int] = []
        for index, (key, stored, value) in enumerate(
            zip(chunk.keys, chunk.stored, chunk.values, strict=True)
        ):
            if type(value) is bytes:
                (known if stored and stored.whole else new).append((index, key, value))
            else:
                before = set(stored.parts if stored else ())
                for number, part in enumerate(value):
                    (known if number in before else new).append((index, part_id(key, number), part))
            if type(value) is not bytes or (stored and stored.parts):
                several.append(index)
        # A record of several documents can fail halfway, and must then get its old ones back.
        at_stake = [
            each for index in several for each in _old_ids(chunk, index) if chunk.values[index]
        ]
        backups = {comparable(each["_id"]): each for each in self._fetch(at_stake, None)}
        errors = self._put(new, known)

        cleanup: list[Any] = []
        for index in several:
            fresh = {comparable(each): each for each in _new_ids(chunk, index)}
            if index not in errors:
                surplus = (each for each in _old_ids(chunk, index) if comparable(each) not in fresh)
                cleanup += [DeleteOne(self._own(each)) for each in surplus]
                continue
            old = self._earlier(chunk, index, backups)
            cleanup += [
                ReplaceOne(self._own(each), old[identity])
                if identity in old
                else DeleteOne(self._own(each))
                for identity, each in fresh.items()
            ]
        if not errors.keys().isdisjoint(several):
            self._patiently(lambda: outlast_writes(self._collection))
        self._must(cleanup)
        return errors

    def _earlier(self, chunk: Chunk, index: int, backups: dict[Any, Any]) -> dict[Any, Any]:
        """A record's backups, less the parts that an interrupted try at this same result left."""
        identities = map(comparable, _old_ids(chunk, index))
        old = {each: backups[each] for each in identities if each in backups}
        marks = {
            each: document.get(BOOKKEEPING, {}).get(self._info.name, {})
            for each, document in old.items()
        }
        same = [each for each in old if marks[each].get(FINGERPRINT) == chunk.prints[index]]
        unfinished = {each for each in same if marks[each].get(PART_COUNT, 1) > len(same)}
        return {each: document for each, document in old.items() if each not in unfinished}

    def _put(self, new: list[_Write], known: list[_Write]) -> dict[int, str]:
        # Inserting is several times as fast as upserting. An _id that turns out to exist is a
        # replay's or a stranger's, and the guarded upsert tells them apart.
        errors = {}
        documents = [data for _, _, data in new]
        for position, refusal in self._bulk(documents, partial(insert, self._collection)).items():
            if refusal.get("code") == _DUPLICATE_KEY:
                known.append(new[position])
            else:
                errors[new[position][0]] = self._explained(refusal)
        upserts: list[Any] = [
            ReplaceOne(self._own(key), RawBSONDocument(data), upsert=True) for _, key, data in known
        ]
        for position, refusal in self._bulk(upserts, self._send).items():
            errors[known[position][0]] = self._explained(refusal)
        return errors

    def _merge(self, chunk: Chunk) -> dict[int, str]:
        upsert = self._info.merge == "upsert"
        operations, owners, leftovers = [], [], []
        for index, (key, stored, value) in enumerate(
            zip(chunk.keys, chunk.stored, chunk.values, strict=True)
        ):
            match = {"_id": {"$eq": key}}
            if not _dropped(value):
                operations.append(UpdateOne(match, RawBSONDocument(value), upsert=upsert))
                owners.append(index)
            elif stored and stored.whole:
                unset = dict.fromkeys((*stored.fields, self._mark), "")
                operations.append(UpdateOne(match, {"$unset": unset}))
                owners.append(index)
                leftovers.append(
                    UpdateOne({**match, BOOKKEEPING: {}}, {"$unset": {BOOKKEEPING: ""}})
                )
        matched: list[int] = []
        refusals = self._bulk(operations, lambda some: matched.append(self._send(some)))
        self._must(leftovers)
        errors = {owners[position]: self._explained(each) for position, each in refusals.items()}
        if not upsert and sum(matched) < len(operations):
            wanted = [index for index in owners if not _dropped(chunk.values[index])]
            found = self._fetch([chunk.keys[index] for index in wanted], [self._mark])
            merged = {comparable(each["_id"]) for each in found if each.get(BOOKKEEPING)}
            for index in wanted:
                if index not in errors and comparable(chunk.keys[index]) not in merged:
                    errors[index] = (
                        f"{self._collection.name} has no document with the _id "
                        f"{chunk.keys[index]!r} to merge into. Check the key and its type, "
                        'or set merge = "upsert" to create it.'
                    )
        return errors

    def _own(self, key: Any) -> dict[str, Any]:
        return {"_id": {"$eq": key}, **self._made_by_job}

    def _send(self, operations: Sequence[Any]) -> int:
        return self._collection.bulk_write(list(operations), ordered=False).matched_count

    def _fetch(self, ids: list[Any], fields: list[str] | None) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        for start in range(0, len(ids), 10_000):
            query = {"_id": {"$in": ids[start : start + 10_000]}}
            found += self._patiently(lambda: self._collection.find(query, fields).to_list())  # noqa: B023
        return found

    def _must(self, operations: list[Any]) -> None:
        if refusals := self._bulk(operations, self._send):
            raise OperationFailure(next(iter(refusals.values()))["errmsg"])

    def _bulk(self, operations: Sequence[Any], send: Callable[[Any], Any]) -> Refusals:
        if not operations:
            return {}
        try:
            self._patiently(lambda: send(operations))
        except (OperationFailure, DocumentTooLarge) as error:
            if is_outage(error) or as_fatal(error):
                raise
            if isinstance(error, BulkWriteError):
                if error.details["writeConcernErrors"]:
                    raise
                return {each["index"]: each for each in error.details["writeErrors"]}
            if len(operations) == 1:
                return {0: {"errmsg": brief(error)}}
            # One document, nested too deeply for instance, had the whole command refused.
            first, second = split(operations)
            later = {len(first) + at: each for at, each in self._bulk(second, send).items()}
            return self._bulk(first, send) | later
        return {}

    def _explained(self, refusal: dict[str, Any]) -> str:
        if refusal.get("code") == _DUPLICATE_KEY and " index: _id_ " in refusal["errmsg"]:
            return (
                f"{self._collection.name} already holds a document with this _id that the job "
                f"{self._info.name!r} did not make, and it was left as it is. Set merge = True "
                "to add the result to it, or choose another collection."
            )
        details = f" {refusal['errInfo'].get('details', '')}" if "errInfo" in refusal else ""
        return f"MongoDB refused the result: {refusal['errmsg']}{details}"[:1000]


def _dropped(value: Any) -> bool:
    return type(value) is Parts and not value


def _old_ids(chunk: Chunk, index: int) -> list[Any]:
    key, stored = chunk.keys[index], chunk.stored[index] or _NOTHING
    return [key] * stored.whole + [part_id(key, number) for number in stored.parts]


def _new_ids(chunk: Chunk, index: int) -> list[Any]:
    key, value = chunk.keys[index], chunk.values[index]
    return [key] if type(value) is bytes else [part_id(key, number) for number in range(len(value))]
