"""The stages, and how they differ."""

from collections.abc import Collection
from enum import IntEnum, StrEnum
from typing import NamedTuple


class Stage(StrEnum):
    INPUT = "input"
    PREPROCESS = "preprocess"
    LOOKUP = "lookup"
    INFER = "infer"
    WRITE = "write"


class Traits(NamedTuple):
    threaded: bool  # A process works on several tasks at once.
    bulk: bool  # It runs no hook for records, and waits only for our own large calls to MongoDB.
    disposable: bool  # Killing it costs less than finishing work that nobody wants any more.
    target_seconds: float  # For a task: enough to hide a hand-over, and cheap to replay.


# A job's own `write` makes that stage not bulk, and not threaded unless the job is thread_safe.
TRAITS = {
    Stage.INPUT: Traits(threaded=True, bulk=True, disposable=True, target_seconds=2.0),
    Stage.PREPROCESS: Traits(threaded=False, bulk=False, disposable=True, target_seconds=0.25),
    Stage.LOOKUP: Traits(threaded=True, bulk=False, disposable=True, target_seconds=2.0),
    Stage.INFER: Traits(threaded=False, bulk=False, disposable=False, target_seconds=1.0),
    Stage.WRITE: Traits(threaded=True, bulk=True, disposable=False, target_seconds=2.0),
}


def stages_of(hooks: Collection[str]) -> list[Stage]:
    """A job's stages between input and write."""
    return [Stage.PREPROCESS, *(stage for stage in (Stage.LOOKUP, Stage.INFER) if stage in hooks)]


class Priority(IntEnum):
    """The lower goes first in every stage."""

    CALL = 0  # Someone is waiting for it.
    CHANGE = 1  # It keeps results up to date.
    BULK = 2
