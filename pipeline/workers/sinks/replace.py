"""The default write: makes a document for each result, and touches none that it did not make.

What other jobs have merged into its documents stays, also when its own result goes.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import count
from typing import Any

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
from pipeline.records.chunk import Chunk
from pipeline.records.identity import comparable
from pipeline.records.plain import all_are
from pipeline.workers.sinks.base import Sink, check_is_dict, check_names, have_sound_names

_Write = tuple[int, Any, bytes]  # The record's index in its chunk, an _id, and the document.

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
    def encode(self, result: Any, key: Any, fingerprint: bytes, part: Part | None) -> bytes:
        check_is_dict(result)
        check_names(result, merging=False)
        mark = {**self.mark, FINGERPRINT: fingerprint}
        if part:
            key, mark[PART_COUNT] = part_id(key, part[0]), part[1]
        return self.encoder.encode({**result, "_id": key, BOOKKEEPING: {self.info.name: mark}})

    def encode_all(
        self, results: list[Any], keys: Iterable[Any], fingerprints: Iterable[bytes]
    ) -> list[bytes] | None:
        if not have_sound_names(results, merging=False):
            return None
        name, common = self.info.name, self.mark
        return self.encoder.encode_all(
            [
                # The server wants _id first, and ours must win over the result's.
                {
                    "_id": key,
                    **result,
                    "_id": key,  # noqa: F601
                    BOOKKEEPING: {name: {**common, FINGERPRINT: mark}},
                }
                for result, key, mark in zip(results, keys, fingerprints, strict=True)
            ]
        )

    def write(self, bulk: Bulk, chunk: Chunk) -> dict[int, str]:
        if all_are(chunk.values, bytes) and not any(chunk.stored):
            return self._put(bulk, list(zip(count(), chunk.keys, chunk.values)), [])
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
                surplus += [
                    each for each in _old_ids(chunk, index) if comparable(each) not in fresh
                ]
        if not errors.keys().isdisjoint(several):
            bulk.with_retries(lambda: outlast_writes(bulk.collection))
        self._overwrite(bulk, restored)
        self.remove(bulk, surplus)
        return errors

    @cached_property
    def _made_by_job(self) -> dict[str, Any]:
        path = mark_path(self.info.name)
        return {
            f"{path}.{VERSION}": {"$lte": FORMAT},
            f"{path}.{MERGED_FIELDS}": {"$exists": False},
        }

    def _put(self, bulk: Bulk, new: list[_Write], known: list[_Write]) -> dict[int, str]:
        errors: dict[int, str] = {}
        known += self._insert(bulk, new, errors)  # A replay's, or a stranger's.
        if vanished := self._update(bulk, known, errors):
            for index, _, _ in self._update(bulk, self._insert(bulk, vanished, errors), errors):
                errors[index] = (
                    f"{bulk.collection.name} already holds a document with this _id that the job "
                    f"{self.info.name!r} did not make, and it was left as it is. Set merge = True "
                    "to add the result to it, or choose another collection."
                )
        return errors

    def _insert(self, bulk: Bulk, writes: list[_Write], errors: dict[int, str]) -> list[_Write]:
        """Returns those whose `_id` is taken."""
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
        """Returns those for which there is no document of this job's."""
        keys, documents = [each[1] for each in writes], [each[2] for each in writes]
        matched, refusals = bulk.update_each(keys, documents, self._made_by_job, _REPLACEMENT)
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
        # A dead writer's insert can land between the update and the look.
        late = [each for each in writes if comparable(each[1]) in ours and each[0] not in errors]
        if matched < len(late):
            self._update(bulk, late, errors)
        return [each for each in writes if comparable(each[1]) not in ours]

    def _overwrite(self, bulk: Bulk, documents: list[dict[str, Any]]) -> None:
        keys = [each["_id"] for each in documents]
        encoded = list(map(self.encoder.unchecked, documents))
        bulk.update_each(keys, encoded, self._made_by_job, _REPLACEMENT)

    def remove(self, bulk: Bulk, ids: list[Any]) -> dict[int, str]:
        has_marks = {"$eq": [{"$type": f"${BOOKKEEPING}"}, "object"]}
        bulk.delete(ids, {**self._made_by_job, "$expr": {"$cond": [has_marks, _IS_UNSHARED, 0]}})
        mark = {self.info.name: {VERSION: FORMAT, FINGERPRINT: NO_RESULT}}
        self._overwrite(bulk, [{**each, BOOKKEEPING: mark} for each in bulk.fetch(ids, ["_id"])])
        return {}

    def _earlier(self, chunk: Chunk, index: int, backups: dict[Any, Any]) -> dict[Any, Any]:
        """A record's backups, less the parts that an interrupted try at this same result left."""
        identities = map(comparable, _old_ids(chunk, index))
        old = {each: backups[each] for each in identities if each in backups}
        marks = {each: marks_in(document).get(self.info.name, {}) for each, document in old.items()}
        same = [each for each in old if marks[each].get(FINGERPRINT) == chunk.fingerprints[index]]
        unfinished = {each for each in same if marks[each].get(PART_COUNT, 1) > len(same)}
        return {each: document for each, document in old.items() if each not in unfinished}


def _old_ids(chunk: Chunk, index: int) -> list[Any]:
    return stored_ids(chunk.keys[index], chunk.stored[index])


def _new_ids(chunk: Chunk, index: int) -> list[Any]:
    key, value = chunk.keys[index], chunk.values[index]
    return [key] if type(value) is bytes else [part_id(key, number) for number in range(len(value))]
