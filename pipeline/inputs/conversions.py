"""`input.types`: turns text into the type that the user names."""

import datetime as dt
import decimal
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pipeline.core.errors import BadRecord
from pipeline.inputs.records import Broken, Numbered, Raw, checked

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _integer(text: str) -> int:
    return int(re.sub(r"\.0$", "", text))  # pandas writes 7.0 in a column that has gaps.


def _object_id(text: str) -> Any:
    from bson import ObjectId

    return ObjectId(text)


_CONVERTERS: dict[str, Callable[[str], Any]] = {
    "int": _integer,
    "float": float,
    "bool": lambda text: _TRUTH[text.lower()],
    "decimal": decimal.Decimal,
    "datetime": dt.datetime.fromisoformat,
    "objectid": _object_id,
    "json": json.loads,
}


def with_types(
    records: Iterator[Numbered], types: Mapping[str, str], note: Callable[[str], None]
) -> Iterator[Numbered]:
    unseen = set(types)
    for line, raw in records:
        try:
            record, _ = checked(raw)
        except BadRecord as error:
            yield line, Broken(str(error))
            continue
        if unseen:
            unseen.difference_update(record)
        yield line, _converted(record, types)
    for name in sorted(unseen):
        note(f"input.types names {name!r}, but no record has a top-level field of that name.")


def _converted(record: dict[str, Any], types: Mapping[str, str]) -> Raw:
    for name, kind in types.items():
        value = record.get(name)
        if kind == "str" and type(value) is int:
            record[name] = str(value)
        elif kind != "str" and isinstance(value, str):
            try:
                record[name] = _CONVERTERS[kind](value.strip()) if value.strip() else None
            except Exception:
                return Broken(
                    f"The field {name!r} holds {value[:60]!r}, which is not the {kind} that "
                    "input.types asks for. Numbers need a decimal point and no separators, "
                    "and dates the form 2024-01-31."
                )
    return record
