"""The job's own `write`. Its progress is kept in a collection beside the results."""

from typing import Any

from pipeline.definition.shipping import pickled
from pipeline.mongo.bulk import Bulk
from pipeline.mongo.documents import FINGERPRINT, MODEL_INPUT, Part, mark_path, part_id
from pipeline.records.chunk import Chunk, is_dropped
from pipeline.workers.sinks.base import Sink, check_is_dict
from pipeline.workers.sinks.merge import refuse_parts


class Hook(Sink):
    def encode(
        self, result: Any, key: Any, fingerprint: bytes, part: Part | None, digest: bytes = b""
    ) -> bytes:
        if self.info.writes_raw:
            return pickled(result)
        if self.info.merge:
            refuse_parts(part)
        check_is_dict(result)
        key = part_id(key, part[0]) if part else key
        return pickled({**self.encoder.storable(result), "_id": key})

    def write(self, bulk: Bulk, chunk: Chunk) -> dict[int, str]:
        """Notes the progress, after the hook has returned for these records."""
        path = mark_path(self.info.name)
        statements: list[dict[str, Any]] = []
        records = zip(chunk.keys, chunk.fingerprints, chunk.values, strict=True)
        for index, (key, fingerprint, value) in enumerate(records):
            query = {"_id": {"$eq": key}}
            if is_dropped(value):
                statements.append({"q": query, "u": {"$unset": {path: ""}}})
            else:
                mark = {**self.mark, FINGERPRINT: fingerprint}
                mark |= {MODEL_INPUT: chunk.digests[index]} if chunk.digests else {}
                statements.append({"q": query, "u": {"$set": {path: mark}}, "upsert": True})
        bulk.update(statements)
        return {}


def remove_progress(bulk: Bulk, job: str, ids: list[Any]) -> None:
    """Removes only the job's marks. What its hook has written stays."""
    change = {"$unset": {mark_path(job): ""}}
    bulk.update([{"q": {"_id": {"$eq": each}}, "u": change} for each in ids])
