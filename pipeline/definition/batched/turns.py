"""Runs a batch's records in turns. Each is a greenlet, which waits in its call for the others."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from types import FrameType
from typing import Any, Protocol

from greenlet import GreenletExit, getcurrent, greenlet

from pipeline.core.errors import NOT_RUN, BadRecord, Blame, Surroundings
from pipeline.definition.batched import blocks
from pipeline.definition.batched.calls import NO_ANSWER, BatchedCall
from pipeline.definition.batched.joining import JoinedFunction
from pipeline.definition.batched.watch import Watch
from pipeline.definition.batched.wrapper import Batched, this_thread
from pipeline.definition.snapshots import snapshot


class CallKeeper(Protocol):
    surroundings: Surroundings

    def function_of(self, call: BatchedCall) -> JoinedFunction: ...

    def may_wait(self, call: BatchedCall, caller: FrameType) -> bool: ...

    def make_alone(self, call: BatchedCall) -> Any: ...


def _serve(task: list[Any]) -> None:
    """A greenlet's life. It runs record after record, as making one costs more than a record."""
    while True:
        try:
            outcome = [snapshot(task[0](*task.pop()))]
        except GreenletExit:
            return
        except BaseException as error:
            outcome = [error]
        task = getcurrent().parent.switch(outcome)  # type: ignore[union-attr]


class Turns:
    """Once something shared has changed, no further record starts and none waits again."""

    def __init__(self, keeper: CallKeeper, watch: Watch, idle: list[greenlet]) -> None:
        self._keeper, self._watch, self._idle = keeper, watch, idle
        self._readings = watch.readings
        self._running: greenlet | None = None
        self._modes = blocks.modes()
        self._waiting: list[tuple[int, greenlet, BatchedCall]] = []
        self._under_way: dict[greenlet, int] = {}
        self._results: list[Any] = []
        self._disturbed: list[int] = []
        self.changed = self.overwritten = ""  # The names of shared values.

    def run(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """For each record its result, what it raised, or NOT_RUN."""
        self._results = [NOT_RUN] * len(arguments)
        outer, this_thread.take_call = this_thread.take_call, self._take_call
        try:
            self._start(function, arguments)
            while self._waiting:
                self._resume()
        finally:
            this_thread.take_call, self._running = None, None
            for record in self._under_way:  # There are some only after an error that ends the run.
                with contextlib.suppress(Exception):
                    record.throw()
            this_thread.take_call = outer
        for at in self._disturbed:
            self._results[at] = BadRecord(
                f"Another record overwrote {self.overwritten} while this one waited in a batched "
                "call, so its result may be wrong. Keep that in a local variable, and run it again."
            )
        return self._results

    def _start(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> None:
        me, idle = getcurrent(), self._idle
        for at, each in enumerate(arguments):
            record = idle.pop() if idle else greenlet(_serve)
            record.parent, record.gr_context = me, copy_context()
            self._under_way[record] = at
            self._give_turn(at, record, [function, each])
            if at == 0:  # What every record changes shows now, before any other has started.
                self.changed = self.changed or self._readings.changed()
            if self.changed:
                return
        self._look_thoroughly(range(len(arguments)))

    def _resume(self) -> None:
        waiting, self._waiting = self._waiting, []
        alike: dict[object, list[BatchedCall]] = defaultdict(list)
        for _, _, call in waiting:
            alike[call.key].append(call)
        for calls in alike.values():
            self._keeper.function_of(calls[0]).answer(calls)
        # In a loop too, the function or another thread may change things during a call.
        self.changed = self.changed or self._readings.changed_at_a_glance()
        for at, record, _ in waiting:
            self._give_turn(at, record, None)
        self._look_thoroughly([at for at, _, _ in waiting])

    def _give_turn(self, at: int, record: greenlet, task: list[Any] | None) -> None:
        was_calm, self._running = not self.changed, record
        outcome = record.switch(task)
        self._running = None
        if type(outcome) is BatchedCall:
            self._waiting.append((at, record, outcome))
            return
        del self._under_way[record]
        self._idle.append(record)
        self._results[at] = result = outcome.pop()
        if isinstance(result, BaseException) and (
            self._keeper.surroundings.blame(result) is Blame.FATAL
        ):
            raise result
        if was_calm and (name := self.changed or self._readings.changed_at_a_glance()):
            self._note_change(name, self._under_way.values())

    def _look_thoroughly(self, positions: Sequence[int]) -> None:
        """This cannot tell who made a change, so it may have disturbed any who had a turn."""
        if not self.changed and (name := self._readings.changed()):
            self._note_change(name, positions if len(positions) > 1 else ())

    def _note_change(self, name: str, others: Iterable[int]) -> None:
        self.changed, self.overwritten = name, self._readings.overwritten()
        if self.overwritten:
            self._disturbed = list(others)

    def _take_call(self, to: Batched, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getcurrent() is not self._running:  # One batched function calls another.
            return to.__wrapped__(*args, **kwargs)
        call = BatchedCall(to, args, kwargs)
        self.changed = self.changed or self._readings.changed_at_a_glance()
        if not self._keeper.may_wait(call, sys._getframe(2)) or self.changed:
            return self._keeper.make_alone(call)
        call.set_aside(self._watch.private_variables)
        driver: Any = getcurrent().parent
        if call.modes == self._modes:
            driver.switch(call)
        else:
            with blocks.under(self._modes):
                driver.switch(call)
        if call.error is not None:
            raise call.error
        return self._keeper.make_alone(call) if call.result is NO_ANSWER else call.result
