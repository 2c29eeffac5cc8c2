"""Joins calls' arguments along the first axis, and gives each call its rows of the result."""

import contextlib
import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import xxhash

from pipeline.definition.shipping import dump_items

_LEAVES = {str, int, float, bool, bytes, type(None)}


class NoRows(Exception):
    """A result cannot be shared out. The text completes "It returned"."""


class Ambiguous(Exception):
    """A list of n arrays of n rows may be n outputs or n rows. Another n tells which."""


def layout(value: Any, columns: list[Any]) -> object:
    """What two calls must agree on to be joined. The parts that are joined go into `columns`."""
    kind = type(value)
    if kind is tuple:
        return kind, *[layout(inner, columns) for inner in value]
    if _is_column(value):
        columns.append(value)
        if kind is list:
            return _types_in(value)
        return kind, value.dtype, tuple(value.shape)[1:], getattr(value, "device", None)
    if kind is dict or (isinstance(value, Mapping) and _can_rebuild(value)):
        return kind, *[(name, layout(inner, columns)) for name, inner in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return kind, layout(tuple(value), columns)
    return as_key(value)


def _types_in(value: Any) -> object:
    """One caller's floats would turn another's integers into floats, once they share an array."""
    if type(value) is list or type(value) is tuple:
        kinds = frozenset(map(type, value))
        return kinds if kinds <= _LEAVES else frozenset(map(_types_in, value))
    if type(value) is dict:
        return tuple((name, _types_in(inner)) for name, inner in value.items())
    return type(value), getattr(value, "dtype", None)


def digest(arguments: Any) -> object:
    """A value that changes when a function edits these arguments."""
    columns: list[Any] = []
    shape, content = layout(arguments, columns), xxhash.xxh3_64()

    def take_array(buffer: Any) -> bool:
        content.update(buffer.raw())
        return False  # So the pickle holds no copy of it.

    with contextlib.suppress(Exception):  # What cannot be pickled is compared by its layout alone.
        content.update(dump_items(columns, take_array))
    return shape, content.digest()


def as_key(value: Any) -> object:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


def with_columns(template: Any, take: Callable[[], Any]) -> Any:
    """The arguments again, with other columns in the places that `layout` found."""
    if _is_column(template):
        return take()
    if type(template) is tuple or (isinstance(template, tuple) and hasattr(template, "_make")):
        return _like(template, [with_columns(inner, take) for inner in template])
    if isinstance(template, Mapping) and _can_rebuild(template):
        return _like(template, [with_columns(inner, take) for inner in template.values()])
    return template


def own(value: Any) -> Any:
    """A copy of the arrays and the containers. Other objects keep their identity."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind is list or kind is tuple:
        return kind(value if _LEAVES.issuperset(map(type, value)) else map(own, value))
    if kind is dict:
        return {name: own(inner) for name, inner in value.items()}
    return value.clone() if _is_torch(value) else value


def joined(columns: Sequence[Any]) -> Any:
    first = columns[0]
    if type(first) is list:
        return list(chain.from_iterable(columns))
    if type(first) is np.ndarray:
        return np.concatenate(columns)
    if _is_torch(first):
        return sys.modules["torch"].cat(columns)
    return sys.modules["tensorflow"].concat(columns, 0)


def shared_out(result: Any, sizes: list[int]) -> Sequence[Any]:
    """Each call's rows, in memory that neither the function nor another call can change."""
    if result is None or isinstance(result, str):
        raise NoRows(f"{_described(result)}, which has no rows")
    return _shares(result, sizes, "")


def _shares(value: Any, sizes: list[int], where: str) -> Sequence[Any]:
    total, place = sum(sizes), f" in {where}" if where else ""
    if value is None or isinstance(value, str):
        return [value] * len(sizes)
    if isinstance(value, Mapping | tuple) or _is_list_of_outputs(value, sizes):
        named = value.items() if isinstance(value, Mapping) else enumerate(value)
        _check_container(value, place)
        inner = [_shares(each, sizes, f"{where}[{name!r}]") for name, each in named]
        return [_like(value, [each[at] for each in inner]) for at in range(len(sizes))]
    if not (isinstance(value, list) or _is_array(value)):
        raise NoRows(f"{_described(value)}{place}, which has no rows")
    if len(value) != total:
        raise NoRows(f"{len(value)} {'row' if len(value) == 1 else 'rows'}{place} for {total}")
    bounds = pairwise(accumulate(sizes, initial=0))
    if isinstance(value, list):
        return [own(value[start:stop]) for start, stop in bounds]
    if _is_tensorflow(value):
        return list(sys.modules["tensorflow"].split(value, sizes))
    if _is_torch(value) and not value.requires_grad:
        return list(value.clone().split_with_sizes(sizes))
    if _is_torch(value):  # Autograd forbids editing what `split` gives.
        return [value[start:stop].clone() for start, stop in bounds]
    value = value.copy()
    return [value[start:stop] for start, stop in bounds]


def _check_container(container: Any, place: str) -> None:
    members = list(container.values() if isinstance(container, Mapping) else container)
    if all(each is None or isinstance(each, str) for each in members):
        # Its texts may be one for each row, and must not all go to every caller.
        raise NoRows(f"{_described(container)}{place} that holds no list or array")
    if isinstance(container, Mapping) and not _can_rebuild(container):
        raise NoRows(f"{_described(container)}{place}, which cannot be taken apart")
    for name, attribute in getattr(container, "__dict__", {}).items():
        is_its_content = isinstance(attribute, dict) and list(attribute) == list(container)
        if not (attribute is None or is_its_content or any(attribute is x for x in members)):
            raise NoRows(f"{_described(container)}{place}, whose attribute {name} has no rows")


def _is_list_of_outputs(value: Any, sizes: list[int]) -> bool:
    """As a Keras model with several outputs gives."""
    total = sum(sizes)
    if not (isinstance(value, list) and value):
        return False
    if not all(_is_array(each) and len(each) == total for each in value):
        return False
    if len(value) == total and len(sizes) > 1:
        raise Ambiguous
    return True


def _is_column(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.ndim > 0
    if type(value) is list:
        return True
    if _is_torch(value):  # Records that shared a graph could not each go backward through it.
        plain = value.layout is sys.modules["torch"].strided and not value.is_nested
        return plain and value.ndim > 0 and not value.requires_grad
    return _is_tensorflow(value) and value.ndim > 0


def _is_array(value: Any) -> bool:
    known = isinstance(value, np.ndarray) or _is_torch(value) or _is_tensorflow(value)
    return known and value.ndim > 0


def _is_torch(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None)


def _is_tensorflow(value: Any) -> bool:
    return type(value).__name__ == "EagerTensor"


def _like(model: Any, values: list[Any]) -> Any:
    """A container of the same kind, with other values."""
    if not isinstance(model, Mapping):
        return getattr(model, "_make", type(model))(values)
    pairs = dict(zip(model, values, strict=True))
    if type(model) is dict:
        return pairs
    if not isinstance(model, dict):
        return type(model)(pairs)  # type: ignore[call-arg]
    rebuilt = copy.copy(model)
    for name, value in pairs.items():  # transformers' outputs refuse `update`.
        rebuilt[name] = value
    return rebuilt


def _can_rebuild(mapping: Mapping[Any, Any]) -> bool:
    try:
        return type(mapping) is dict or _like(mapping, list(mapping.values())) is not None
    except TypeError:
        return False


def _described(value: Any) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"
