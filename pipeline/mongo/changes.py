"""Which documents of a collection have changed, from its change stream.

An event is only a hint: the document is read afresh, so order and repeats do not matter.
"""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

import bson
from pymongo.change_stream import ChangeStream
from pymongo.collection import Collection
from pymongo.errors import OperationFailure, PyMongoError

from pipeline.mongo.client import Db, brief, is_outage
from pipeline.mongo.documents import BOOKKEEPING, FINGERPRINT
from pipeline.mongo.reading import id_of, number_of, projection, source_of, time_of
from pipeline.protocol.orders import Id, Listen, StreamEvents

_QUIET_SECONDS = 10  # A quiet stream still answers this often, since its resume token moves on.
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
    """Keeps its cursor open for as long as each Listen goes on from where the last one ended."""

    def __init__(self, expected: Mapping[Id, bytes]) -> None:
        """`expected` has the fingerprint of each document as it was last read for work."""
        self._expected = expected
        self._cursor: Any = None
        self._place: tuple[str, bytes] | None = None  # The cursor's collection and resume token.

    def listen(self, db: Db, order: Listen) -> StreamEvents:
        source = source_of(db, order.query)
        try:
            if self._place != (source.full_name, order.token):
                self._open(source, order)
            self._place = None  # After an error, the cursor is opened again.
            events = self._wait(order)
        except OperationFailure as error:
            if is_outage(error) or error.has_error_label("ResumableChangeStreamError"):
                raise
            if error.code == _HISTORY_LOST:
                return StreamEvents([], None, 0, "the oplog has moved past our place in it")
            reason = f"its change stream was refused ({brief(error)})"
            return StreamEvents([], None, 0, reason, is_refused=True)
        if events.token and not events.lost:
            self._place = source.full_name, events.token
        return events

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
        # The first token is reported at once, so that the sync has a bookmark to save.
        is_first_token = cursor.resume_token and not order.token
        deadline = time.monotonic() + (0 if is_first_token else _QUIET_SECONDS)
        read = None if order.query.where else projection(order.query)
        watched = {path.partition(".")[0] for path in read or ()}
        ids: list[Id] = []
        last = 0
        while has_buffered_events(cursor) or (not ids and time.monotonic() <= deadline):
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


def has_buffered_events(stream: ChangeStream[Any]) -> bool:
    """Whether the server's last reply holds more events, so that `try_next` will not wait.

    pymongo has no public call for this. That is why pyproject.toml gives it an upper bound.
    """
    return stream._cursor._has_next()


def matters(
    event: dict[str, Any], watched: set[str], job: str, own: frozenset[str], expected: bytes | None
) -> bool:
    """Whether to read the document again. An update is ignored if it is the job's own write, or
    if it touches nothing that the job reads.

    An update's fields do not show who made it: an application that saves a whole document may put
    back an older result and its mark. So an own write must also have the expected fingerprint.
    """
    if event["operationType"] != "update":
        return True
    names = {path.partition(".")[0] for path in (*event["set"], *event["unset"])}
    if expected and names - own == {BOOKKEEPING} and _fingerprint_in(event, job) == expected:
        return False
    return not watched or not names.isdisjoint(watched)


def _fingerprint_in(event: dict[str, Any], job: str) -> Any:
    """The fingerprint that an update wrote, on its own or inside a field that it replaced whole."""
    whole = [BOOKKEEPING, job, FINGERPRINT]
    for change in event["marks"]:
        path, value = change["k"].split("."), change["v"]
        if path == whole[: len(path)]:
            for name in whole[len(path) :]:
                value = value.get(name) if isinstance(value, dict) else None
            return value
    return None
