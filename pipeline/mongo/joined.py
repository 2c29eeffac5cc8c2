"""Tells whether a collection that `join` has read has changed since it was last looked at."""

from typing import Any

import bson
import xxhash
from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from pipeline.mongo.client import Db, as_fatal, is_outage, primary

_PLACE, _CONTENT = b"p", b"c"  # How a state begins: a place in a change stream, or a digest.


def state_of(db: Db, namespace: str, before: bytes) -> tuple[bytes, bool]:
    """Returns its state now, and whether it has changed since the state `before`."""
    database, _, name = namespace.partition(".")
    collection = primary(db.client.get_database(database))[name]
    try:
        if before.startswith(_PLACE) and (place := _place_if_quiet(collection, before[1:])):
            return place, False
        if not before.startswith(_CONTENT):
            return _place_if_quiet(collection, b"") or b"", True
    except OperationFailure as error:  # A standalone server and a view have no change stream.
        if is_outage(error):
            raise
    try:
        digest = xxhash.xxh3_128()
        batch: Any
        for batch in collection.find_raw_batches():
            digest.update(batch)
    except OperationFailure as error:
        if is_outage(error) or as_fatal(error):
            raise
        return b"", True
    return _CONTENT + digest.digest(), _CONTENT + digest.digest() != before


def _place_if_quiet(collection: Collection[Any], token: bytes) -> bytes | None:
    """The stream's latest place, unless it has an event after the token."""
    after = bson.decode(token) if token else None
    only_ids = [{"$project": {"_id": 1}}]
    with collection.watch(only_ids, start_after=after, batch_size=1, max_await_time_ms=1) as stream:
        has_event = bool(token) and stream.try_next() is not None
        place = stream.resume_token
    return None if has_event or place is None else _PLACE + bson.encode(place)
