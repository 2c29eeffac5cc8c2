"""Reads what a job has already stored. The stored fingerprints are the only checkpoint."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable
from typing import Any
from uuid import UUID

from bson import MaxKey, MinKey
from msgspec import Struct
from pymongo.collection import Collection
from pymongo.errors import CollectionInvalid, OperationFailure
from pymongo.read_concern import ReadConcern

from pipeline.core.errors import UsageError
from pipeline.definition.spec import JobInfo
from pipeline.mongo.bulk import Bulk
from pipeline.mongo.client import UNAUTHORIZED, Db, primary
from pipeline.mongo.documents import (
    BOOKKEEPING,
    FINGERPRINT,
    PART_COUNT,
    SOURCE,
    beyond,
    check_format,
    is_of_revision,
    mark_path,
    part_id,
    results_of,
    stored_ids,
)
from pipeline.mongo.orphan_writes import outlast_writes
from pipeline.mongo.sharding import refuse_other_shard_keys
from pipeline.protocol.orders import Survey
from pipeline.records.chunk import Chunk, Stored
from pipeline.records.identity import comparable
from pipeline.records.plain import all_are

_WHOLE = Stored(whole=True)
_SPARSEST_SPAN = 3  # One scan is cheaper than a span for each key, while a third are wanted.
_SPANS_A_QUERY = 256  # The time to plan a query grows faster than its number of spans.


class Comparison(Struct):
    """What is stored for each of some keys, and whether it is that record's finished result."""

    stored: list[Stored | None]
    unchanged: list[bool]
    sources: list[bytes]  # The digest of the source that made each stored result.


def marks_collection(db: Db, info: JobInfo) -> Collection[dict[str, Any]]:
    """Where the job's bookkeeping is."""
    return primary(db)[f"{info.collection}.pipeline" if info.custom_write else info.collection]


def survey(db: Db, info: JobInfo) -> Survey:
    marks = marks_collection(db, info)
    for name in {marks.name, info.collection}:
        outlast_writes(db[name])
    listed = listing(db, info.collection)
    if listed and listed.get("type") != "collection" and not info.custom_write:
        raise UsageError(f"{info.collection} is a {listed['type']}. Choose another --collection.")
    if not info.custom_write and info.merge is not True:
        refuse_other_shard_keys(db, info.collection)
    generation = b""
    if info.custom_write:
        # Marks count only for this very collection, so that dropping it recomputes.
        if not listed:
            with contextlib.suppress(CollectionInvalid):
                db.create_collection(info.collection)
            listed = listing(db, info.collection)
        generation = uuid_in(listed)
    empty = marks.find_one({}, {"_id": 1}) is None
    return Survey(empty, not empty and _has_parts(marks, info), generation)


def _has_parts(marks: Collection[Any], info: JobInfo) -> bool:
    every_part = {"$gte": {"key": MinKey()}, "$lte": part_id(MaxKey(), MaxKey())}
    return not info.custom_write and marks.find_one({"_id": every_part}, {"_id": 1}) is not None


def find(
    db: Db,
    info: JobInfo,
    known: Survey,
    keys: list[Any],
    fingerprints: list[bytes],
    revisions: frozenset[bytes] | None = None,
) -> Comparison:
    if known.empty or not keys:
        return Comparison([None] * len(keys), [False] * len(keys), [b""] * len(keys))
    # A write that may yet be rolled back is not finished work.
    collection = marks_collection(db, info).with_options(read_concern=ReadConcern("majority"))
    wholes = {comparable(id): mark for id, mark in _marks(collection, info, {"_id": {"$in": keys}})}
    parts: dict[Hashable, dict[int, Any]] = defaultdict(dict)
    has_parts = _has_parts(collection, info) if known.parts is None else known.parts
    if has_parts:
        for query in _queries_for_parts(keys):
            for id, mark in _marks(collection, info, query):
                if PART_COUNT in mark:
                    parts[comparable(id["key"])][id["part"]] = mark

    found = Comparison([], [], [])
    for key, fingerprint in zip(keys, fingerprints, strict=True):
        identity = comparable(key)
        whole, own_parts = wholes.get(identity), parts.get(identity)
        if own_parts:
            # Every part is checked, so a write that stopped halfway never looks finished.
            state = Stored(whole is not None, tuple(own_parts))
            unchanged = whole is None and all(
                mark[FINGERPRINT] == fingerprint
                and number < mark[PART_COUNT] == len(own_parts)
                and is_of_revision(mark, revisions)
                for number, mark in own_parts.items()
            )
            source = own_parts[min(own_parts)].get(SOURCE, b"")
        elif whole is None:
            state, unchanged, source = None, False, b""
        else:
            state, source = _WHOLE, whole.get(SOURCE, b"")
            unchanged = whole[FINGERPRINT] == fingerprint and is_of_revision(whole, revisions)
        found.stored.append(state)
        found.unchanged.append(unchanged)
        found.sources.append(source)
    return found


