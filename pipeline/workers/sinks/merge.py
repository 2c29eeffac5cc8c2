"""A merge: sets the result's fields in a document that is someone else's.

It removes only fields that it added itself, which it learns by reading just before it writes.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import bson

from pipeline.core.errors import BadRecord
from pipeline.mongo.bulk import DUPLICATE_KEY, NEW, Bulk, explained
from pipeline.mongo.documents import (
    BOOKKEEPING,
    FINGERPRINT,
    KEPT_FIELDS,
    MERGED_FIELDS,
    Part,
    added_by,
    mark_path,
    marks_in,
    removable_by,
)
from pipeline.records.chunk import Chunk, is_dropped
from pipeline.records.identity import comparable
from pipeline.workers.sinks.base import Sink, check_is_dict, check_names, have_sound_names

ROUNDS = 5  # A further one takes a document that came or went within the last.
KEPT_CHANGING = "Its document kept changing while it was merged."


class Change(NamedTuple):
    record: int  # Its index in the chunk.
    key: Any
    document: dict[str, Any]  # What is to be merged, with this job's mark.


def refuse_parts(part: Part | None) -> None:
    if part:
        raise BadRecord("Parts cannot merge. Turn merge off, or return one item a record.")


class Merge(Sink):
    def encode(self, result: Any, key: Any, fingerprint: bytes, part: Part | None) -> bytes:
        refuse_parts(part)
        check_is_dict(result)
        check_names(result, merging=True)
        return self.encoder.encode(dict(result))

    def encode_all(
        self, results: list[Any], keys: Iterable[Any], fingerprints: Iterable[bytes]
    ) -> list[bytes] | None:
        return self.encoder.encode_all(results) if have_sound_names(results, True) else None

    def write(self, bulk: Bulk, chunk: Chunk) -> Mapping[int, str | None]:
        results = self._results(bulk, chunk)
        errors: dict[int, str] = {}
        for _ in range(ROUNDS):
            if not (results := self._merge(bulk, chunk, results, errors)):
                return errors
        return errors | dict.fromkeys(results, KEPT_CHANGING)

    def _results(self, bulk: Bulk, chunk: Chunk) -> dict[int, Any]:
        """By their records' indices. What the dropped ones had merged is removed."""
        kept = [index for index, value in enumerate(chunk.values) if not is_dropped(value)]
        data = b"".join(chunk.values[index] for index in kept)
        results = dict(zip(kept, bson.decode_all(data, bulk.collection.codec_options), strict=True))
        for result in results.values():
            result.pop("_id", None)
            result.pop(BOOKKEEPING, None)
        self._remove(bulk, [key for at, key in enumerate(chunk.keys) if at not in results])
        return results

    def _merge(
        self, bulk: Bulk, chunk: Chunk, results: dict[int, Any], errors: dict[int, str]
    ) -> dict[int, Any]:
        """Returns the results that must be tried again."""
        names = set().union(*results.values())
        found = bulk.fetch([chunk.keys[index] for index in results], [BOOKKEEPING, *names])
        documents = {comparable(document["_id"]): document for document in found}
        groups: dict[tuple[str, ...], list[Change]] = defaultdict(list)  # By what they unset.
        missing = []
        for index, result in results.items():
            document = documents.get(comparable(chunk.keys[index]))
            if document is None:
                missing.append(self._change(chunk, index, {"_id": chunk.keys[index]}, result))
            else:
                stale = self._removable(document) - result.keys() if len(document) > 1 else ()
                groups[tuple(sorted(stale))].append(self._change(chunk, index, document, result))
        again = self._create(bulk, missing, errors)
        for stale, changes in groups.items():
            keys, encoded = [each.key for each in changes], self._encoded(changes)
            matched, refusals = bulk.update_each(keys, encoded, {}, merged(stale))
            errors |= {changes[at].record: explained(each) for at, each in refusals.items()}
            if matched + len(refusals) < len(changes):
                again += [each.record for each in changes]
        return {index: results[index] for index in again if index not in errors}

    def _change(self, chunk: Chunk, index: int, document: dict[str, Any], result: Any) -> Change:
        there = [name for name in result if name in document]
        added = added_by(marks_in(document).get(self.info.name, {})) if there else ()
        mark = {
            **self.mark,
            FINGERPRINT: chunk.fingerprints[index],
            MERGED_FIELDS: list(result),
            KEPT_FIELDS: [name for name in there if name not in added],
        }
        key = document["_id"]
        return Change(index, key, {"_id": key, **result, BOOKKEEPING: {self.info.name: mark}})

    def _create(self, bulk: Bulk, missing: list[Change], errors: dict[int, str]) -> list[int]:
        """Returns those whose documents someone else has just made."""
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

    def _encoded(self, changes: list[Change]) -> list[bytes]:
        documents = [each.document for each in changes]
        # One that its mark takes over the limit is the server's to refuse.
        return self.encoder.encode_all(documents) or list(map(self.encoder.unchecked, documents))

    def _removable(self, document: dict[str, Any]) -> set[str]:
        return removable_by(self.info.name, marks_in(document))

    def _remove(self, bulk: Bulk, keys: list[Any]) -> None:
        path, statements = mark_path(self.info.name), []
        for document in bulk.fetch(keys, [BOOKKEEPING]):
            if self.info.name in marks_in(document):
                match = {"_id": {"$eq": document["_id"]}}
                unset = dict.fromkeys([*self._removable(document), path], "")
                statements += [
                    {"q": match, "u": {"$unset": unset}},
                    {"q": {**match, BOOKKEEPING: {}}, "u": {"$unset": {BOOKKEEPING: ""}}},
                ]
        bulk.update(statements[::2])
        bulk.update(statements[1::2])


def merged(stale: Sequence[str]) -> Any:
    old: Any = "$$ROOT"
    if stale:
        staying = {"$not": {"$in": ["$$this.k", list(stale)]}}
        old = {"$arrayToObject": {"$filter": {"input": {"$objectToArray": old}, "cond": staying}}}
    marks = {"$mergeObjects": [f"${BOOKKEEPING}", f"{NEW}.{BOOKKEEPING}"]}
    return {"$mergeObjects": [old, NEW, {BOOKKEEPING: marks}]}
