"""Decides whether a hook's records run one at a time, or in turns with their calls joined."""

import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from pipeline.core.errors import NOT_RUN, Blame, Surroundings
from pipeline.definition.batched import blocks
from pipeline.definition.batched.calls import BatchedCall
from pipeline.definition.batched.joining import JoinedFunction
from pipeline.definition.batched.turns import Turns
from pipeline.definition.batched.watch import Watch
from pipeline.definition.batched.wrapper import Batched, name_of, this_thread

_LONGEST_PAUSE = 2**12  # Records between two watched ones, which cost about a millisecond each.
_PAUSE_WORTH_TELLING = 16  # A lazy import or a cache may change things a few times, and then rest.


class Joiner:
    """Records run one at a time, as in the loop, until one calls a batched function. The next runs
    alone and watched. If it changes nothing shared, the rest take turns. A change ends that for a
    number of records, which doubles each time.

    Threads share a joiner without a lock: a race can only move the watched record by a few places.
    """

    def __init__(self, function: Callable[..., Any], surroundings: Surroundings) -> None:
        self._function, self.surroundings = function, surroundings
        self.functions: dict[object, JoinedFunction] = {}
        self.one_at_a_time = True
        self.conflict = ""  # Why the records last stopped taking turns.
        self._pause: float = 0
        self._next_pause = 1
        self._local = threading.local()

    def run(self, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Each record's result, error or NOT_RUN. A lone record's error is raised."""
        self._local.loop = blocks.running_loop()
        if len(arguments) == 1:
            return [self._run_alone(arguments[0])]
        turns = Turns(self, self._watch(), vars(self._local).setdefault("idle", []))
        results = turns.run(self._function, arguments)
        if turns.changed:
            self._pause_joining(_changes(turns.changed), for_good=bool(turns.overwritten))
        elif all(each.is_refused for each in self.functions.values()):
            self._pause_joining("")
        else:
            self._next_pause = max(1, self._next_pause // 2)
        for at, result in enumerate(results):
            if isinstance(result, BaseException) and self._is_for_the_stage(result):
                # The stage waits for memory or a server, and only a lone record's error reaches it.
                results[at], self.one_at_a_time = NOT_RUN, True
                self._pause = max(0, self._pause) + 1
        return results

    def function_of(self, call: BatchedCall) -> JoinedFunction:
        if (function := self.functions.get(label := call.to._batched_label)) is None:
            function = self.functions[label] = JoinedFunction(
                call, self._function, self.surroundings
            )
        return function

    def may_wait(self, call: BatchedCall, caller: FrameType) -> bool:
        """It counts the call, so ask once for each."""
        function = self.function_of(call)
        function.asked += 1
        return self._has_no_obstacle(call, caller) and function.may_be_joined

    def make_alone(self, call: BatchedCall) -> Any:
        outer, this_thread.take_call = this_thread.take_call, None
        try:
            return self.function_of(call).make_alone(call)
        finally:
            this_thread.take_call = outer

    def _is_for_the_stage(self, error: BaseException) -> bool:
        return self.surroundings.blame(error) is not Blame.RECORD

    def _has_no_obstacle(self, call: BatchedCall, caller: FrameType) -> bool:
        if not call.columns:
            obstacle = "it gets no list, array or tensor that could be joined."
        elif call.size is None:
            obstacle = (
                "the lists or arrays that it gets differ in length. "
                "Pass what is no batch as a tuple, or bind it with functools.partial."
            )
        elif place := blocks.unknown_block(caller, _RUN_ALONE):
            obstacle = (
                f"it is called inside the `with` block of {place}, which other records would run "
                "in too. Move the block into the batched function, or the call out of it."
            )
        elif blocks.running_loop() is not self._local.loop:
            obstacle = "it is called under an event loop. Call it outside that loop."
        else:
            return call.size > 0
        self.function_of(call).note_obstacle(obstacle)
        return False

    def _run_alone(self, arguments: tuple[Any, ...]) -> Any:
        self._pause -= 1
        watch = self._watch() if self.one_at_a_time and self.functions and self._pause < 0 else None
        changed = watch.readings.in_depth() if watch else None
        changes: list[str] = []
        joinable: list[bool] = []

        def take_call(to: Batched, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            call = BatchedCall(to, args, kwargs)
            (function := self.function_of(call)).asked += 1
            if changed is None:
                return self.make_alone(call)
            changes.append(changed())
            is_free = self._has_no_obstacle(call, sys._getframe(2))
            result = self.make_alone(call)
            joinable.append(is_free and not function.is_refused)
            return result

        outer, this_thread.take_call = this_thread.take_call, take_call
        try:
            result = self._function(*arguments)
        finally:
            this_thread.take_call = outer
        if watch is None or changed is None:
            return result
        if watch.unwatchable:
            self._pause_joining(watch.unwatchable, for_good=True)
        elif name := next(filter(None, changes), "") or changed():
            self._pause_joining(_changes(name))
        elif joinable and not any(joinable):
            self._pause_joining("")
        else:
            self.one_at_a_time, self.conflict = False, ""
        return result

    def _watch(self) -> Watch:
        watch, known = getattr(self._local, "watch", (None, 0))
        if watch is None or known != len(self.functions) or watch.readings.changed():
            wrapped = [each.function for each in list(self.functions.values())]
            watch = Watch(self._function, wrapped)
            self._local.watch = watch, len(wrapped)
        return watch

    def _pause_joining(self, what_it_does: str, for_good: bool = False) -> None:
        self.one_at_a_time = True
        self._pause = float("inf") if for_good else self._next_pause - 1
        self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
        self.conflict = what_it_does and (
            f"{name_of(self._function)} {what_it_does}, so its records run one at a time. "
            "Keep that in a local variable, or move it into the batched function."
        )
        if self.conflict and (for_good or self._next_pause >= _PAUSE_WORTH_TELLING):
            self.surroundings.warn(f"calls are not joined: {self.conflict}")


_RUN_ALONE = Joiner._run_alone.__code__


def _changes(name: str) -> str:
    return f"changes or holds {name}, which the records share"
