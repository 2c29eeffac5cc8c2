"""The stored form of a result: its fields, its `_id`, and our bookkeeping."""

from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.core.errors import BadRecord
from pipeline.definition.shipping import dump_items
from pipeline.definition.spec import JobInfo
from pipeline.mongo.values import Encoder
from pipeline.records.chunk import Stored
from pipeline.records.plain import all_are

FORMAT = 1
BOOKKEEPING = "_pipeline"
# Under _pipeline.<name>. They are in every document, so their names are short.
VERSION, FINGERPRINT, PART_COUNT, MERGED_FIELDS = "v", "fp", "parts", "fields"

Part = tuple[int, int]  # Its number, and how many the record has.


def part_id(key: Any, number: Any) -> dict[str, Any]:
    return {"key": key, "part": number}


class Documents:
    """Prepares results for the write stage: as BSON, or pickled for a custom `write`."""

    def __init__(self, info: JobInfo) -> None:
        self._info = info
        self._custom = info.custom_write
        self._encoder = Encoder(info.vectors)
        self._safe_names: set[Any] = set()

    def prepare(
        self, result: Any, key: Any, fingerprint: bytes, stored: Stored | None, part: Part | None
    ) -> bytes:
        info = self._info
        mark = {VERSION: FORMAT, FINGERPRINT: fingerprint}
        if part:
            if info.merge:
                raise BadRecord("Parts cannot merge. Turn merge off, or return one item a record.")
            key, mark[PART_COUNT] = part_id(key, part[0]), part[1]
        if type(result) is not dict or not self._safe_names.issuperset(result):
            self._check(result)
        if self._custom:
            return dump_items({**self._encoder.storable(result), "_id": key})
        if info.merge:
            return self._update(result, fingerprint, stored)
        return self._encoder.encode({**result, "_id": key, BOOKKEEPING: {info.name: mark}})

    def prepare_all(
        self, results: list[Any], keys: Iterable[Any], fingerprints: Iterable[bytes]
    ) -> list[bytes] | None:
        """`prepare` for many whole records. None if they must go one by one."""
        if self._custom or self._info.merge or not all_are(results, dict):
            return None
        name = self._info.name
        if any(str(field).startswith("$") for field in set().union(*results)):
            return None
        return self._encoder.encode_all(
            [
                # The server wants _id first, and ours must win over the result's.
                {
                    "_id": key,
                    **result,
                    "_id": key,  # noqa: F601
                    BOOKKEEPING: {name: {VERSION: FORMAT, FINGERPRINT: mark}},
                }
                for result, key, mark in zip(results, keys, fingerprints, strict=True)
            ]
        )

    def _update(self, result: Any, fingerprint: bytes, stored: Stored | None) -> bytes:
        fields = {name: value for name, value in result.items() if name not in ("_id", BOOKKEEPING)}
        mark = {VERSION: FORMAT, FINGERPRINT: fingerprint, MERGED_FIELDS: list(fields)}
        update = {"$set": {**fields, f"{BOOKKEEPING}.{self._info.name}": mark}}
        if stored and (stale := [name for name in stored.fields if name not in fields]):
            update["$unset"] = dict.fromkeys(stale, "")
        return self._encoder.encode(update)

    def _check(self, result: Any) -> None:
        if not isinstance(result, Mapping):
            raise BadRecord(
                f"A result must be a dict, not {type(result).__name__}. "
                'Wrap the value, as in {"value": value}.'
            )
        if self._custom:
            return
        for name in result:
            if isinstance(name, str) and name.startswith("$"):
                raise BadRecord(f"Cannot store the field {name!r}: its name starts with $.")
            if self._info.merge and isinstance(name, str) and ("." in name or not name):
                raise BadRecord(f"Cannot merge the field {name!r}: its name is empty or has a dot.")
        if len(self._safe_names) < 10_000:
            self._safe_names.update(result)
