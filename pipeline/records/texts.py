"""The texts in a record, and a record that is nothing but a text."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from pipeline.records.identity import MISSING, field

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200c\u200d\u2060\ufeff"))
# What a text job counts for the closing lines of a run. The last is followed by a field's name.
TEXTS, CUT_TEXTS, LACKING = "texts", "cut texts", "lacking "
TOKENS = "_tokens"  # In its result: how many it had.


class BareText(dict[str, Any]):
    """It is never split into passages, and none of it is kept."""


class SearchText(str):
    """In a record's place: a query, which a job embeds as `pipeline.search` would."""


def is_blank(document: dict[str, Any], paths: Sequence[str]) -> bool:
    """Whether each of the fields is missing, null, or nothing but white space."""
    return all(has_nothing(value) for path in paths for value in values_named(document, path))


def has_nothing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip() or not (value.isascii() or value.translate(_INVISIBLE).strip())
    return value is None


def values_named(record: dict[str, Any], names: str) -> list[Any]:
    """The values of a field, or else of the fields with commas between them, arrays flattened."""
    if (whole := field(record, names)) is not MISSING:
        return _flattened(whole)
    return [value for path in paths_in(names) for value in _values_at(record, path)]


def paths_in(names: str) -> list[str]:
    paths = [path.strip() for path in names.split(",")]
    return paths if len(paths) > 1 and all(paths) else [names]


def _values_at(value: Any, path: str) -> list[Any]:
    if isinstance(value, list):
        return [found for member in value for found in _values_at(member, path)]
    if not isinstance(value, dict):
        return []
    if (found := field(value, path)) is not MISSING:
        return _flattened(found)
    name, _, rest = path.partition(".")
    return _values_at(value.get(name), rest) if rest else []


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [found for member in value for found in _flattened(member)]
    return [value]


class Embeds(Struct, frozen=True):
    """How to ask a job for a vector."""

    model: str
    text: str  # The record's field.
    into: str  # The result's.
    stored_text: str  # The result's field or fields with the text, if that is kept.
