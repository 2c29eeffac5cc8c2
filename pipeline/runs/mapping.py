"""`pipeline.map`: the same workers, with results in order and nothing stored."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.core.errors import RecordError, UsageError
from pipeline.core.settings import Settings
from pipeline.definition.shipping import unship
from pipeline.definition.spec import JobSpec
from pipeline.host.loop import SOON, Loop
from pipeline.inputs.records import Broken
from pipeline.inputs.staging import pack
from pipeline.protocol.messages import Failure, Return
from pipeline.protocol.stages import Priority, Stage
from pipeline.records.chunk import Parts
from pipeline.runs.session import Session
from pipeline.scheduler.feed import Feed
from pipeline.scheduler.outcomes import Failed, Returned

# How far the work may run ahead of the caller.
_AHEAD_RECORDS = 2**15
_AHEAD_BYTES = 2**27
_CHUNK_BYTES = 2**21


def map_records(settings: Settings, spec: JobSpec, records: Iterable[Any]) -> Iterator[Any]:
    if settings.engine != "local":
        raise UsageError('pipeline.map runs on this machine only. Pass engine="local".')
    loop = Loop()
    with Session(loop, settings, spec, stores=False) as session:
        loop.run(session.importing())
        if session.info.needs_database:
            session.start_server()
        session.start_scheduler()
        session.announce_devices()
        session.scheduler.waits.outage_seconds = settings.mongo.outage_seconds
        session.scheduler.waits.retry_seconds = settings.limits.retry_seconds
        if session.info.needs_database:
            loop.run(session.prepared(patient=False))
        yield from _Mapping(loop, session.scheduler.open(Priority.BULK, Return()), iter(records))


class _Mapping:
    def __init__(self, loop: Loop, feed: Feed, source: Iterator[Any]) -> None:
        self._loop, self._feed, self._source = loop, feed, source
        self._fed = self._yielded = self._held_bytes = 0
        self._finished: dict[int, bytes | Parts | Failure] = {}  # They wait for an earlier one.
        self._exhausted = False

    def __iter__(self) -> Iterator[Any]:
        while not self._exhausted or self._yielded < self._fed:
            self._put()
            if self._feed.is_busy:
                self._loop.turn(SOON)
            self._take()
            while (value := self._finished.pop(self._yielded, None)) is not None:
                if isinstance(value, Failure):
                    raise RecordError(value.row, value.stage.value, value.error, value.traceback)
                self._yielded += 1
                self._held_bytes -= _size(value)
                yield (
                    unship(value) if isinstance(value, bytes) else list(map(unship, value)) or None
                )

    def _put(self) -> None:
        feed = self._feed
        room = self._fed - self._yielded < _AHEAD_RECORDS and self._held_bytes < _AHEAD_BYTES
        while room and not self._exhausted and feed.has_room:
            feed.expected = before = self._fed  # All that is known of the input's length.
            rows, values, nbytes = [], [], 0
            for record in itertools.islice(self._source, feed.chunk_records):
                packed = pack(record)
                if isinstance(packed, Broken):
                    self._finished[self._fed] = Failure(self._fed, Stage.INPUT, packed.error)
                    room = False
                else:
                    rows.append(self._fed)
                    values.append(packed)
                    nbytes += len(packed)
                self._fed += 1
                if nbytes > _CHUNK_BYTES:
                    break
            self._exhausted = self._fed == before
            if rows:
                feed.put(rows, values, os.getcwd())
        feed.expected = self._fed if room and not self._exhausted else 0

    def _take(self) -> None:
        for outcome in self._feed.take():
            if isinstance(outcome, Failed):
                self._finished |= {failure.row: failure for failure in outcome.failures}
            elif isinstance(outcome, Returned):
                self._finished.update(zip(outcome.rows, outcome.results, strict=True))
                self._held_bytes += sum(map(_size, outcome.results))


def _size(value: bytes | Parts) -> int:
    return len(value) if isinstance(value, bytes) else sum(map(len, value))
