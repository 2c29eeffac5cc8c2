"""Decides whether a hook's records run one at a time, or together with their calls joined."""

import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from pipeline.definition.batched.tally import Tally
from pipeline.definition.batched.wrapper import Batched, name_of, this_thread

if TYPE_CHECKING:
    from pipeline.definition.batched.calls import Call
    from pipeline.definition.batched.shared import Watch

T = TypeVar("T")

_LONGEST_PAUSE = 2**12  # Records between two auditions, which cost about a millisecond each.
_PAUSE_WORTH_TELLING = 16  # A lazy import or a cache may change things a few times, and then rest.


class Unfinished(NamedTuple):
    """In place of a result: what the record raised, or None if it must run again."""

    error: BaseException | None = None


AGAIN = Unfinished()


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
        pairs: bool = False,
    ) -> None:
        """`is_shared` tells the errors that are no record's fault, such as a lack of memory.
        With `pairs`, a result is the item and what the function made of it.
        """
        self._pairs = pairs
        self._function, self._arguments, self._warn = function, arguments, warn
        self.is_shared: Callable[[BaseException], bool] = lambda error: (
            not isinstance(error, Exception | SystemExit) or is_shared(error)
        )
        self.tallies: dict[object, Tally] = {}
        self.one_at_a_time = True
        self.conflict = ""  # Why the records last stopped taking turns.
        self._pause, self._next_pause = 0, 1
        self._local = threading.local()
        self._suspects: set[str] = set()  # What has changed once is read at every turn.

    def run(self, items: Sequence[Any]) -> list[Any]:
        """A result or an `Unfinished` for each. A lone item's error is raised."""
        alone = len(items) == 1
        results = [self._run_alone(self._arguments(items[0]))] if alone else self._run_all(items)
        if not self._pairs:
            return results
        pairs = zip(items, results, strict=True)
        return [found if type(found) is Unfinished else (item, found) for item, found in pairs]

    def _run_all(self, items: Sequence[Any]) -> list[Any]:
        from pipeline.definition.batched.turns import Turns

        turns = Turns(self, self._watch(), vars(self._local).setdefault("idle", []))
        results = turns.run(self._function, list(map(self._arguments, items)))
        if turns.conflict:
            self._suspects.add(turns.conflict)
            self._stop_joining(_changes(turns.conflict))
        else:
            self._next_pause = max(1, self._next_pause // 2)
        return results

    def may_wait(self, call: "Call", caller: FrameType) -> bool:
        if call.size == 0:
            return False
        tally = self.tally_of(call)
        if not (obstacle := call.obstacle(caller, _ALONE, tally.changes_arguments)):
            return True
        if not tally.obstacle:
            self._warn(f"calls to {tally.name} are not joined: {obstacle}")
        tally.obstacle = obstacle
        return False

    def make_alone(self, call: "Call") -> Any:
        tally = self.tally_of(call)
        tally.asked += 1
        outer, this_thread.take_call = this_thread.take_call, None
        try:
            return tally.make(call.make_alone, call.columns)
        finally:
            this_thread.take_call = outer

    def tally_of(self, call: "Call") -> Tally:
        if (tally := self.tallies.get(label := call.to._batched_label)) is None:
            tally = self.tallies[label] = Tally(call.name, call.to.__wrapped__)
        return tally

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
        if watch is None or known != len(self.tallies) + len(self._suspects) or watch.changed():
            wrapped = [each.function for each in list(self.tallies.values())]
            watch = Watch(self._function, wrapped, self._suspects)
            self._local.watch = watch, len(wrapped) + len(self._suspects)
        return watch

    def _stop_joining(self, what_it_does: str) -> None:
        self.one_at_a_time, self._pause = True, self._next_pause - 1
        self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
        self.conflict = what_it_does and (
            f"{name_of(self._function)} {what_it_does}, so its records run one at a time. "
            "Keep that in a local variable, or move it into the batched function."
        )
        if self.conflict and self._next_pause >= _PAUSE_WORTH_TELLING:
            self._warn(f"calls are not joined: {self.conflict}")


def sort_out(
    members: Sequence[T], results: list[Any], fail: Callable[[T, BaseException], None]
) -> tuple[Sequence[T], list[Any], list[T]]:
    """The members that have a result, their results, and the members that must run again."""
    if Unfinished not in map(type, results):
        return members, results, []
    finished, kept, again = [], [], []
    for member, result in zip(members, results, strict=True):
        if type(result) is not Unfinished:
            finished.append(member)
            kept.append(result)
        elif result.error is None:
            again.append(member)
        else:
            fail(member, result.error)
    return finished, kept, again


_ALONE = Joiner._run_alone.__code__


def _changes(name: str) -> str:
    return f"changes or holds {name}, which the records share"
