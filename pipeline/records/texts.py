"""A text as a record, for callers that want nothing but its vector."""

from typing import Any

from msgspec import Struct

TOKENS = "_tokens"  # In its result: how many it had.


class BareText(dict[str, Any]):
    """It is never split into passages, and none of it is kept."""


class Embeds(Struct, frozen=True):
    """How to ask a job for a vector."""

    model: str
    text: str  # The record's field.
    into: str  # The result's.
