"""How many workers a stage gets."""

import math
import statistics

from msgspec import Struct
from msgspec.structs import replace

_FULL_INTERPRETER = 0.8  # A process that uses this share of a core is bound by Python.
_SPARE_DEVICE = 0.6  # A GPU that computes for less of the time has room for another consumer.
MOST_THREADS = 48  # In one process.
MOST_PROCESSES = 512
# A stage grows when this share of its time is busy, and shrinks under the next, toward the last.
_SATURATED = 0.85
_SLACK = 0.42
_AIM = 0.6
_FIRST_PATIENCE = 6
_LONGEST_PATIENCE = 96
_MOST_PERIODS_TO_JUDGE = 8
_LONGEST_HOLD = 64
_CHANGED = 0.15
_SPARE_SHARE = 0.06


class Load(Struct, frozen=True):
    """One stage over one period."""

    busy: float  # The share of its slots' time.
    backlog: float  # The share of the time with input waiting and room for output.
    rate: float  # Records a second.


class Bounds(Struct, frozen=True):
    floor: int
    ceiling: int
    usual: int  # Up to this many, slots are never in each other's way.
    stride: int = 2  # How many times over a stage may grow in one step.


class Size(Struct, frozen=True):
    slots: int
    # While the stage is saturated:
    rate: float = 0.0  # The logarithm of its rate, smoothed. It is fixed while a step is judged.
    noise: float = 0.05  # How far one period's rate tends to stray from that.
    proven: float = -math.inf  # The best such rate that it has had for each slot.
    hold: int = 0  # Periods in which to take no step.
    next_hold: int = 0  # It is 0 while steps pay in full. Otherwise steps are smaller.
    # While a step has yet to prove itself:
    before: int = 0  # The slots before the step.
    rates_since: tuple[float, ...] = ()
    # While it has slots to spare:
    slack: tuple[float, ...] = ()  # Each period's busy share.
    patience: int = _FIRST_PATIENCE
    shrunk: bool = False


