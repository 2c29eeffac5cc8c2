"""Adds a partition's fields, and turns values into the types that `input.types` names."""

import datetime as dt
import decimal
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pipeline.core.errors import BadRecord
from pipeline.inputs.records import Broken, Numbered, Raw, checked

_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True)
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False)
_NULLS = {"", "null", "none", "\\n", "na", "n/a", "#n/a", "<na>", "nan", "nat"}
# As mongoexport and MongoDB's shells write values: ObjectId(65b9...), {"$oid": "65b9..."}.
_WRAPPED = re.compile(
    r"""(?:ObjectId|ISODate|Number(?:Long|Int|Decimal)|Long|Decimal128)\(["']?([^"']*)["']?\)"""
    r'|\{\s*"\$(?:oid|date|number\w+)"\s*:\s*"([^"]*)"\s*\}',
    re.IGNORECASE,
)
_SCIENTIFIC = re.compile(r"[-+]?\d(?:\.(\d+))?[eE]\+?(\d\d?)")
_EXACT_FLOATS = 2**53
_NUMBERS = "Numbers need a decimal point and no separators."
_HINTS = {
    "int": "It must be a whole number with all its digits, and no separators.",
    "float": _NUMBERS,
    "decimal": _NUMBERS,
    "datetime": "Dates need the form 2024-01-31. Parse others, and epoch times, in preprocess.",
    "str": "A float that large has lost digits, and bytes must be UTF-8.",
}


def _integer(text: str) -> int:
    if found := _SCIENTIFIC.fullmatch(text):
        number, digits, power = decimal.Decimal(text), found[1] or "", int(found[2])
        # A spreadsheet rounds long numbers to 1.23457E+11.
        if number == int(number) and (len(digits) >= power or power < 11):
            return int(number)
    # pandas writes 7.0 in a column that has gaps. But 1.000 may mean a thousand, so it fails.
    return int(re.sub(r"\.(0{1,2}|0{4,})$", "", text))


def _datetime(text: str) -> dt.datetime:
    if text.isdigit() and len(text) != 8:
        raise ValueError  # An epoch time, which fromisoformat could take for a date in the 1700s.
    if re.match(r"[A-Z][a-z]{2}, \d\d? [A-Z][a-z]{2} \d{4} \S+ (GMT|UTC|[-+]\d{4})$", text):
        from email.utils import parsedate_to_datetime

        return parsedate_to_datetime(text)
    text = re.sub(r"^(\d{4})/(\d\d)/(\d\d)", r"\1-\2-\3", text)
    return dt.datetime.fromisoformat(re.sub(r" ?(UTC|GMT|z)$", "Z", text))


def _object_id(text: str) -> Any:
    from bson import ObjectId

    return ObjectId(text)


_CONVERTERS: dict[str, Callable[[str], Any]] = {
    "int": _integer,
    "float": float,
    "bool": lambda text: _TRUTH[text.lower()],
    "decimal": decimal.Decimal,
    "datetime": _datetime,
    "objectid": _object_id,
    "json": json.loads,
}


def amended(
    records: Iterator[Numbered],
    partition: Mapping[str, str | None],
    types: Mapping[str, str],
    note: Callable[[str], None],
) -> Iterator[Numbered]:
    unseen, is_empty = set(types), True
    for line, raw in records:
        is_empty = False
        try:
            record, _ = checked(raw)
        except BadRecord as error:
            yield line, Broken(str(error))
            continue
        for name, value in partition.items():
            record.setdefault(name, value)
        if unseen:
            unseen.difference_update(record)
        yield line, _with_types(record, types)
    if not is_empty:
        for name in sorted(unseen):
            note(f"input.types names {name!r}, but no record has a top-level field of that name.")


def _with_types(record: dict[str, Any], types: Mapping[str, str]) -> Raw:
    for name, kind in types.items():
        if (value := record.get(name)) is not None:
            try:
                record[name] = _converted(value, kind)
            except Exception:
                return Broken(
                    f"The field {name!r} holds {repr(value)[:60]}, which is not the {kind} that "
                    f"input.types asks for. {_HINTS.get(kind, '')}".rstrip()
                )
    return record


def _converted(value: Any, kind: str) -> Any:
    if not isinstance(value, str):
        if _is_already(value, kind):
            return value
        if isinstance(value, float) and math.isnan(value) and kind != "decimal":
            return None  # pandas writes a missing value as NaN.
        value = _as_text(value, kind)
    if kind == "str":
        return value
    text = value.strip()
    try:
        return _CONVERTERS[kind](text)
    except Exception:
        if text.lower() in _NULLS:
            return None
        if wrapped := _WRAPPED.fullmatch(text):
            return _CONVERTERS[kind](wrapped[1] or wrapped[2])
        raise


def _is_already(value: Any, kind: str) -> bool:
    if kind == "json":
        return not isinstance(value, bytes)
    name = type(value).__name__.lower()
    return kind == {"decimal128": "decimal", "datetimems": "datetime"}.get(name, name)


def _as_text(value: Any, kind: str) -> str:
    """The value as a CSV file would hold it, so that each type needs only one converter."""
    if isinstance(value, bool):
        return str(value).lower() if kind == "str" else str(int(value))
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, float) and value.is_integer() and kind != "decimal":
        if abs(value) >= _EXACT_FLOATS:
            raise ValueError
        return str(int(value))
    if isinstance(value, bytes):
        return value.hex() if kind == "objectid" and len(value) == 12 else value.decode()
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=lambda inner: _as_text(inner, kind))
    value = value.to_decimal() if hasattr(value, "to_decimal") else value
    if isinstance(value, decimal.Decimal):
        whole = kind in ("int", "bool") and value == value.to_integral_value()
        return str(int(value)) if whole else f"{value:f}"
    return str(value)
