"""MongoDB for a stage: an outage is waited out, and is never taken for a record's hang."""

import contextlib
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from pymongo import errors

from pipeline.mongo.client import Db, brief, connect, durable, is_outage
from pipeline.protocol.messages import Resumed, Waiting
from pipeline.workers.context import Context

T = TypeVar("T")

_OWN_CALL_MS = 120_000
_TRIES_WHILE_SERVER_IS_WELL = 5
_NO_SERVER = errors.ServerSelectionTimeoutError, errors.NotPrimaryError, errors.OperationFailure


def _may_be_the_hooks(error: errors.PyMongoError) -> bool:
    return isinstance(error, errors.ExecutionTimeout) or not isinstance(error, _NO_SERVER)


class Database:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._hooks_running: set[int] = set()
        self._hook_started = threading.Event()
        context.start_thread(self._watch)

    @property
    def own(self) -> Db:
        """Like `for_hooks`, it may meet an outage, so use it inside `with_retries`."""
        return durable(self._own)

    @property
    def for_hooks(self) -> Db:
        return durable(self._for_hooks)

    @cached_property
    def for_filters(self) -> Db:
        """A user's filter or view may rightly take longer than any call of our own."""
        return connect(self._context.settings.results)

    @cached_property
    def _own(self) -> Db:
        return connect(self._context.settings.results, socketTimeoutMS=_OWN_CALL_MS)

    @cached_property
    def _for_hooks(self) -> Db:
        """A hook's query may take as long as `limits.call_seconds` allows."""
        return connect(self._context.settings.mongo, for_hooks=True)

    def with_retries(self, call: Callable[[], T], in_hook: bool = False) -> T:
        """Repeat the call until no outage interrupts it. The scheduler limits the wait."""
        thread, pause, own_faults = threading.get_ident(), 0.0, 0
        send = self._context.channel.send
        try:
            while True:
                try:
                    return call()
                except errors.PyMongoError as error:
                    if not is_outage(error):
                        raise
                    self._context.board.slot.clear()
                    if in_hook and _may_be_the_hooks(error) and self._answers():
                        own_faults += 1  # Such as a query that always outlasts its own timeout.
                        if own_faults == _TRIES_WHILE_SERVER_IS_WELL:
                            raise
                    waiting = Waiting(thread, f"MongoDB ({brief(error)})", True)
                    lost_contact = in_hook and isinstance(error, errors.ConnectionFailure)
                send(waiting)
                time.sleep(pause := min(2.0, 2 * pause + 0.05))
                if lost_contact:  # The hook's next call may be long, and is no part of the outage.
                    while not self._answers():
                        send(waiting)
                        time.sleep(pause)
                    send(Resumed(thread))
        finally:
            if pause:
                send(Resumed(thread))

    def hook(self, call: Callable[[], T]) -> T:
        """`with_retries`, for the user's code."""
        self._hooks_running.add(threading.get_ident())
        self._hook_started.set()
        try:
            return self.with_retries(call, in_hook=True)
        finally:
            self._hooks_running.discard(threading.get_ident())

    def _answers(self) -> bool:
        with contextlib.suppress(errors.OperationFailure):  # A refusal is an answer.
            try:
                self._own.command("ping")
            except (errors.ConnectionFailure, errors.ConfigurationError):
                return False
        return True

    def _watch(self) -> None:
        board = self._context.board
        while self._context.settings.mongo.uri and self._hook_started.wait():
            self._hook_started.clear()
            while self._hooks_running:
                time.sleep(min(1.0, self._context.settings.limits.call_seconds / 4))
                board.doubt(True)
                started = time.monotonic()
                if not self._answers() or time.monotonic() - started > 1:
                    board.excuse()
                    continue
                board.doubt(False)
            board.doubt(False)
