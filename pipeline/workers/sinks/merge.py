"""A merge: sets the result's fields in a document that is someone else's.

It removes only fields that it added itself, which it learns by reading just before it writes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import bson

from pipeline.core.errors import BadRecord
from pipeline.mongo.bulk import DUPLICATE_KEY, NEW, Bulk, explained
from pipeline.mongo.documents import (
    BOOKKEEPING,
    FINGERPRINT,
    FORMER_NULLS,
    KEPT_FIELDS,
    MERGED_FIELDS,
    Part,
    added_by,
    mark_path,
    marks_in,
    removable_by,
)
from pipeline.mongo.sharding import SHARED_ID
from pipeline.records.chunk import Chunk, is_dropped
from pipeline.records.identity import comparable
from pipeline.workers.sinks.base import Sink, check_is_dict, check_names, have_sound_names

ROUNDS = 5  # Another round is needed when a document comes or goes during one.
KEPT_CHANGING = "Its document kept changing while it was merged."


class Merging(NamedTuple):
    record: int  # Its index in the chunk.
    key: Any
    document: dict[str, Any]  # What is to be merged, with this job's mark.


class _Result(dict[str, Any]):
    for_reuse: dict[str, bytes]  # It is of the whole result, before any field is left out.


def refuse_parts(part: Part | None) -> None:
    if part:
        raise BadRecord("Parts cannot merge. Turn merge off, or return one item a record.")


class Merge(Sink):
    def encode(
        self, result: Any, key: Any, fingerprint: bytes, part: Part | None, digest: bytes = b""
    ) -> bytes:
        refuse_parts(part)
        check_is_dict(result)
        check_names(result, merging=True)
        return self.encoder.encode(dict(result))

    def encode_all(
        self,
        results: list[Any],
        keys: Iterable[Any],
        fingerprints: Iterable[bytes],
        digests: list[bytes],
    ) -> list[bytes] | None:
        return self.encoder.encode_all(results) if have_sound_names(results, True) else None

    def write(self, bulk: Bulk, chunk: Chunk) -> Mapping[int, str | None]:
        results, errors = self._results(bulk, chunk)
        for _ in range(ROUNDS):
            if not (results := self._merge(bulk, chunk, results, errors)):
                return errors
        return errors | dict.fromkeys(results, KEPT_CHANGING)

    def _results(self, bulk: Bulk, chunk: Chunk) -> tuple[dict[int, Any], dict[int, str]]:
        """Returns the results to merge, and the errors so far, both by the records' indices.

        It first removes the fields of the records that were dropped.
        """
        kept = [index for index, value in enumerate(chunk.values) if not is_dropped(value)]
        data = b"".join(chunk.values[index] for index in kept)
        decoded = bson.decode_all(data, bulk.collection.codec_options)
        results = dict(zip(kept, map(_Result, decoded), strict=True))
        for index, result in results.items():
            result.pop("_id", None)
            result.pop(BOOKKEEPING, None)
            result.for_reuse = self.for_reuse(result, chunk.digests[index]) if chunk.digests else {}
        dropped = [index for index in range(len(chunk.keys)) if index not in results]
        refused = remove_merged(bulk, self.info.name, [chunk.keys[index] for index in dropped])
        errors = {dropped[at]: error for at, error in refused.items()}
        if bulk.collection.database.client.is_mongos:  # An _id is unique only within its shard.
            found = bulk.fetch([chunk.keys[index] for index in results], ["_id"])
            counts = Counter(comparable(each["_id"]) for each in found)
            errors |= {at: SHARED_ID for at in results if counts[comparable(chunk.keys[at])] > 1}
        return {index: each for index, each in results.items() if index not in errors}, errors

    def _merge(
        self, bulk: Bulk, chunk: Chunk, results: dict[int, Any], errors: dict[int, str]
    ) -> dict[int, Any]:
        """Returns the results that must be tried again."""
        documents = documents_by_key(bulk, chunk, results)
        groups: dict[tuple[str, ...], list[Merging]] = defaultdict(list)  # By what they unset.
        missing = []
        for index, result in results.items():
            document = documents.get(comparable(chunk.keys[index]))
            if document is None:
                missing.append(self._change(chunk, index, {"_id": chunk.keys[index]}, result))
            else:
                stale: Iterable[str] = ()
                if BOOKKEEPING in document:
                    stale = removable_by(self.info.name, marks_in(document)) - result.keys()
                groups[tuple(sorted(stale))].append(self._change(chunk, index, document, result))
        again = self._create(bulk, missing, errors)
        for stale, changes in groups.items():
            self.unset_fields.update(stale)
            keys, encoded = [each.key for each in changes], self._encoded(changes)
            matched, refusals = bulk.update_each(keys, encoded, {}, merged(stale))
            errors |= {changes[at].record: explained(each) for at, each in refusals.items()}
            if matched + len(refusals) < len(changes):
                again += [each.record for each in changes]
        return {index: results[index] for index in again if index not in errors}

    def _change(
        self, chunk: Chunk, index: int, document: dict[str, Any], result: Any, **more: Any
    ) -> Merging:
        there = [name for name in result if name in document]
        added = added_by(marks_in(document).get(self.info.name, {})) if there else ()
        mark = {
            **self.mark,
            FINGERPRINT: chunk.fingerprints[index],
            MERGED_FIELDS: list(result),
            KEPT_FIELDS: [name for name in there if name not in added],
            **result.for_reuse,
            **more,
        }
        key = document["_id"]
        return Merging(index, key, {"_id": key, **result, BOOKKEEPING: {self.info.name: mark}})

    def _create(self, bulk: Bulk, missing: list[Merging], errors: dict[int, str]) -> list[int]:
        """Returns the indices of the records whose documents someone else has just made."""
        if self.info.merge != "upsert":
            for index, key, _ in missing:
                errors[index] = (
                    f"{bulk.collection.name} has no document with the _id {key!r} to merge into. "
                    'Check the key and its type, or set merge = "upsert" to create it.'
                )
            return []
        again = []
        for at, refusal in bulk.insert(self._encoded(missing)).items():
            if refusal.get("code") == DUPLICATE_KEY and " index: _id_ " in refusal["errmsg"]:
                again.append(missing[at].record)
            else:
                errors[missing[at].record] = explained(refusal)
        return again

    def _encoded(self, changes: list[Merging]) -> list[bytes]:
        documents = [each.document for each in changes]
        # If its mark takes a document over the size limit, the server refuses that one.
        return self.encoder.encode_all(documents) or list(map(self.encoder.unchecked, documents))


def documents_by_key(bulk: Bulk, chunk: Chunk, results: dict[int, Any]) -> dict[Any, Any]:
    """Reads the results' documents, with their marks and any fields that the results would set."""
    names = set().union(*results.values())
    found = bulk.fetch([chunk.keys[index] for index in results], [BOOKKEEPING, *names])
    return {comparable(document["_id"]): document for document in found}


