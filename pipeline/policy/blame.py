"""Narrows a failure down to the record that causes it."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from pipeline.protocol.messages import Cause

T = TypeVar("T")

# What a death weighs against a record that was running on its own; 4 convicts. Anyone can send a
# SIGKILL, the kernel's memory killer included, so that takes the most repeats.
_WEIGHT: dict[Cause, int] = {"killed": 1, "memory": 2, "crashed": 4, "hung": 4}
_GUILTY = 4


_WAYS = 8  # Each level costs a death, and so a model's load. Each way costs only a call.


class Replay(NamedTuple):
    pick: Sequence[int]
    isolated: bool = False  # Nothing else runs in the process meanwhile.
    singly: bool = False  # One record a call.
    strikes: int = 0


def split(group: Sequence[T], failure_rate: float = 0.0, ways: int = 2) -> list[Sequence[T]]:
    """What to try after a group raised: halves while failures are rare, smaller as they rise."""
    size = -(-len(group) // ways)
    if failure_rate > 0:
        size = max(1, math.floor(min(size, 0.5 / failure_rate)))
    return [group[start : start + size] for start in range(0, len(group), size)]


def after_death(
    task: Replay, running: Sequence[int] | None, cause: Cause, alone: bool
) -> tuple[list[Replay], list[int]]:
    """What to replay of a dead worker's task, and which of its records are guilty.

    `running` holds the records that were inside a hook, or None if any might be the cause.
    `alone` says that nothing else was running in the process.
    """
    suspects = list(task.pick if running is None else sorted(set(running)))
    if cause == "innocent" or not suspects:
        return [task], []
    if task.isolated and len(task.pick) == 1:
        strikes = task.strikes + _WEIGHT[cause]
        return ([], suspects) if strikes >= _GUILTY else ([task._replace(strikes=strikes)], [])
    if cause == "killed" and not task.strikes and not task.isolated:
        return [task._replace(strikes=1)], []

    cleared = set(suspects)
    others = [index for index in task.pick if index not in cleared]
    untried = [index for index in others if task.singly and index > suspects[0]]
    passed = others[: len(others) - len(untried)]
    replays = [each for each in (Replay(untried, True, True), Replay(passed)) if each.pick]
    if cause == "hung" and alone and len(suspects) == 1:  # Waiting that long again proves no more.
        return replays, suspects
    if cause == "hung" and not task.singly:  # Each level would cost the whole time limit.
        return [Replay(suspects, True, True), *replays], []
    groups = split(suspects, ways=_WAYS)
    return [*(Replay(each, True, task.singly or len(each) == 1) for each in groups), *replays], []
