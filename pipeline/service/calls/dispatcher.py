"""The supervisor's side of calls: it keeps a gateway running, and its records in a feed."""

import contextlib
import os
import select
import socket
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import asdict, replace

from pipeline.core import log
from pipeline.core.errors import PipelineError
from pipeline.protocol.messages import Failure, Respond
from pipeline.protocol.stages import Priority, Stage
from pipeline.runs.session import Session
from pipeline.scheduler.feed import Feed
from pipeline.scheduler.outcomes import Failed, Lost, Returned
from pipeline.service.calls.helper import Helper
from pipeline.service.calls.listeners import listen
from pipeline.service.calls.messages import (
    CallFigures,
    Computed,
    Outcome,
    Packed,
    ServiceState,
    ToCompute,
)
from pipeline.service.searches.messages import SearchSetup
from pipeline.state.folder import StateFolder

_RESTART_SECONDS = 1.0
_RELOAD_SECONDS = 60.0
_FLUSH_SECONDS = 0.001  # The loop waits only for reading.


class Dispatcher:
    """A part of the loop. It keeps each record until it is answered, so a reload loses none.

    The gateway starts with the first caller, so a service that has none spends nothing on them.
    One that searches starts it at once, to have the vectors ready.
    """

    def __init__(self, state: StateFolder, session: Session, note: Callable[..., None]) -> None:
        self._note = note
        self._service = _state_of(session)
        with contextlib.ExitStack() as stack:
            self._listeners = listen(state, session.settings.daemon.address, stack)
            self._listening = stack.pop_all()
        self._gateway: Helper | None = None
        self._start_at = 0.0
        self._session: Session | None = None
        self._feed: Feed | None = None
        self._owed: dict[int, Packed] = {}
        self.figures: dict[str, Any] = asdict(CallFigures())

    @property
    def is_busy(self) -> bool:
        """After `stop`: some accepted call has no answer yet."""
        return self._gateway is not None

    def serve(self, session: Session | None) -> None:
        """With None, calls wait for the next session."""
        self._close_feed()
        self._session = session
        was_ready = self._service.was_ready or bool(session)
        service = _state_of(session) if session else self._service
        stopping = self._service.is_stopping
        self._set(
            replace(service, is_ready=bool(session), was_ready=was_ready, is_stopping=stopping)
        )
        self._put(list(self._owed))
        self._note(calls=self.figures)

    def stop(self) -> None:
        if not self._service.is_stopping:
            self._set(replace(self._service, is_stopping=True))
            self._listeners = []
            self._listening.close()

    def close(self) -> None:
        self.stop()
        if self._gateway:
            self._gateway.close()

    def descriptors(self) -> list[int]:
        if self._gateway:
            return [self._gateway.channel.fileno()]
        return [each.fileno() for each in self._listeners if time.monotonic() >= self._start_at]

    def before_wait(self) -> float:
        if not self._gateway:
            return _RESTART_SECONDS if time.monotonic() < self._start_at else float("inf")
        self._note_changes()
        if self._feed and self._take(self._feed):
            return 0
        self._gateway.channel.flush()
        return _FLUSH_SECONDS if self._gateway.channel.unsent else float("inf")

    def after_wait(self) -> None:
        if not (gateway := self._gateway):
            if self.descriptors() and (self._service.search or _is_called(self._listeners)):
                self._gateway = Helper("pipeline.service.calls.gateway", self._listeners)
                self._gateway.channel.send(self._service)
            return
        rows = []
        for message in gateway.channel.receive():
            if isinstance(message, ToCompute):
                self._owed.update(zip(message.rows, message.records, strict=True))
                rows += message.rows
            else:
                self.figures = asdict(message)
                self._note(calls=self.figures)
        self._put(rows)
        if gateway.channel.ended:
            gateway.close()
            if not self._service.is_stopping:
                log.warn("replacing the process that answers calls, which has ended.")
            self._gateway, self._start_at = None, time.monotonic() + _RESTART_SECONDS
            self._owed.clear()
            self._close_feed()

    def _note_changes(self) -> None:
        outage, search = "", self._service.search
        # Only `lookup` makes a call depend on MongoDB.
        if (session := self._session) and "lookup" in session.info.hooks:
            outage = "MongoDB, which is unreachable" if session.scheduler.waits.in_outage else ""
        if session and search and search.revision != session.revisions.chosen:
            search = _search_of(session)  # After a start during an outage, it is known only later.
        if outage != self._service.outage or search is not self._service.search:
            self._set(replace(self._service, outage=outage, search=search))

    def _set(self, service: ServiceState) -> None:
        self._service = service
        if self._gateway:
            self._gateway.channel.send(service)

    def _put(self, rows: list[int]) -> None:
        if rows and self._session:
            self._feed = self._feed or self._session.scheduler.open(Priority.CALL, Respond())
            self._feed.put(rows, [self._owed[row] for row in rows], os.getcwd())

    def _take(self, feed: Feed) -> bool:
        """Returns whether some records had to be put in again."""
        assert self._gateway is not None
        computed: dict[int, Outcome] = {}
        lost: list[int] = []
        try:
            for outcome in feed.take():
                if isinstance(outcome, Returned):
                    computed.update(zip(outcome.rows, map(_as_json, outcome.results), strict=True))
                elif isinstance(outcome, Failed):
                    computed |= {failure.row: failure for failure in outcome.failures}
                elif isinstance(outcome, Lost):
                    lost += outcome.rows
        except PipelineError as error:
            message, _, traceback = str(error).partition("\n")
            computed = {row: Failure(row, Stage.INPUT, message, traceback) for row in self._owed}
        if computed:
            self._gateway.channel.send(Computed(list(computed), list(computed.values())))
            for row in computed:
                del self._owed[row]
        self._put(lost)
        if not self._owed:
            self._close_feed()
        return bool(lost)

    def _close_feed(self) -> None:
        if self._feed:
            self._feed.cancel()
            self._feed = None


def _state_of(session: Session) -> ServiceState:
    settings, info = session.settings, session.info
    return ServiceState(
        settings.daemon.token,
        settings.limits.record_bytes,
        info.embeds,
        session.scheduler.resources.memory.value,
        model=(info.built_in and (info.built_in.model or session.revisions.chosen)) or info.name,
        search=_search_of(session),
        # A hang in company takes that limit twice to trace, and then the model is loaded again.
        patience_seconds=2 * settings.limits.call_seconds + _RELOAD_SECONDS,
        opens_files=bool(info.built_in and info.built_in.task.endswith("-images")),
    )


def _search_of(session: Session) -> SearchSetup | None:
    if not session.settings.search.serve:
        return None
    memory_bytes = session.scheduler.resources.memory.value // 2
    reranker = session.settings.search.reranker
    results = session.worker_settings.results
    return SearchSetup(results, session.info, session.revisions.chosen, memory_bytes, reranker)


def _is_called(listeners: list[socket.socket]) -> bool:
    poll = select.poll()
    for listener in listeners:
        poll.register(listener, select.POLLIN)
    return bool(poll.poll(0))


def _as_json(result: bytes | list[bytes]) -> bytes:
    if isinstance(result, bytes):
        return result
    return b"[%b]" % b",".join(result) if result else b"null"
