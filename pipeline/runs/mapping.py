"""`pipeline.map`: the same workers, with results in order and nothing stored."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.core.errors import RecordError, UsageError
from pipeline.core.settings import Settings
from pipeline.definition.shipping import unship
from pipeline.definition.spec import JobSpec
from pipeline.inputs.records import Broken
from pipeline.inputs.staging import pack
from pipeline.pools.local import LocalPool
from pipeline.protocol.messages import Failure
from pipeline.records.chunk import Chunk, Parts
from pipeline.runs.run import prepared
from pipeline.runs.session import Session
from pipeline.scheduler.stage import Work

_AHEAD_RECORDS = 2**15
_AHEAD_BYTES = 2**27
_CHUNK_BYTES = 2**21


def map_records(settings: Settings, spec: JobSpec, records: Iterable[Any]) -> Iterator[Any]:
    if settings.engine != "local":
        raise UsageError('pipeline.map runs on this machine only. Pass engine="local".')
    with Session(settings, spec, stores=False) as session:
        for _ in session.importing():
            pass
        info = session.info
        needs_server = "setup_db" in info.hooks or ("lookup" in info.hooks and not info.writes_raw)
        if needs_server:
            session.start_server()
        session.supervise().announce_devices()
        if needs_server:
            session.limit_outages(reached=False)
            for _ in prepared(session):
                pass
        session.limit_outages(reached=True)
        yield from _Mapping(session, iter(records))


class _Mapping:
    def __init__(self, session: Session, source: Iterator[Any]) -> None:
        assert isinstance(session.pool, LocalPool)
        self._session, self._pool, self._source = session, session.pool, source
        self._flow = session.supervisor.flow
        self._fed = self._yielded = self._held_bytes = 0
        self._finished: dict[int, Any] = {}  # Those that wait for an earlier one.
        self._exhausted = False
        session.supervisor.sizing = True

    def __iter__(self) -> Iterator[Any]:
        while not self._exhausted or self._yielded < self._fed:
            self._feed()
            if self._flow.has_work:
                self._collect()
            while self._yielded in self._finished:
                value = self._finished.pop(self._yielded)
                if isinstance(value, Failure):
                    raise RecordError(value.row, value.stage, value.error, value.traceback)
                self._yielded += 1
                self._held_bytes -= _size(value)
                yield list(map(unship, value)) or None if type(value) is Parts else unship(value)

    def _feed(self) -> None:
        stage, flow = self._flow.stages["preprocess"], self._flow
        room = self._fed - self._yielded < _AHEAD_RECORDS and self._held_bytes < _AHEAD_BYTES
        while room and not self._exhausted and len(stage.queue) < stage.slots:
            flow.records_to_come = self._fed  # All that is known of the input's length.
            rows, values, nbytes = [], [], 0
            before = self._fed
            for record in itertools.islice(self._source, flow.chunk_records()):
                packed = pack(record)
                if isinstance(packed, Broken):
                    self._finished[self._fed] = Failure(self._fed, "input", packed.error)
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
                blank: list[Any] = [None] * len(rows)
                held = self._pool.hold(Chunk(rows, blank, blank, blank, values))
                stage.queue.append(
                    Work(held, rows, range(len(rows)), os.getcwd(), len(rows), nbytes)
                )
        flow.more_is_coming = room and not self._exhausted

    def _collect(self) -> None:
        for _, _, done in self._session.step():
            assert done is not None
            self._finished |= {failure.row: failure for failure in done.failures}
            if done.payload:
                chunk = self._pool.open(done.payload).value
                self._finished.update(zip(chunk.rows, chunk.values, strict=True))
                self._held_bytes += sum(map(_size, chunk.values))


def _size(value: Any) -> int:
    return sum(map(len, value)) if type(value) is Parts else len(value)
