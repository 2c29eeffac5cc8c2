"""Runs a batch's records in turns. Each is a greenlet, which waits in its call for the others.

The outcome is always one that a plain loop could give. A record that changes something shared
stops waiting and runs on alone, and those that were waiting, which changed nothing, start again.
"""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any, cast

from greenlet import GreenletExit, getcurrent, greenlet

from pipeline.definition.batched import blocks
from pipeline.definition.batched.calls import Call, answer
from pipeline.definition.batched.joiner import AGAIN, Joiner, Unfinished
from pipeline.definition.batched.shared import Watch
from pipeline.definition.batched.wrapper import Batched, this_thread
from pipeline.definition.snapshots import snapshot


def _serve(task: list[Any]) -> None:
    """A greenlet's life. It runs record after record, as making one costs more than a record."""
    while True:
        try:
            outcome = [snapshot(task[0](*task.pop()))]
        except GreenletExit:
            return
        except BaseException as error:
            outcome = [Unfinished(error)]
        task = getcurrent().parent.switch(outcome)  # type: ignore[union-attr]


class Turns:
    def __init__(self, joiner: Joiner, watch: Watch, idle: list[greenlet]) -> None:
        self._joiner, self._watch, self._idle = joiner, watch, idle
        self._running: greenlet | None = None
        self._modes = blocks.modes()
        self._waiting: list[tuple[int, greenlet, Call]] = []
        self._under_way: set[greenlet] = set()
        self._results: list[Any] = []
        self.conflict = ""  # The name of what changed.

    def run(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        self._results = [AGAIN] * len(arguments)
        outer, this_thread.take_call = this_thread.take_call, self._take_call
        try:
            self._start(function, arguments)
            while self._waiting and not self.conflict:
                self._resume()
        finally:
            this_thread.take_call, self._running = None, None
            for record in self._under_way:
                with contextlib.suppress(Exception):
                    record.throw()
            this_thread.take_call = outer
        return self._results

    def _start(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> None:
        me, idle = getcurrent(), self._idle
        for at, each in enumerate(arguments):
            record = idle.pop() if idle else greenlet(_serve)
            record.parent, record.gr_context = me, copy_context()
            self._under_way.add(record)
            self._give_turn(at, record, [function, each])
            if self.conflict or (at == 0 and self._spoiled([at])):
                return
        self._spoiled(range(len(arguments)))

    def _resume(self) -> None:
        waiting, self._waiting = self._waiting, []
        alike: dict[object, list[Call]] = defaultdict(list)
        for _, _, call in waiting:
            alike[call.key].append(call)
        for calls in alike.values():
            tally = self._joiner.tally_of(calls[0])
            tally.asked += len(calls)
            answer(calls, tally, self._joiner.is_shared)
            if tally.changes_arguments:  # It changed copies, which its callers would not see.
                self.conflict = f"the arguments of {tally.name}"
                return
        # The function may have left something for its caller, as a forward hook does.
        self.conflict = self._watch.changed(thoroughly=False)
        for at, record, _ in waiting:
            if self.conflict:
                break
            self._give_turn(at, record, None)
        self._spoiled([at for at, _, _ in waiting])

    def _give_turn(self, at: int, record: greenlet, task: list[Any] | None) -> None:
        self._running = record
        outcome = record.switch(task)
        self._running = None
        if type(outcome) is Call:
            self._waiting.append((at, record, outcome))
            return
        self._under_way.remove(record)
        self._idle.append(record)
        self._results[at] = result = outcome.pop()
        if type(result) is Unfinished and self._joiner.is_shared(
            error := cast(BaseException, result.error)
        ):
            raise error
        self.conflict = self.conflict or self._watch.changed(thoroughly=False)

    def _spoiled(self, positions: Sequence[int]) -> bool:
        """The slow check cannot tell who made a change, so it voids all who had a turn."""
        if self.conflict or not (name := self._watch.changed()):
            return False
        self.conflict = name
        for at in positions:
            self._results[at] = AGAIN
        return True

    def _take_call(self, to: Batched, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getcurrent() is not self._running:  # One batched function calls another.
            return to.__wrapped__(*args, **kwargs)
        call = Call(to, args, kwargs)
        self.conflict = self.conflict or self._watch.changed(thoroughly=False)
        if self.conflict or not self._joiner.may_wait(call, sys._getframe(2)):
            return self._joiner.make_alone(call)
        call.set_aside(self._watch.private_variables)
        driver: Any = getcurrent().parent
        if call.modes == self._modes:
            driver.switch(call)
        else:
            with blocks.under(self._modes):
                driver.switch(call)
        if call.error is not None:
            raise call.error
        return call.result
