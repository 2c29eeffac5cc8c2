"""Texts as records: one with nothing else, for callers that want only its vector, and none."""

from typing import Any

from msgspec import Struct

from pipeline.records.identity import MISSING, field

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200c\u200d\u2060\ufeff"))
TOKENS = "_tokens"  # In its result: how many it had.


class BareText(dict[str, Any]):
    """It is never split into passages, and none of it is kept."""


def is_blank(document: dict[str, Any], path: str) -> bool:
    """Whether the field is missing, null, or nothing but white space."""
    value = field(document, path)
    if isinstance(value, str):
        return not value.strip() or (
            not value.isascii() and not value.translate(_INVISIBLE).strip()
        )
    return value is MISSING or value is None


class Embeds(Struct, frozen=True):
    """How to ask a job for a vector."""

    model: str
    text: str  # The record's field.
    into: str  # The result's.