def _queries_for_parts(keys: list[Any]) -> list[dict[str, Any]]:
    def span(first: Any, last: Any) -> dict[str, Any]:
        return {"_id": {"$gte": part_id(first, 0), "$lt": part_id(last, "")}}

    if all_are(keys, int) and max(keys) - min(keys) < _SPARSEST_SPAN * len(keys):
        return [span(min(keys), max(keys))]
    groups = (keys[at : at + _SPANS_A_QUERY] for at in range(0, len(keys), _SPANS_A_QUERY))
    return [{"$or": [span(key, key) for key in group]} for group in groups]


def refresh(bulk: Bulk, info: JobInfo, chunk: Chunk) -> None:
    """Gives the records' stored documents the chunk's fingerprints."""
    path = f"{mark_path(info.name)}.{FINGERPRINT}"
    statements = [
        {"q": {"_id": {"$eq": each}, path: {"$exists": True}}, "u": {"$set": {path: new}}}
        for key, new, stored in zip(chunk.keys, chunk.fingerprints, chunk.stored, strict=True)
        for each in stored_ids(key, stored)
    ]
    bulk.update(statements)


def _marks(collection: Collection[Any], info: JobInfo, query: Any) -> list[tuple[Any, Any]]:
    path = mark_path(info.name)
    marks = []
    hint = [("_id", 1)] if "$or" in query else None  # Otherwise each span is planned on its own.
    for document in collection.find(query, {path: 1}, batch_size=2**20, hint=hint).to_list():
        ours = document.get(BOOKKEEPING)
        if type(ours) is dict and type(mark := ours.get(info.name)) is dict:
            check_format(mark, collection.name)
            marks.append((document["_id"], mark))
    return marks


def listing(db: Db, name: str) -> Any:
    try:
        return next(db.list_collections(filter={"name": name}), None)
    except OperationFailure as error:
        if error.code != UNAUTHORIZED:
            raise
    # A user who may only read the collection is told its name and type, but not its UUID.
    listed = db.list_collections(filter={"name": name}, nameOnly=True, authorizedCollections=True)
    return next(listed, None)


def uuid_in(listed: Any) -> bytes:
    uuid = listed.get("info", {}).get("uuid", b"") if listed else b""  # A view has none.
    return uuid.bytes if isinstance(uuid, UUID) else bytes(uuid)


def stored_keys(
    db: Db, info: JobInfo, after: list[Any], limit: int
) -> tuple[list[tuple[Any, bytes]], list[Any]]:
    """A page of the keys that have results, each with its source, and the next page's `after`."""
    wanted = {f"{mark_path(info.name)}.{name}": 1 for name in (PART_COUNT, SOURCE)}
    query = {**results_of(info.name), **beyond(after)}
    found = marks_collection(db, info).find(query, wanted, batch_size=limit, limit=limit)
    page = found.sort("_id").to_list()
    keys = []
    for document in page:
        id, mark = document["_id"], document[BOOKKEEPING][info.name]
        keys.append((id["key"] if PART_COUNT in mark else id, mark.get(SOURCE, b"")))
    return keys, [page[-1]["_id"]] if len(page) == limit else []
