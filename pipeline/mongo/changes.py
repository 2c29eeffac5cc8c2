"""Which documents of a collection have changed, from its change stream.

An event is only a hint: the document is read afresh, so order and repeats do not matter.
"""

import contextlib
import time
from typing import Any

import bson
from pymongo.collection import Collection
from pymongo.errors import OperationFailure, PyMongoError

from pipeline.mongo.client import Db, brief, is_outage
from pipeline.mongo.documents import BOOKKEEPING
from pipeline.mongo.reading import id_of, number_of, projection, source_of, time_of
from pipeline.protocol.orders import Heard, Id, Listen

_QUIET_SECONDS = 10  # Then we answer all the same, as the place moves on with the oplog.
_AWAIT_MS = 1000
_MOST_EVENTS = 4096
_OF_DOCUMENTS = {"insert", "update", "replace", "delete"}
_ENDS = {
    "drop": "dropped",
    "dropDatabase": "dropped",
    "rename": "renamed",
    "invalidate": "replaced",
}
_HISTORY_LOST = 286
_PATHS = {
    "$concatArrays": [
        {
            "$map": {
                "input": {"$objectToArray": "$updateDescription.updatedFields"},
                "in": "$$this.k",
            }
        },
        {"$ifNull": ["$updateDescription.truncatedArrays.field", []]},
    ]
}
_SLIM = {"operationType": 1, "documentKey": 1, "clusterTime": 1, "set": _PATHS}
_SLIM["unset"] = "$updateDescription.removedFields"


class Stream:
    """It keeps its cursor for as long as each Listen goes on from where the last one ended."""

    def __init__(self) -> None:
        self._cursor: Any = None
        self._place: tuple[Any, ...] = ()

    def listen(self, db: Db, order: Listen) -> Heard:
        source = source_of(db, order.query)
        try:
            if self._place != (source.full_name, order.token):
                self._open(source, order)
            self._place = ()
            heard = self._wait(order)
        except OperationFailure as error:
            if is_outage(error) or error.has_error_label("ResumableChangeStreamError"):
                raise
            lost = "the oplog has moved past our place in it" * (error.code == _HISTORY_LOST)
            return Heard([], None, 0, lost or f"its change stream was refused ({brief(error)})")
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

    def _wait(self, order: Listen) -> Heard:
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
                return Heard([], None, 0, f"the collection was {_ENDS[kind]}")
            if kind in _OF_DOCUMENTS and _matters(event, watched, order.own_fields):
                ids.append(id_of(event["documentKey"]["_id"]))
                last = number_of(event["clusterTime"])
        token = cursor.resume_token
        return Heard(ids, bson.encode(token) if token else order.token, last)


def _matters(event: dict[str, Any], watched: set[str], own: frozenset[str]) -> bool:
    """An update does not if it is the job's own, or touches nothing that the job reads."""
    if event["operationType"] != "update":
        return True
    written, unset = ({path.partition(".")[0] for path in event[k]} for k in ("set", "unset"))
    names = written | unset
    is_own = BOOKKEEPING in written - unset and names - own == {BOOKKEEPING}
    return not is_own and not (watched and names.isdisjoint(watched))
