"""The default write: makes a document for each result, and touches none that it did not make.

What other jobs have merged into its documents stays, also when its own result goes.
"""

from collections.abc import Iterable
from itertools import count
from typing import Any

from pipeline.core.errors import BadRecord
from pipeline.mongo.bulk import DUPLICATE_KEY, NEW, Bulk, explained
from pipeline.mongo.documents import (
    BOOKKEEPING,
    FINGERPRINT,
    FORMAT,
    MERGED_FIELDS,
    NO_RESULT,
    PART_COUNT,
    VERSION,
    Part,
    mark_path,
    marks_in,
    part_id,
    stored_ids,
)
from pipeline.mongo.orphan_writes import outlast_writes
from pipeline.mongo.reading import encoded
from pipeline.records.chunk import Chunk
from pipeline.records.identity import comparable
from pipeline.records.plain import all_are
from pipeline.workers.sinks.base import Sink, check_is_dict, check_names, have_sound_names

_Write = tuple[int, Any, bytes]  # The record's index in its chunk, an _id, and the document.

# Aggregation expressions. _REPLACEMENT is NEW, together with whatever other jobs have merged in.
_MARKS = {"$objectToArray": f"${BOOKKEEPING}"}
_IS_UNSHARED = {"$eq": [{"$size": _MARKS}, 1]}
_MERGED_NAMES = {
    "$reduce": {
        "input": _MARKS,
        "initialValue": [],
        "in": {"$concatArrays": ["$$value", {"$ifNull": [f"$$this.v.{MERGED_FIELDS}", []]}]},
    }
}
_MERGED = {
    "$filter": {
        "input": {"$objectToArray": "$$ROOT"},
        "as": "field",
        "cond": {"$in": ["$$field.k", _MERGED_NAMES]},
    }
}
_ALL_MARKS = {BOOKKEEPING: {"$mergeObjects": [f"${BOOKKEEPING}", f"{NEW}.{BOOKKEEPING}"]}}
_SHARED = {"$mergeObjects": [NEW, {"$arrayToObject": _MERGED}, NEW, _ALL_MARKS]}
_REPLACEMENT = {"$cond": [_IS_UNSHARED, NEW, _SHARED]}


class Replace(Sink):
    def encode(
        self, result: Any, key: Any, fingerprint: bytes, part: Part | None, digest: bytes = b""
    ) -> bytes:
        check_is_dict(result)
        check_names(result, merging=False)
        mark = self.mark | {FINGERPRINT: fingerprint} | self.for_reuse(result, digest)
        if part:
            key, mark[PART_COUNT] = part_id(key, part[0]), part[1]
        return self.encoder.encode({**result, "_id": key, BOOKKEEPING: {self.info.name: mark}})

    def encode_all(
        self,
        results: list[Any],
        keys: Iterable[Any],
        fingerprints: Iterable[bytes],
        digests: list[bytes],
    ) -> list[bytes] | None:
        if not have_sound_names(results, merging=False):
            return None
        name, common = self.info.name, self.mark
        # `_id` is there twice: the server wants it first, and ours must win over the result's.
        documents = [
            {"_id": key, **result, "_id": key, BOOKKEEPING: {name: {**common, FINGERPRINT: own}}}  # noqa: F601
            for result, key, own in zip(results, keys, fingerprints, strict=True)
        ]
        try:
            for document, result, digest in zip(documents, results, digests, strict=False):
                document[BOOKKEEPING][name] |= self.for_reuse(result, digest)
        except BadRecord:
            return None
        return self.encoder.encode_all(documents)

    def write(self, bulk: Bulk, chunk: Chunk) -> dict[int, str]:
        if all_are(chunk.values, bytes) and not any(chunk.stored):
            return self._put(bulk, list(zip(count(), chunk.keys, chunk.values)), [])
        new, known, several = _sorted_out(chunk)
        # A record of several documents can fail halfway, and must then get its old ones back.
        at_stake = [
            each for index in several if chunk.values[index] for each in _old_ids(chunk, index)
        ]
        backups = {comparable(each["_id"]): each for each in bulk.fetch(at_stake)}
        errors = self._put(bulk, new, known)

        surplus, restored = [], []
        for index in several:
            fresh = {comparable(each): each for each in _new_ids(chunk, index)}
            if index in errors:
                old = self._earlier(chunk, index, backups)
                restored += [old[identity] for identity in fresh if identity in old]
                surplus += [each for identity, each in fresh.items() if identity not in old]
            else:
                old_ids = _old_ids(chunk, index)
                surplus += [each for each in old_ids if comparable(each) not in fresh]
        if not errors.keys().isdisjoint(several):
            bulk.with_retries(lambda: outlast_writes(bulk.collection))
        _overwrite(bulk, self.info.name, restored)
        remove_documents(bulk, self.info.name, surplus)
        return errors

    def _put(self, bulk: Bulk, new: list[_Write], known: list[_Write]) -> dict[int, str]:
        errors: dict[int, str] = {}
        known += self._insert(bulk, new, errors)  # A replay or someone else has made these.
        if vanished := self._update(bulk, known, errors):
            taken = self._insert(bulk, vanished, errors)
            for index, _, _ in self._update(bulk, taken, errors):
                errors[index] = (
                    f"{bulk.collection.name} already holds a document with this _id that the job "
                    f"{self.info.name!r} did not make, and it was left as it is. Set merge = True "
                    "to add the result to it, or choose another collection."
                )
        return errors

    def _insert(self, bulk: Bulk, writes: list[_Write], errors: dict[int, str]) -> list[_Write]:
        """Returns the writes whose `_id` is taken."""
        refusals = bulk.insert([data for _, _, data in writes])
        taken = [at for at, each in refusals.items() if each.get("code") == DUPLICATE_KEY]
        # The server names one index only, so it may be both the _id and another unique field.
        doubtful = [writes[at][1] for at in taken if " index: _id_ " not in refusals[at]["errmsg"]]
        absent = set(map(comparable, doubtful))
        absent -= {comparable(each["_id"]) for each in bulk.fetch(doubtful, ["_id"])}
        taken = [at for at in taken if comparable(writes[at][1]) not in absent]
        errors |= {writes[at][0]: explained(refusals[at]) for at in refusals.keys() - set(taken)}
        return [writes[at] for at in taken]

    def _update(self, bulk: Bulk, writes: list[_Write], errors: dict[int, str]) -> list[_Write]:
        """Returns the writes for which this job has no document."""
        keys = [key for _, key, _ in writes]
        documents = [document for _, _, document in writes]
        guard = _made_by(self.info.name)
        matched, refusals = bulk.update_each(keys, documents, guard, _REPLACEMENT)
        errors |= {writes[at][0]: explained(each) for at, each in refusals.items()}
        if matched + len(refusals) >= len(writes):
            return []
        marks = {
            comparable(each["_id"]): marks_in(each).get(self.info.name, {})
            for each in bulk.fetch(keys, [BOOKKEEPING])
        }
        ours = {
            identity
            for identity, mark in marks.items()
            if mark.get(VERSION) == FORMAT and MERGED_FIELDS not in mark
        }
        # A dead writer's insert can land between the update and the fetch.
        late = [each for each in writes if comparable(each[1]) in ours and each[0] not in errors]
        if matched < len(late):
            self._update(bulk, late, errors)
        return [each for each in writes if comparable(each[1]) not in ours]

    def _earlier(self, chunk: Chunk, index: int, backups: dict[Any, Any]) -> dict[Any, Any]:
        """A record's backups, without the parts that an interrupted write of this result left."""
        identities = map(comparable, _old_ids(chunk, index))
        old = {each: backups[each] for each in identities if each in backups}
        marks = {each: marks_in(document).get(self.info.name, {}) for each, document in old.items()}
        same = [each for each in old if marks[each].get(FINGERPRINT) == chunk.fingerprints[index]]
        unfinished = {each for each in same if marks[each].get(PART_COUNT, 1) > len(same)}
        return {each: document for each, document in old.items() if each not in unfinished}


