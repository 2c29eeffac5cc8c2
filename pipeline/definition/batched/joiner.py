"""Decides whether a hook's records run one at a time, or together with their calls joined."""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from pipeline.definition.batched.wrapper import Batched, name_of, this_thread
from pipeline.definition.shipping import dump_items

if TYPE_CHECKING:
    from pipeline.definition.batched.calls import Call
    from pipeline.definition.batched.shared import Watch

_LONGEST_PAUSE = 2**12  # Records between two auditions, which cost about a millisecond each.
_PAUSE_WORTH_TELLING = 8  # A lazy import or a cache may change things a few times, and then rest.


class Unfinished(NamedTuple):
    """In place of a result: what the record raised, or None if it must run again."""

    error: BaseException | None = None


AGAIN = Unfinished()


class Tally(Struct):
    """Of one batched function."""

    name: str
    function: Any
    changes_arguments: bool = False
    asked: int = 0
    made: int = 0
    obstacle: str = ""


class Joiner:
    """Records run one at a time, as in the loop, until one calls a batched function. The next
    has an audition: it runs alone and watched. If it changes nothing shared, the rest take turns.
    A change ends that for a number of records, which doubles each time.

    Threads share a joiner without a lock: a race can only bring an audition forward or delay it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Callable[[Any], tuple[Any, ...]],
        is_shared: Callable[[BaseException], bool],
        warn: Callable[[str], None],
    ) -> None:
        """`is_shared` tells the errors that are no record's fault, such as a lack of memory."""
        self._function, self._arguments, self._warn = function, arguments, warn
        self.is_shared: Callable[[BaseException], bool] = lambda error: (
            not isinstance(error, Exception | SystemExit) or is_shared(error)
        )
        self.tallies: dict[object, Tally] = {}
        self.one_at_a_time = True
        self.conflict = ""  # Why the records last stopped taking turns.
        self._pause, self._next_pause = 0, 1
        self._local = threading.local()

    def run(self, items: Sequence[Any]) -> list[Any]:
        """A result or an `Unfinished` for each. A lone item's error is raised."""
        if len(items) == 1:
            return [self._run_alone(self._arguments(items[0]))]
        from pipeline.definition.batched.turns import Turns

        turns = Turns(self, self._watch(), vars(self._local).setdefault("idle", []))
        results = turns.run(self._function, list(map(self._arguments, items)))
        if turns.conflict:
            self._stop_joining(_changes(turns.conflict))
        else:
            self._next_pause = max(1, self._next_pause // 2)
        return results

    def may_wait(self, call: "Call", caller: FrameType) -> bool:
        tally = self.tallies.get(call.to._batched_label)
        if tally is None or call.size == 0:
            return False
        if not (obstacle := call.obstacle(caller, _ALONE, tally.changes_arguments)):
            return True
        if not tally.obstacle:
            self._warn(f"calls to {tally.name} are not joined: {obstacle}")
        tally.obstacle = obstacle
        return False

    def make_alone(self, call: "Call") -> Any:
        label = call.to._batched_label
        is_first = label not in self.tallies
        before = _pickled(call.columns) if is_first else None
        outer, this_thread.take_call = this_thread.take_call, None
        try:
            result = call.make_alone()
        finally:
            this_thread.take_call = outer
        if is_first:
            changes = before != _pickled(call.columns)
            self.tallies[label] = Tally(call.name, call.to.__wrapped__, changes)
        self.count(call, 1, 1)
        return result

    def count(self, call: "Call", asked: int, made: int) -> None:
        tally = self.tallies[call.to._batched_label]
        tally.asked += asked
        tally.made += made

    def _run_alone(self, arguments: tuple[Any, ...]) -> Any:
        self._pause -= 1
        due = self.one_at_a_time and self.tallies and self._pause < 0
        watch = self._watch() if due else None
        changed: list[str] = []
        joinable: list[bool] = []

        def take_call(to: Batched, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            from pipeline.definition.batched.calls import Call

            call = Call(to, args, kwargs)
            if watch:
                changed.append(watch.changed())
                joinable.append(self.may_wait(call, sys._getframe(2)))
            return self.make_alone(call)

        outer, this_thread.take_call = this_thread.take_call, take_call
        try:
            result = self._function(*arguments)
        finally:
            this_thread.take_call = outer
        if not watch:
            return result
        if name := next(filter(None, changed), "") or watch.changed():
            self._stop_joining(_changes(name))
        elif watch.unwatchable:
            self._stop_joining(f"calls {watch.unwatchable}, which affects every record")
        elif joinable and not any(joinable):
            self._stop_joining("")
        else:
            self.one_at_a_time, self.conflict = False, ""
        return result

    def _watch(self) -> "Watch":
        from pipeline.definition.batched.shared import Watch

        watch, known = getattr(self._local, "watch", (None, 0))
        if watch is None or known != len(self.tallies) or watch.changed():
            wrapped = [each.function for each in list(self.tallies.values())]
            watch = Watch(self._function, wrapped)
            self._local.watch = watch, len(wrapped)
        return watch  # type: ignore[no-any-return]

    def _stop_joining(self, what_it_does: str) -> None:
        self.one_at_a_time, self._pause = True, self._next_pause - 1
        self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
        self.conflict = what_it_does and (
            f"{name_of(self._function)} {what_it_does}, so its records run one at a time. "
            "Keep that in a local variable, or move it into the batched function."
        )
        if self.conflict and self._next_pause >= _PAUSE_WORTH_TELLING:
            self._warn(f"calls are not joined: {self.conflict}")


_ALONE = Joiner._run_alone.__code__


def _changes(name: str) -> str:
    return f"changes or holds {name}, which the records share"


def _pickled(columns: list[Any]) -> bytes | None:
    with contextlib.suppress(Exception):
        return dump_items(columns)
    return None
