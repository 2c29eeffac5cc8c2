"""How many workers a stage gets."""

import math

from msgspec import Struct
from msgspec.structs import replace

MOST_THREADS = 48  # In one process.
_SATURATED = 0.85
_SLACK = 0.6
_AIM = 0.75
_PATIENCE = 4
_FIRST_HOLD = 8
_LONGEST_HOLD = 128


class Load(Struct, frozen=True):
    """One stage over one period."""

    busy: float  # The share of its slots' time.
    backlog: float  # The share of the time with input waiting and room for output.
    rate: float  # Records a second.


class Size(Struct, frozen=True):
    slots: int
    before: int = 0  # The size before a step that has yet to prove itself.
    rate_before: float = 0.0
    slack_periods: int = 0
    hold: int = 0  # Periods in which not to grow.
    next_hold: int = _FIRST_HOLD
    timid: bool = False  # The last step failed, so the next is smaller.


def resize(size: Size, load: Load, floor: int, ceiling: int) -> Size:
    """Grow a saturated stage, undo a step that did not pay, and shrink slowly."""
    ceiling = max(floor, ceiling)
    if size.slots > ceiling:
        return Size(ceiling)
    saturated = load.busy >= _SATURATED and load.backlog >= 0.5
    if size.before:
        hoped = size.slots / size.before - 1
        if load.busy >= _SATURATED and load.rate < size.rate_before * (1 + hoped / 4):
            longer = min(_LONGEST_HOLD, 2 * size.next_hold)
            hold = size.next_hold if size.timid else 1
            return Size(size.before, hold=hold, next_hold=longer, timid=True)
        size = Size(size.slots)
    if size.hold:
        size = replace(size, hold=size.hold - 1)
    elif saturated and size.slots < ceiling:
        step = max(1, size.slots // 4) if size.timid else size.slots
        slots = min(ceiling, size.slots + step)
        return replace(size, slots=slots, before=size.slots, rate_before=load.rate, slack_periods=0)
    if load.busy >= _SLACK:
        return replace(size, slack_periods=0)
    if size.slack_periods < _PATIENCE:
        return replace(size, slack_periods=size.slack_periods + 1)
    needed = math.ceil(load.busy * size.slots / _AIM)
    return Size(min(size.slots, max(floor, needed, size.slots * 3 // 4)))


def process_ceiling(
    processes: int, cores: int, used_cores: float, idle_cores: float, affordable: int
) -> int:
    """The most processes that a stage may have. More than the cores only if they mostly wait."""
    each = max(used_cores / processes, 0.02)
    by_cpu = max(cores, min(8 * cores, processes + int(max(0.0, idle_cores - 0.25) / each)))
    return max(1, min(by_cpu, affordable))


def thread_processes(processes: int, used_cores: float, idle_cores: float, affordable: int) -> int:
    """Threads share an interpreter lock, so a stage that nears a core a process gets another."""
    if used_cores > 0.7 * processes and idle_cores >= 0.75:
        processes += max(1, min(processes, int(idle_cores)) // 2)
    elif used_cores < 0.3 * (processes - 1):
        processes -= 1
    return max(1, min(processes, affordable))


def consumer_cores(cores: int, used_by_others: float, consumers: int, current: int) -> int:
    """The cores for each consumer on the CPU. It changes only on a clear difference."""
    share = (cores - used_by_others) / consumers
    return current if abs(share - current) < 0.75 else max(1, round(share))
