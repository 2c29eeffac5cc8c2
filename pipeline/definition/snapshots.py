"""Takes a value as a hook hands it over, since the job may reuse its buffers for the next one."""

import contextlib
import datetime as dt
import decimal
import enum
import pathlib
import sys
import uuid
from collections.abc import Callable
from typing import Any

from pipeline.definition.shipping import dump_items, unship

_LEAVES = {str, int, float, bool, bytes, type(None)}
_UNCHANGING = dt.date, dt.time, dt.timedelta, decimal.Decimal, uuid.UUID, pathlib.Path, enum.Enum
_UNCHANGING_MODULES = {"bson.objectid", "tensorflow.python.framework.ops"}

Keeper = Callable[[Any], Any]  # Takes an array or a tensor, and gives what is to stand for it.


def copied(array: Any) -> Any:
    return array.detach().clone() if hasattr(array, "detach") else array.copy("K")


def snapshot(value: Any, keep: Keeper = copied) -> Any:
    """A copy that shares nothing that can change with the value."""
    if type(value) is dict and _LEAVES.issuperset(map(type, value.values())):
        return value.copy()
    try:
        return _snapshot(value, keep, {})
    except RecursionError:  # It is refused later, with its cause.
        return value


def _snapshot(value: Any, keep: Keeper, seen: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in _LEAVES:
        return value
    if id(value) in seen:
        return seen[id(value)]
    if kind is dict:
        copy = seen[id(value)] = value.copy()
        for name, inner in value.items():
            if type(inner) not in _LEAVES:
                copy[name] = _snapshot(inner, keep, seen)
    elif kind is list or kind is tuple:
        flat = _LEAVES.issuperset(map(type, value))
        copy = kind(value if flat else [_snapshot(inner, keep, seen) for inner in value])
    elif _is_array(value):
        copy = keep(value)
    elif _cannot_change(value):
        return value
    else:
        copy = value
        with contextlib.suppress(Exception):  # The next stage's pickling names the cause.
            copy = unship(dump_items(value))
    seen[id(value)] = copy
    return copy


def _is_array(value: Any) -> bool:
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return not value.dtype.hasobject
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None)


def _cannot_change(value: Any) -> bool:
    module = type(value).__module__
    if module == "numpy":
        return isinstance(value, sys.modules["numpy"].number | sys.modules["numpy"].bool_)
    return isinstance(value, _UNCHANGING) or module in _UNCHANGING_MODULES
