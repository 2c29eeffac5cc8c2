"""Which documents of a collection have changed, from its change stream.

An event is only a hint: the document is read afresh, so order and repeats do not matter.
"""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

import bson
from pymongo.collection import Collection
from pymongo.errors import OperationFailure, PyMongoError

from pipeline.mongo.client import Db, brief, is_outage
from pipeline.mongo.documents import BOOKKEEPING, FINGERPRINT
from pipeline.mongo.reading import id_of, number_of, projection, source_of, time_of
from pipeline.protocol.orders import Id, Listen, StreamEvents

_QUIET_SECONDS = 10  # Then we answer all the same, as the place moves on with the oplog.
_AWAIT_MS = 2500
_MOST_EVENTS = 4096
_OF_DOCUMENTS = {"insert", "update", "replace", "delete"}
_ENDS = {
    "drop": "dropped",
    "dropDatabase": "dropped",
    "rename": "renamed",
    "invalidate": "replaced",
}
_HISTORY_LOST = 286
_UPDATED = {"$objectToArray": "$updateDescription.updatedFields"}
_TRUNCATED = {"$ifNull": ["$updateDescription.truncatedArrays.field", []]}
_IS_A_MARK = {"$eq": [{"$indexOfBytes": ["$$this.k", BOOKKEEPING]}, 0]}
_SLIM = {
    "operationType": 1,
    "documentKey": 1,
    "clusterTime": 1,
    "set": {"$concatArrays": [{"$map": {"input": _UPDATED, "in": "$$this.k"}}, _TRUNCATED]},
    "unset": "$updateDescription.removedFields",
    "marks": {"$filter": {"input": _UPDATED, "cond": _IS_A_MARK}},
}


class Stream:
    """It keeps its cursor for as long as each Listen goes on from where the last one ended."""

    def __init__(self, expected: Mapping[Id, bytes]) -> None:
        """`expected` has the fingerprint of each document as it was last read for work."""
        self._expected = expected
        self._cursor: Any = None
        self._place: tuple[Any, ...] = ()

    def listen(self, db: Db, order: Listen) -> StreamEvents:
        source = source_of(db, order.query)
        try:
            if self._place != (source.full_name, order.token):
                self._open(source, order)
            self._place = ()
            heard = self._wait(order)
        except OperationFailure as error:
            if is_outage(error) or error.has_error_label("ResumableChangeStreamError"):
                raise
            if error.code == _HISTORY_LOST:
                return StreamEvents([], None, 0, "the oplog has moved past our place in it")
            return StreamEvents(
                [], None, 0, f"its change stream was refused ({brief(error)})", True
            )
        if heard.token and not heard.lost:
            self._place = source.full_name, heard.token
        return heard

    def _open(self, source: Collection[Any], order: Listen) -> None:
        if self._cursor is not None:
            with contextlib.suppress(PyMongoError):
                self._cursor.close()
        self._cursor = source.watch(
            [{"$project": _SLIM}],
            resume_after=bson.decode(order.token) if order.token else None,
            start_at_operation_time=None if order.token else time_of(order.query.since + 1),
            max_await_time_ms=_AWAIT_MS,
            batch_size=_MOST_EVENTS,
        )

    def _wait(self, order: Listen) -> StreamEvents:
        cursor = self._cursor
        is_new_place = cursor.resume_token and not order.token  # It should be kept at once.
        deadline = time.monotonic() + (0 if is_new_place else _QUIET_SECONDS)
        read = None if order.query.where else projection(order.query)
        watched = {path.partition(".")[0] for path in read or ()}
        ids, last = list[Id](), 0
        # `_has_next` says whether the reply at hand holds more. The public calls would wait.
        while cursor._cursor._has_next() or not (ids or time.monotonic() > deadline):
            if (event := cursor.try_next()) is None:
                continue
            if (kind := event["operationType"]) in _ENDS:
                return StreamEvents([], None, 0, f"the collection was {_ENDS[kind]}")
            if kind not in _OF_DOCUMENTS:
                continue
            id = id_of(event["documentKey"]["_id"])
            if matters(event, watched, order.query.job, order.own_fields, self._expected.get(id)):
                ids.append(id)
                last = number_of(event["clusterTime"])
        token = cursor.resume_token
        return StreamEvents(ids, bson.encode(token) if token else order.token, last)


def matters(
    event: dict[str, Any], watched: set[str], job: str, own: frozenset[str], expected: bytes | None
) -> bool:
    """An update does not if it is the job's own write, or touches nothing that the job reads.

    Its fields alone do not show whose it is: an application that saves a whole document may put
    back an older result and its mark. So the fingerprint must be the one that is expected.
    """
    if event["operationType"] != "update":
        return True
    names = {path.partition(".")[0] for path in (*event["set"], *event["unset"])}
    if expected and names - own == {BOOKKEEPING} and _fingerprint_in(event, job) == expected:
        return False
    return not (watched and names.isdisjoint(watched))


def _fingerprint_in(event: dict[str, Any], job: str) -> Any:
    """The event names the outermost field that it has replaced whole."""
    whole = [BOOKKEEPING, job, FINGERPRINT]
    for change in event["marks"]:
        path, value = change["k"].split("."), change["v"]
        if path == whole[: len(path)]:
            for name in whole[len(path) :]:
                value = value.get(name) if isinstance(value, dict) else None
            return value
    return None
