"""The job's own `write`. Its progress is kept in a collection beside the results."""

from typing import Any

from pipeline.definition.shipping import pickled
from pipeline.mongo.bulk import Bulk
from pipeline.mongo.documents import FINGERPRINT, Part, mark_path, part_id
from pipeline.records.chunk import Chunk, is_dropped
from pipeline.workers.sinks.base import Sink, check_is_dict
from pipeline.workers.sinks.merge import refuse_parts


class Hook(Sink):
    def encode(self, result: Any, key: Any, fingerprint: bytes, part: Part | None) -> bytes:
        if self.info.writes_raw:
            return pickled(result)
        if self.info.merge:
            refuse_parts(part)
        check_is_dict(result)
        key = part_id(key, part[0]) if part else key
        return pickled({**self.encoder.storable(result), "_id": key})

    def write(self, bulk: Bulk, chunk: Chunk) -> dict[int, str]:
        """Once the hook has returned for these records."""
        path, statements = mark_path(self.info.name), []
        for key, fingerprint, value in zip(
            chunk.keys, chunk.fingerprints, chunk.values, strict=True
        ):
            mark = {**self.mark, FINGERPRINT: fingerprint}
            change = {"$unset": {path: ""}} if is_dropped(value) else {"$set": {path: mark}}
            statements.append({"q": {"_id": {"$eq": key}}, "u": change, "upsert": "$set" in change})
        bulk.update(statements)
        return {}

    def remove(self, bulk: Bulk, ids: list[Any]) -> dict[int, str]:
        """Only the progress: what the hook has made stays."""
        change = {"$unset": {mark_path(self.info.name): ""}}
        bulk.update([{"q": {"_id": {"$eq": each}}, "u": change} for each in ids])
        return {}
