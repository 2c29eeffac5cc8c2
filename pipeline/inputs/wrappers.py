"""JSON that is not a series of records, and must not pass for one."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pipeline.core.errors import BadRecord, InputError
from pipeline.inputs.records import SHELL_ADVICE, SHELL_VALUE, Raw, parse

_AS_ONE = "To read it as one record, use --set input.format=json-values"
_BY_ROWS = 'save the table with one object for each row (in pandas, orient="records")'
_USUAL_NAMES = {"data", "docs", "documents", "edges", "entries", "features", "firstbatch", "hits"}
_USUAL_NAMES |= {"items", "records", "response", "result", "results", "rows", "values"}
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"?')
_DEEPEST_WRAPPER = 4


def refuse_shell_output(head: str) -> None:
    if not re.search(rf"{SHELL_VALUE.pattern}|[{{,]\s*_id:", _STRING.sub('""', head[:4096])):
        return
    for line in head.split("\n"):
        try:
            if isinstance(json.loads(line), dict):
                return  # One line is a record, so the lines that are not can fail alone.
        except (ValueError, RecursionError):
            pass
    raise InputError(f"it is the mongo shell's output, which is not JSON. {SHELL_ADVICE}")


def refuse_wrapper(only: Raw, named_lines: bool) -> None:
    """Refuses a file's only value if that is a wrapper around records, or a table by columns."""
    try:
        record = parse(only)
    except (BadRecord, RecursionError):
        return
    if not isinstance(record, dict):
        return
    values = list(record.values())
    fewest = 2 if named_lines else 1
    if len(values) >= fewest and all(isinstance(value, dict) for value in values):
        if values[0] and all(name.isdigit() for value in values for name in value):
            raise InputError(
                f"it is one object that holds {len(values):,} columns, each by row number. "
                f"Instead, {_BY_ROWS}. {_AS_ONE}"
            )
        _refuse_inner_records(record, named_lines, only_usual=True)
        raise InputError(
            f"it is one object that holds {len(values):,} objects by name. To read each as a "
            "record with its name as _id, use --set input.format=json-map. If they are columns, "
            f"{_BY_ROWS}. {_AS_ONE}"
        )
    lengths = {len(value) if isinstance(value, list) else 0 for value in values}
    if not named_lines and len(values) > 1 and len(lengths) == 1 and min(lengths) > 1:
        raise InputError(
            f"it is one object that holds {len(values):,} lists of one length. If those are "
            f"columns, {_BY_ROWS}. {_AS_ONE}"
        )
    _refuse_inner_records(record, named_lines, only_usual=False)


def _refuse_inner_records(record: dict[str, Any], named_lines: bool, only_usual: bool) -> None:
    if named_lines:
        return
    has_id = "id" in record or "_id" in record
    for path, value in sorted(_collections(record, ()), key=lambda each: -len(each[1])):
        name, is_list = ".".join(path), isinstance(value, list)
        kinds = set(map(type, value if is_list else value.values()))
        is_usual = path[-1].lower() in _USUAL_NAMES and not has_id
        if kinds == {list} and is_list and is_usual:
            raise InputError(
                f"it is one object whose field {name!r} holds {len(value):,} rows without the "
                f"names of their columns. Instead, {_BY_ROWS}. {_AS_ONE}"
            )
        if is_list and kinds == {dict}:
            is_bulk = not has_id and len(value) > 1 and 2 * len(repr(value)) > len(repr(record))
            are_records = is_usual or (not only_usual and (len(path) == 1 or is_bulk))
        else:
            are_records = is_usual and kinds == {dict} and len(value) > 1
        if are_records:
            raise InputError(
                f"it is one object whose field {name!r} holds {len(value):,} objects. If those are "
                f"the records, save them on their own, as with jq -c '.{name}[]'. {_AS_ONE}"
            )


def _collections(
    outer: dict[str, Any], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in outer.items():
        if isinstance(value, list | dict):
            yield (*path, name), value
        if isinstance(value, dict) and len(path) < _DEEPEST_WRAPPER:
            yield from _collections(value, (*path, name))
