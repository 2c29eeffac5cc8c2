"""The supervisor's side of calls: it keeps a gateway running, and its records in a feed."""

import contextlib
import os
import select
import socket
import subprocess
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import asdict, replace

from pipeline.core import log
from pipeline.core.errors import PipelineError
from pipeline.host.channel import SupervisorEnd
from pipeline.host.processes import python_command
from pipeline.protocol.messages import Failure, Respond
from pipeline.protocol.stages import Priority, Stage
from pipeline.runs.session import Session
from pipeline.scheduler.feed import Feed
from pipeline.scheduler.outcomes import Failed, Lost, Returned
from pipeline.service.calls.listeners import listen
from pipeline.service.calls.messages import Asked, Outcome, Packed, Tally, Terms, Told
from pipeline.state.folder import StateFolder

_RESTART_SECONDS = 1.0
_FLUSH_SECONDS = 0.001  # The loop waits only for reading.


class Desk:
    """A part of the loop. It keeps each record until it is answered, so a reload loses none.

    The gateway starts with the first caller, so a service that has none spends nothing on them.
    """

    def __init__(self, state: StateFolder, session: Session, note: Callable[..., None]) -> None:
        self._note = note
        self._terms = _terms_of(session)
        with contextlib.ExitStack() as stack:
            self._listeners = listen(state, session.settings.daemon.address, stack)
            self._listening = stack.pop_all()
        self._gateway: _Gateway | None = None
        self._start_at = 0.0
        self._session: Session | None = None
        self._feed: Feed | None = None
        self._owed: dict[int, Packed] = {}
        self.tally: dict[str, Any] = asdict(Tally())

    @property
    def is_busy(self) -> bool:
        """After `stop`: some accepted call has no answer yet."""
        return self._gateway is not None

    def serve(self, session: Session | None) -> None:
        """With None, calls wait for the next session."""
        self._close_feed()
        self._session = session
        was_ready = self._terms.was_ready or bool(session)
        terms = _terms_of(session) if session else self._terms
        stopping = self._terms.is_stopping
        self._set(replace(terms, is_ready=bool(session), was_ready=was_ready, is_stopping=stopping))
        self._put(list(self._owed))
        self._note(calls=self.tally)

    def stop(self) -> None:
        if not self._terms.is_stopping:
            self._set(replace(self._terms, is_stopping=True))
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
        if self._feed and self._take(self._feed):
            return 0
        self._gateway.channel.flush()
        return _FLUSH_SECONDS if self._gateway.channel.unsent else float("inf")

    def after_wait(self) -> None:
        if not (gateway := self._gateway):
            if self.descriptors() and _is_called(self._listeners):
                self._gateway = _Gateway(self._listeners)
                self._gateway.channel.send(self._terms)
            return
        rows = []
        for message in gateway.channel.receive():
            if isinstance(message, Asked):
                self._owed.update(zip(message.rows, message.records, strict=True))
                rows += message.rows
            else:
                self.tally = asdict(message)
                self._note(calls=self.tally)
        self._put(rows)
        if gateway.channel.ended:
            gateway.close()
            if not self._terms.is_stopping:
                log.warn("replacing the process that answers calls, which has ended.")
            self._gateway, self._start_at = None, time.monotonic() + _RESTART_SECONDS
            self._owed.clear()
            self._close_feed()

    def _set(self, terms: Terms) -> None:
        self._terms = terms
        if self._gateway:
            self._gateway.channel.send(terms)

    def _put(self, rows: list[int]) -> None:
        if rows and self._session:
            self._feed = self._feed or self._session.scheduler.open(Priority.CALL, Respond())
            self._feed.put(rows, [self._owed[row] for row in rows], os.getcwd())

    def _take(self, feed: Feed) -> bool:
        """Returns whether some records had to be put in again."""
        assert self._gateway is not None
        told: dict[int, Outcome] = {}
        lost: list[int] = []
        try:
            for outcome in feed.take():
                if isinstance(outcome, Returned):
                    told.update(zip(outcome.rows, map(_as_json, outcome.results), strict=True))
                elif isinstance(outcome, Failed):
                    told |= {failure.row: failure for failure in outcome.failures}
                elif isinstance(outcome, Lost):
                    lost += outcome.rows
        except PipelineError as error:
            message, _, traceback = str(error).partition("\n")
            told = {row: Failure(row, Stage.INPUT, message, traceback) for row in self._owed}
        if told:
            self._gateway.channel.send(Told(list(told), list(told.values())))
            for row in told:
                del self._owed[row]
        self._put(lost)
        if not self._owed:
            self._close_feed()
        return bool(lost)

    def _close_feed(self) -> None:
        if self._feed:
            self._feed.cancel()
            self._feed = None


class _Gateway:
    def __init__(self, listeners: list[socket.socket]) -> None:
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        descriptors = theirs.fileno(), lifeline, *(each.fileno() for each in listeners)
        self._process = subprocess.Popen(
            python_command("pipeline.service.calls.gateway", *descriptors),
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=descriptors,
            process_group=0,
        )
        theirs.close()
        os.close(lifeline)
        self.channel = SupervisorEnd(ours)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.channel.close()
        os.close(self._lifeline)


def _terms_of(session: Session) -> Terms:
    settings = session.settings
    return Terms(settings.daemon.token, settings.limits.record_bytes, session.info.embeds)


def _is_called(listeners: list[socket.socket]) -> bool:
    poll = select.poll()
    for listener in listeners:
        poll.register(listener, select.POLLIN)
    return bool(poll.poll(0))


def _as_json(result: bytes | list[bytes]) -> bytes:
    if isinstance(result, bytes):
        return result
    return b"[%b]" % b",".join(result) if result else b"null"
