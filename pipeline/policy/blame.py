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


class Replay(NamedTuple):
    pick: Sequence[int]
    careful: bool = False
    strikes: int = 0


def split(group: Sequence[T], failure_rate: float = 0.0) -> list[Sequence[T]]:
    """What to try after a group raised: halves while failures are rare, smaller as they rise."""
    size = (len(group) + 1) // 2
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
    if task.careful and len(task.pick) == 1:
        strikes = task.strikes + _WEIGHT[cause]
        return ([], suspects) if strikes >= _GUILTY else ([task._replace(strikes=strikes)], [])
    if cause == "killed" and not task.strikes and not task.careful:
        return [task._replace(strikes=1)], []
    if task.careful and running is None:
        return [Replay(half, careful=True) for half in split(suspects)], []

    cleared = set(suspects)
    others = [index for index in task.pick if index not in cleared]
    untried = [index for index in others if task.careful and index > suspects[0]]
    passed = others[: len(others) - len(untried)]
    replays = [Replay(untried, careful=True), Replay(passed)]
    replays = [replay for replay in replays if replay.pick]
    if cause == "hung" and alone and len(suspects) == 1:  # Waiting that long again proves no more.
        return replays, suspects
    return [Replay(suspects, careful=True), *replays], []
