"""What a consumer does about a batch whose call has raised."""

from enum import Enum, auto
from typing import NamedTuple


class Fault(NamedTuple):
    """An error as text alone, since the exception would keep its batch's tensors alive."""

    error: str
    traceback: str
    is_out_of_memory: bool
    is_doubtful: bool  # It may mean a lack of memory, or as well an input that cannot work.


class Remedy(Enum):
    NARROW_DOWN = auto()  # Try smaller groups, until the bad record is alone.
    SHRINK = auto()  # Try halves, and cut smaller batches from now on.
    RETRY_ALONE = auto()  # Try it again while no other lane uses the device.
    WAIT_FOR_ROOM = auto()  # The same, once other programs have freed some memory.
    FAIL = auto()
    FAIL_AS_TOO_LARGE = auto()


def remedy_for(fault: Fault, items: int, was_alone: bool, may_fit_later: bool) -> Remedy:
    """`was_alone` says that this was already a retry with the device to itself."""
    if not fault.is_out_of_memory:
        return Remedy.FAIL if items == 1 else Remedy.NARROW_DOWN
    if items > 1:
        return Remedy.SHRINK
    if not was_alone:
        return Remedy.RETRY_ALONE
    if may_fit_later:
        return Remedy.WAIT_FOR_ROOM
    return Remedy.FAIL if fault.is_doubtful else Remedy.FAIL_AS_TOO_LARGE