def remove_merged(bulk: Bulk, job: str, ids: list[Any]) -> dict[int, str]:
    """Takes the job's fields and mark out of these documents. Returns the errors by position."""
    places = {comparable(id): at for at, id in enumerate(ids)}
    found = [
        document
        for document in bulk.fetch(ids, [BOOKKEEPING])
        if job in marks_in(document) and comparable(document["_id"]) in places
    ]
    refusals = bulk.update_or_refuse([_removal(job, document) for document in found])
    return {
        places[comparable(found[at]["_id"])]: explained(refusal, "to remove its result")
        for at, refusal in refusals.items()
    }


def _removal(job: str, document: dict[str, Any]) -> dict[str, Any]:
    """The statement that leaves the document as it was before the job."""
    path, marks = mark_path(job), marks_in(document)
    fields = removable_by(job, marks)
    nulls = fields.intersection(marks[job].get(FORMER_NULLS, ()))
    has_no_marks = {"$eq": [f"${BOOKKEEPING}", {"$literal": {}}]}
    other_marks = {"$cond": [has_no_marks, "$$REMOVE", f"${BOOKKEEPING}"]}
    stages = [
        {"$unset": [*(fields - nulls), path]},
        {"$set": {**dict.fromkeys(nulls), BOOKKEEPING: other_marks}},
    ]
    return {"q": {"_id": {"$eq": document["_id"]}, path: {"$exists": True}}, "u": stages}


def merged(stale: Sequence[str], nulls: Sequence[str] = ()) -> Any:
    """The expression for a document with NEW merged in.

    The `stale` fields are removed, except that those in `nulls` go back to null.
    """
    old: Any = "$$ROOT"
    if stale:
        staying = {"$not": {"$in": ["$$this.k", [name for name in stale if name not in nulls]]}}
        old = {"$arrayToObject": {"$filter": {"input": {"$objectToArray": old}, "cond": staying}}}
        old = {"$mergeObjects": [old, {name: None for name in stale if name in nulls}]}
    marks = {"$mergeObjects": [f"${BOOKKEEPING}", f"{NEW}.{BOOKKEEPING}"]}
    return {"$mergeObjects": [old, NEW, {BOOKKEEPING: marks}]}