def remove_documents(bulk: Bulk, job: str, ids: list[Any]) -> None:
    """Deletes the job's documents. One that other jobs have merged into keeps only their fields."""
    has_marks = {"$eq": [{"$type": f"${BOOKKEEPING}"}, "object"]}
    bulk.delete(ids, {**_made_by(job), "$expr": {"$cond": [has_marks, _IS_UNSHARED, 0]}})
    marks = {job: {VERSION: FORMAT, FINGERPRINT: NO_RESULT}}
    _overwrite(bulk, job, [{**each, BOOKKEEPING: marks} for each in bulk.fetch(ids, ["_id"])])


def _made_by(job: str) -> dict[str, Any]:
    """The query for the documents that the job made, rather than merged into."""
    path = mark_path(job)
    return {f"{path}.{VERSION}": {"$lte": FORMAT}, f"{path}.{MERGED_FIELDS}": {"$exists": False}}


def _overwrite(bulk: Bulk, job: str, documents: list[dict[str, Any]]) -> None:
    keys = [each["_id"] for each in documents]
    bulk.update_each(keys, list(map(encoded, documents)), _made_by(job), _REPLACEMENT)


def _sorted_out(chunk: Chunk) -> tuple[list[_Write], list[_Write], list[int]]:
    """The writes of new documents, those of known ones, and the records that have or had parts."""
    new: list[_Write] = []
    known: list[_Write] = []
    several: list[int] = []
    for index, key, stored, value in zip(count(), chunk.keys, chunk.stored, chunk.values):
        if type(value) is bytes:
            writes = known if stored and stored.whole else new
            writes.append((index, key, value))
        else:
            before = set(stored.parts if stored else ())
            for number, part in enumerate(value):
                writes = known if number in before else new
                writes.append((index, part_id(key, number), part))
        if type(value) is not bytes or (stored and stored.parts):
            several.append(index)
    return new, known, several


def _old_ids(chunk: Chunk, index: int) -> list[Any]:
    return stored_ids(chunk.keys[index], chunk.stored[index])


def _new_ids(chunk: Chunk, index: int) -> list[Any]:
    key, value = chunk.keys[index], chunk.values[index]
    return [key] if type(value) is bytes else [part_id(key, number) for number in range(len(value))]