def resize(size: Size, load: Load, bounds: Bounds) -> Size:
    """Grow a saturated stage, undo a step that did not pay, and shrink slowly."""
    if size.slots > bounds.ceiling:
        return afresh(size, bounds.ceiling)
    rate = math.log(max(load.rate, 1e-9))
    if size.before:
        size = _judged(size, rate) if load.busy >= _SATURATED else _relieved(size)
        if size.before or size.hold:
            return size
    if load.busy >= _SATURATED and load.backlog >= 0.5:
        return _pressed(replace(size, slack=()), rate, bounds)
    if load.busy:
        size = replace(size, proven=max(size.proven, rate - math.log(load.busy * size.slots)))
    slack = (*size.slack, load.busy) if load.busy < _SLACK else ()
    if len(slack) < size.patience:
        return replace(size, slack=slack, hold=max(0, size.hold - 1))
    needed = math.ceil(max(slack) * size.slots / _AIM)
    slots = min(size.slots, max(bounds.floor, needed, size.slots // 2))
    return replace(afresh(size, slots), shrunk=size.shrunk or slots < size.slots)


def reason(size: Size, resized: Size, bounds: Bounds) -> str:
    """Why `resize` changed the number of slots."""
    if size.slots > bounds.ceiling:
        return "the cores or the memory had no room for more"
    if resized.before:
        grew = resized.slots > size.slots
        return "all were busy, with work waiting" if grew else "they seemed to slow each other"
    return "the last step did not pay" if size.before else "they were mostly idle"


def afresh(size: Size, slots: int) -> Size:
    return Size(slots, proven=size.proven, noise=size.noise, patience=size.patience)


def _relieved(size: Size) -> Size:
    """The stage no longer holds the others back, so its slots were not in each other's way."""
    return replace(afresh(size, size.slots), proven=size.rate - math.log(size.before))


def _judged(size: Size, rate: float) -> Size:
    """Keep the last step or undo it, as soon as its effect stands out from the noise."""
    rates = (*size.rates_since, rate)
    gain, hoped = statistics.fmean(rates) - size.rate, math.log(size.slots / size.before)
    lead = gain - (0.2 * hoped if hoped > 0 else 0.12 * hoped)
    doubt = 2.5 * size.noise * math.sqrt(1 / len(rates) + 0.2)
    if abs(lead) < doubt and len(rates) < _MOST_PERIODS_TO_JUDGE:
        return replace(size, rates_since=rates)
    judged = replace(size, before=0, rates_since=())
    if lead < 0:
        hold = max(2, size.next_hold)
        proven = size.proven if hoped > 0 else size.rate - math.log(size.before)
        longer = min(_LONGEST_HOLD, 3 * hold)
        return replace(judged, slots=size.before, proven=proven, hold=hold, next_hold=longer)
    if hoped < 0:  # Fewer slots were no worse, so try halving again before growing back.
        judged = replace(judged, proven=math.inf, hold=4, next_hold=_LONGEST_HOLD)
        return replace(judged, rate=size.rate + gain)
    if gain > 0.7 * hoped:
        return replace(judged, rate=size.rate + gain, proven=-math.inf, next_hold=0)
    return replace(judged, rate=size.rate + gain, hold=4, next_hold=max(4, size.next_hold))


def _pressed(size: Size, rate: float, bounds: Bounds) -> Size:
    """The next step for a stage that holds the others back."""
    strayed = abs(rate - size.rate)
    if size.rate and strayed < _CHANGED + 3 * size.noise:
        rate = size.rate + (rate - size.rate) / 4
        size = replace(size, noise=size.noise + (strayed - size.noise) / 8)
    elif size.hold:  # The work or the machine has changed, so an earlier failure says little.
        size = replace(size, hold=3, next_hold=2)
    each = rate - math.log(size.slots)
    size = replace(size, rate=rate, proven=max(size.proven, each), hold=max(0, size.hold - 1))
    at_ceiling = size.slots == bounds.ceiling
    # Slots that get far less done than they once did may be in each other's way.
    crowded = size.slots >= 2 * bounds.usual and each < size.proven - math.log(2.2)
    if crowded and (size.hold == 1 or at_ceiling):
        return replace(size, slots=size.slots // 2, before=size.slots, hold=0)
    if size.hold or at_ceiling:
        return size
    slots = math.ceil(size.slots * (4 / 3 if size.next_hold else bounds.stride))
    slots = min(slots, bounds.ceiling)
    patience = min(_LONGEST_PATIENCE, 4 * size.patience) if size.shrunk else size.patience
    return replace(size, slots=slots, before=size.slots, patience=patience, shrunk=False)


def is_short_of_cores(cores: int, used_cores: float, idle_cores: float, bulk: bool) -> bool:
    """Whether no core is idle, and our own work is largely the cause.

    For a `bulk` stage, which makes a few large calls to MongoDB, the load of other programs counts
    as ours, as it is probably the server's.
    """
    return idle_cores < min(0.5, 0.1 * cores) and (bulk or used_cores > 0.3 * cores)


def stride(used_cores: float, idle_cores: float) -> int:
    """A stage that mostly waits can take larger steps, as its slots cost next to nothing."""
    return 4 if 4 * used_cores < idle_cores else 2


def process_ceiling(
    processes: int, cores: int, used_cores: float, idle_cores: float, affordable: int
) -> int:
    """The most processes that a stage may have. More than the cores only if they mostly wait."""
    each = max(used_cores / processes, 0.01)
    more = math.ceil(idle_cores / each) if idle_cores > _SPARE_SHARE * cores else 0
    # On a full host, waiting is hard to tell from wanting a core, so the limit stays low.
    at_least = 4 * cores if each < 0.05 else cores
    return max(1, min(max(at_least, min(MOST_PROCESSES, processes + more)), affordable))


def thread_processes(processes: int, used_cores: float, idle_cores: float, affordable: int) -> int:
    """Threads share an interpreter lock, so add a process once each uses most of a core."""
    if used_cores > 0.7 * processes and idle_cores >= (0.75 if used_cores < 0.85 else 0.15):
        processes += max(1, min(processes, int(idle_cores)) // 2)
    elif used_cores < 0.4 * (processes - 1):
        processes -= 1
    return max(1, min(processes, affordable))


def consumer_cores(cores: int, used_by_others: float, consumers: int, current: int) -> int:
    """Each CPU consumer's share of the cores that the other stages leave wholly or partly free."""
    share = (cores - used_by_others) / consumers
    slack = 0.03 * current
    if current - 1 - slack < share < current + 0.2 + slack:
        return current
    return max(1, min(math.ceil(share - 0.2), math.ceil(cores / consumers)))


def needs_sibling(
    cores_each: float, idle_cores: float, device_load: float, free_bytes: int, held_bytes: int
) -> bool:
    """Whether a consumer with work waiting is held back by its own Python, and another would fit.

    A consumer that waits for the GPU may fill a core too, so the GPU's load must also be low.
    """
    is_held_back = cores_each >= _FULL_INTERPRETER and device_load < _SPARE_DEVICE
    return is_held_back and idle_cores >= _FULL_INTERPRETER and free_bytes > 2 * held_bytes > 0
