"""A merge into the documents that the records came from, while an application writes to them.

It sets only fields that are vacant or its own, and makes no document.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from pipeline.definition.spec import JobInfo
from pipeline.mongo.bulk import Bulk, explained
from pipeline.mongo.documents import (
    DEPENDENCY_CHAIN,
    FINGERPRINT,
    FORMER_NULLS,
    MERGED_FIELDS,
    mark_path,
    marks_in,
)
from pipeline.mongo.reading import encoded, projection, take_bookkeeping
from pipeline.protocol.orders import Query, Stamp
from pipeline.records.chunk import Chunk, Stored
from pipeline.records.identity import OUT_OF_DATE, comparable, fingerprint, mixed
from pipeline.workers.sinks.merge import KEPT_CHANGING, ROUNDS, Merge, documents_by_key, merged

_VACANT = {"$eq": None, "$not": {"$type": "array"}}
_ABSENT = {"$exists": False}
# A document that has a field name twice is not written, as rebuilding it would lose one value.
_HAS_NO_NAME_TWICE = {
    "$expr": {"$eq": [{"$bsonSize": "$$ROOT"}, {"$bsonSize": {"$mergeObjects": ["$$ROOT", {}]}}]}
}
_NOT_STORED = Stored()


class InPlace(Merge):
    def __init__(self, info: JobInfo, stamp: Stamp, query: Query) -> None:
        super().__init__(info, stamp)
        self._query = query

    def write(self, bulk: Bulk, chunk: Chunk) -> Mapping[int, str | None]:
        results, refused = self._results(bulk, chunk)
        errors: dict[int, str | None] = dict(refused)
        self._leave_out_echoes(bulk, chunk, results)
        for _ in range(ROUNDS):
            doubtful = self._set(bulk, chunk, results, errors)
            if not (results := self._unwritten(bulk, chunk, doubtful, errors)):
                return errors
        return errors | dict.fromkeys(results, f"{KEPT_CHANGING} Or it has a field name twice.")

    def _leave_out_echoes(self, bulk: Bulk, chunk: Chunk, results: dict[int, Any]) -> None:
        """Takes the fields that the job only passed through out of its results.

        Such a field is the application's, which may have changed it since it was read.
        """
        read = {}
        for index, result in results.items():
            stored = chunk.stored[index] or _NOT_STORED
            for name in stored.nulls:
                if name in result and result[name] is None:
                    del result[name]
            if names := result.keys() & stored.read:
                read[index] = names
        found = bulk.fetch([chunk.keys[index] for index in read], projection(self._query))
        documents = {comparable(each["_id"]): each for each in found}
        for index, names in read.items():
            result, record = results[index], documents.get(comparable(chunk.keys[index]), {})
            take_bookkeeping(record, self.info.name, in_place=True)
            [now] = mixed(self.info.hidden_state, [fingerprint(self.info.salt + encoded(record))])
            has_changed = now != chunk.fingerprints[index]
            if has_changed:
                # There is no telling now which fields were passed through, so all that were read
                # are left out. The result must be computed again, even if the record changes back.
                chunk.fingerprints[index] = OUT_OF_DATE
            for name in names:
                if has_changed or comparable(result[name]) == comparable(record.get(name)):
                    del result[name]

    def _set(
        self, bulk: Bulk, chunk: Chunk, results: dict[int, Any], errors: dict[int, str | None]
    ) -> dict[int, Any]:
        """Returns the results that may not have been written."""
        groups = defaultdict(list)  # By what they set, what the job had set, and what was null.
        for index, result in results.items():
            stored = chunk.stored[index] or _NOT_STORED
            nulls = tuple(x for x in stored.nulls if x in result or x in stored.removable)
            more: dict[str, Any] = {}
            if former_nulls := {name: None for name in nulls if name in result}:
                more[FORMER_NULLS] = former_nulls
            if stored.chain:
                more[DEPENDENCY_CHAIN] = list(stored.chain)
            change = self._change(chunk, index, {"_id": chunk.keys[index]}, result, **more)
            groups[tuple(result), stored.removable, nulls].append(change)
        own = f"{mark_path(self.info.name)}.{MERGED_FIELDS}"
        doubtful: dict[int, Any] = {}
        for (names, before, nulls), changes in groups.items():
            free = [
                {"$or": [{name: _VACANT if name in nulls else _ABSENT}, {own: name}]}
                for name in names
            ]
            keys = [each.key for each in changes]
            stale = sorted(set(before) - set(names))
            self.unset_fields.update(stale)
            guard = {"$and": [*free, _HAS_NO_NAME_TWICE]}
            matched, refusals = bulk.update_each(
                keys, self._encoded(changes), guard, merged(stale, nulls)
            )
            errors |= {changes[at].record: explained(each) for at, each in refusals.items()}
            if matched + len(refusals) < len(changes):
                doubtful |= {each.record: results[each.record] for each in changes}
        return {index: result for index, result in doubtful.items() if index not in errors}

    def _unwritten(
        self, bulk: Bulk, chunk: Chunk, results: dict[int, Any], errors: dict[int, str | None]
    ) -> dict[int, Any]:
        """Finds out why results were not written, and returns those that are to be tried again."""
        documents = documents_by_key(bulk, chunk, results)
        again = {}
        for index, result in results.items():
            if (document := documents.get(comparable(chunk.keys[index]))) is None:
                errors[index] = None
                continue
            mark = marks_in(document).get(self.info.name, {})
            foreign = result.keys() - set(mark.get(MERGED_FIELDS, ()))
            if taken := sorted(name for name in foreign if document.get(name) is not None):
                errors[index] = (
                    f"The result would overwrite {taken[0]!r}, a field of the document that this "
                    "job did not set. Store it under another name, or unset that field and run "
                    "`pipeline retry`."
                )
            elif mark.get(FINGERPRINT) != chunk.fingerprints[index]:
                stored = chunk.stored[index] or _NOT_STORED
                # With --fields, the record may not have shown that these fields are null.
                nulls = {*stored.nulls, *foreign.intersection(document)}
                chunk.stored[index] = stored._replace(nulls=tuple(sorted(nulls)))
                again[index] = result
        return again
