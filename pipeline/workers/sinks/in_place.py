"""A merge into the documents that the records came from, while an application writes to them.

It sets only fields that are vacant or its own, and makes no document.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from pipeline.definition.spec import JobInfo
from pipeline.mongo.bulk import Bulk, explained
from pipeline.mongo.documents import BOOKKEEPING, FINGERPRINT, MERGED_FIELDS, mark_path, marks_in
from pipeline.mongo.reading import encoded, projection, take_bookkeeping
from pipeline.protocol.orders import Query
from pipeline.records.chunk import Chunk, Stored
from pipeline.records.identity import comparable, fingerprint, mixed
from pipeline.workers.sinks.merge import KEPT_CHANGING, ROUNDS, Merge, merged

_VACANT = {"$eq": None, "$not": {"$type": "array"}}


class InPlace(Merge):
    def __init__(self, info: JobInfo, query: Query) -> None:
        super().__init__(info)
        self._query = query

    def write(self, bulk: Bulk, chunk: Chunk) -> Mapping[int, str | None]:
        results = self._results(bulk, chunk)
        errors: dict[int, str | None] = {}
        self._leave_out_echoes(bulk, chunk, results)
        for _ in range(ROUNDS):
            doubtful = self._set(bulk, chunk, results, errors)
            if not (results := self._unwritten(bulk, chunk, doubtful, errors)):
                return errors
        return errors | dict.fromkeys(results, KEPT_CHANGING)

    def _leave_out_echoes(self, bulk: Bulk, chunk: Chunk, results: dict[int, Any]) -> None:
        """A field that the job passed through is the application's, which may have changed it."""
        read = {
            index: names
            for index, result in results.items()
            if (names := result.keys() & (chunk.stored[index] or Stored()).read)
        }
        found = bulk.fetch([chunk.keys[index] for index in read], projection(self._query))
        documents = {comparable(each["_id"]): each for each in found}
        for index, names in read.items():
            result, record = results[index], documents.get(comparable(chunk.keys[index]), {})
            take_bookkeeping(record, self.info.name, in_place=True)
            [now] = mixed(self.info.hidden_state, [fingerprint(self.info.salt + encoded(record))])
            has_changed = now != chunk.fingerprints[index]
            for name in names:
                if has_changed or comparable(result[name]) == comparable(record.get(name)):
                    del result[name]

    def _set(
        self, bulk: Bulk, chunk: Chunk, results: dict[int, Any], errors: dict[int, str | None]
    ) -> dict[int, Any]:
        """Returns the results that may not have been written."""
        groups = defaultdict(list)  # By what they set, and what the job had set before.
        for index, result in results.items():
            change = self._change(chunk, index, {"_id": chunk.keys[index]}, result)
            groups[tuple(result), (chunk.stored[index] or Stored()).removable].append(change)
        own, doubtful = f"{mark_path(self.info.name)}.{MERGED_FIELDS}", dict[int, Any]()
        for (names, before), changes in groups.items():
            free = [{"$or": [{name: _VACANT}, {own: name}]} for name in names]
            keys, stale = [each.key for each in changes], sorted(set(before) - set(names))
            matched, refusals = bulk.update_each(
                keys, self._encoded(changes), {"$and": free} if free else {}, merged(stale)
            )
            errors |= {changes[at].record: explained(each) for at, each in refusals.items()}
            if matched + len(refusals) < len(changes):
                doubtful |= {each.record: results[each.record] for each in changes}
        return {index: result for index, result in doubtful.items() if index not in errors}

    def _unwritten(
        self, bulk: Bulk, chunk: Chunk, results: dict[int, Any], errors: dict[int, str | None]
    ) -> dict[int, Any]:
        """Returns those that are to be tried again."""
        names = set().union(*results.values())
        found = bulk.fetch([chunk.keys[index] for index in results], [BOOKKEEPING, *names])
        documents, again = {comparable(each["_id"]): each for each in found}, {}
        for index, result in results.items():
            if (document := documents.get(comparable(chunk.keys[index]))) is None:
                errors[index] = None
                continue
            mark = marks_in(document).get(self.info.name, {})
            foreign = result.keys() - set(mark.get(MERGED_FIELDS, ()))
            if taken := sorted(name for name in foreign if document.get(name) is not None):
                errors[index] = (
                    f"The result would overwrite {taken[0]!r}, a field of the document that this "
                    "job did not set. Store it under another name, or unset that field."
                )
            elif mark.get(FINGERPRINT) != chunk.fingerprints[index]:
                again[index] = result
        return again
