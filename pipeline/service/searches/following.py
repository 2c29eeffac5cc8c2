"""Keeps a matrix of the job's vectors current, from a change stream or else by reading again."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from pymongo.errors import OperationFailure, PyMongoError

from pipeline.catalog.entries import read_entry
from pipeline.core import log
from pipeline.mongo.changes import has_buffered_events
from pipeline.mongo.client import Db, brief, is_outage
from pipeline.mongo.nearest import StoredVectors
from pipeline.mongo.values import vectors_as_lists
from pipeline.mongo.vector_batches import Document, OtherVectors, as_matrix
from pipeline.records.identity import comparable, short_digest
from pipeline.service.searches.matrix import Matrix, TooManyVectors
from pipeline.service.searches.messages import SearchSetup

_AT_ONCE = 200
_AWAIT_MS = 2000
_POLL_SECONDS, _BLIND_POLL_SECONDS = 0.25, 5.0
_REST_FOR_A_READING = 4  # Without a stream, it reads for a fifth of the time at most.
_RETRY_SECONDS, _UNFIT_SECONDS = 1.0, 300.0


class Follower:
    """While `matrix` is None, searches read the vectors from MongoDB."""

    def __init__(self, db: Db, setup: SearchSetup) -> None:
        self._db, self._setup = db, setup
        self.matrix: Matrix | None = None
        self._filling: Matrix | None = None
        self._revisions = self._usual_revisions()
        self._said: set[str] = set()
        self._has_doubted = False

    def stored(self, where: Document) -> StoredVectors:
        info = self._setup.info
        return StoredVectors(self._db, info, info.vector_field, where, self._revisions)

    def follow_forever(self) -> None:
        while True:
            pause = 0.0
            try:
                self._follow()
            except PyMongoError as error:
                if not is_outage(error):
                    self._say(f"MongoDB refuses to give them: {brief(error)}")
                pause = _RETRY_SECONDS
            except TooManyVectors:
                self._say(f"they need more than {log.size(self._setup.memory_bytes)}")
                pause = _UNFIT_SECONDS
            except OtherVectors:
                self._say("they differ in length")
                pause = _UNFIT_SECONDS
            self.matrix = self._filling = None
            time.sleep(pause)

    def _follow(self) -> None:
        """Returns when all the vectors must be read afresh."""
        collection = self._db[self._setup.info.collection]
        slim = [{"$project": {"documentKey": 1, "operationType": 1}}]
        self._revisions = self._current_revisions()
        try:  # It is opened first, so that it misses nothing that happens during the reading.
            stream = collection.watch(slim, max_await_time_ms=_AWAIT_MS)
        except OperationFailure as error:
            if is_outage(error):
                raise
            return self._poll()
        with stream:
            self._read_all()
            while stream.alive:
                events = list(itertools.islice(_arrived(stream), _AT_ONCE))
                if not all("documentKey" in each for each in events):  # A drop, or a rename.
                    return
                if events:
                    self._read([each["documentKey"]["_id"] for each in events])
                elif self._revisions != self._current_revisions():
                    return

    def _poll(self) -> None:
        before = None
        while self._revisions == self._current_revisions():
            started, writes = time.monotonic(), self._writes()
            if writes is None or writes != before:
                before = writes
                self._read_all()
            least = _BLIND_POLL_SECONDS if writes is None else _POLL_SECONDS
            time.sleep(max(least, _REST_FOR_A_READING * (time.monotonic() - started)))

    def _writes(self) -> Any:
        """It changes with each write to the collection. None if the server will not say."""
        stages: list[Document] = [{"$collStats": {"latencyStats": {}}}]
        try:
            figures = self._db[self._setup.info.collection].aggregate(stages).to_list()
        except OperationFailure as error:
            if is_outage(error):
                raise
            return None if self._filling else time.monotonic()  # It may not be there yet.
        return [each["latencyStats"]["writes"] for each in figures]

    def _read_all(self) -> None:
        unseen = set(self._filling.rows) if self._filling else set()
        documents = (stored := self.stored({})).with_only_vectors()
        while some := list(itertools.islice(documents, _AT_ONCE)):
            self._put(some)
            if not (self._has_doubted or all(map(stored.is_vouched, some))):
                self._has_doubted = True
                log.warn(
                    "some stored vectors do not say what they were made with, and are searched as "
                    "if this job had made them. `pipeline search` checks that."
                )
            unseen.difference_update(comparable(each["_id"]) for each in some if unseen)
        if self._filling:
            self._filling.remove(unseen)
        self.matrix = self._filling

    def _read(self, ids: list[Any]) -> None:
        documents = list(self.stored({"_id": {"$in": ids}}).with_only_vectors())
        self._put(documents)
        if self._filling:
            found = {comparable(each["_id"]) for each in documents}
            self._filling.remove(set(map(comparable, ids)) - found)
        self.matrix = self._filling

    def _put(self, documents: list[Document]) -> None:
        vectors = [each.get(self._setup.info.vector_field) for each in documents]
        if self._filling is None:
            listed = (vectors_as_lists(each) for each in vectors)
            if not (size := next((len(x) for x in listed if isinstance(x, list) and x), 0)):
                return
            self._filling = Matrix(size, self._setup.memory_bytes)
        ids = [each["_id"] for each in documents]
        self._filling.put(ids, as_matrix(vectors, self._filling.size))

    def _current_revisions(self) -> frozenset[bytes] | None:
        info = self._setup.info
        entry = read_entry(self._db, info.collection, info.name)
        return entry.current_revisions(self._setup.revision) if entry else self._usual_revisions()

    def _usual_revisions(self) -> frozenset[bytes] | None:
        revision = self._setup.revision
        return frozenset([short_digest(revision), b""]) if revision else None

    def _say(self, why: str) -> None:
        if why not in self._said:
            self._said.add(why)
            log.warn(f"each search reads all the vectors from MongoDB, which is slow, as {why}.")


def _arrived(stream: Any) -> Iterator[Document]:
    """Waits a while for the first event, and for no further one."""
    while (event := stream.try_next()) is not None:
        yield event
        if not has_buffered_events(stream):
            return
