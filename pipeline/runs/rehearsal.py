"""For `try`: whether the batched calls of a hook can be joined, and give the same results if so."""

from collections.abc import Mapping
from typing import Any

from pipeline.core import log
from pipeline.core.errors import describe
from pipeline.definition.batched.joiner import Joiner, Unfinished
from pipeline.definition.snapshots import snapshot

_TOLERANCE = 1e-2  # Half precision differs by nearly this much between batch sizes.


class Rehearsal:
    def __init__(self, hook: str, joiner: Joiner) -> None:
        self._hook, self._joiner = hook, joiner
        self._items: list[Any] = []
        self._results: list[Any] = []

    def one_by_one(self, items: list[Any]) -> list[Any]:
        kept = list(map(snapshot, items))
        results = [snapshot(self._joiner.run([item])[0]) for item in items]
        self._items += kept
        self._results += map(snapshot, results)
        return results

    def conclude(self) -> None:
        joiner, hook = self._joiner, self._hook
        if not joiner.tallies:
            if hook == "infer" and self._items:
                log.say("infer called no pipeline.batched function, so no calls would be joined.")
        elif joiner.conflict:
            log.say(f"In {hook}, calls were not joined: {joiner.conflict}")
        elif len(self._items) < 2:
            log.say(f"In {hook}, calls were not joined: that takes two records or more.")
        else:
            self._together()

    def _together(self) -> None:
        joiner, hook = self._joiner, self._hook
        for tally in joiner.tallies.values():
            tally.asked = tally.made = 0
        try:
            results = joiner.run(self._items)
        except Exception as error:
            results = [Unfinished(error)]
        if errors := [each.error for each in results if type(each) is Unfinished and each.error]:
            log.warn(f"{hook} fails when its calls are joined: {describe(errors[0])}")
            return
        if joiner.conflict:
            log.say(f"In {hook}, calls were not joined: {joiner.conflict}")
            return
        for tally in joiner.tallies.values():
            calls = f"In {hook}, {log.amount(tally.asked, 'call')} to {tally.name}"
            why = tally.obstacle or "no two had the same shapes, types and other arguments."
            were = "was" if tally.asked == 1 else "were"
            joined = tally.made < tally.asked
            log.say(
                f"{calls} {were} "
                + (f"joined into {tally.made}." if joined else f"not joined: {why}")
            )
        if not _is_close(results, self._results):
            log.warn(
                f"{hook} gave other results with its calls joined. Unless it is random, a batched "
                "function lets one row depend on others, as scaling by the batch's maximum does."
            )


def _is_close(one: Any, other: Any) -> bool:
    """Objects that are not plain data pass, as they may have no equality."""
    if hasattr(one, "tolist") and hasattr(other, "tolist"):
        return _is_close(one.tolist(), other.tolist())
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return _is_close(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_close, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return not abs(one - other) > _TOLERANCE * max(1.0, abs(one))
    return not isinstance(one, str | bytes | int | None) or bool(one == other)
