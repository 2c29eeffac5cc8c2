"""Whether two results are the same, apart from rounding."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.records.stacking import as_array

# Half precision differs by nearly this much between batch sizes. The second share is of the largest
# number in the whole batch, for results near zero.
_OF_ITSELF, _OF_THE_BATCH = 1e-2, 1e-3
_DEEPEST = 12


def are_close(one: Any, other: Any, scale: float) -> bool:
    """`scale` is the `largest_number` of the batch that one of them came from."""
    ones, others = list(_leaves(one)), list(_leaves(other))
    return len(ones) == len(others) and all(
        _leaves_agree(*pair, scale) for pair in zip(ones, others, strict=True)
    )


def largest_number(value: Any) -> float:
    return max((_largest(each) for each in _leaves(value) if _is_inexact(each)), default=0.0)


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """Arrays and plain values, with the lengths and names that give them their places."""
    if isinstance(value, str | bytes | int | None):
        yield value
    elif isinstance(value, float):
        yield np.asarray(value)
    elif depth > _DEEPEST:
        return
    elif hasattr(value, "__array__"):
        array = as_array(value)
        yield from _leaves(array.tolist(), depth + 1) if array.dtype.hasobject else [array]
    elif isinstance(value, Mapping):
        yield from _leaves(list(value.items()), depth + 1)
    elif isinstance(value, list | tuple):
        yield len(value)
        if {float}.issuperset(map(type, value)):
            yield np.array(value)
        else:
            yield from (leaf for each in value for leaf in _leaves(each, depth + 1))
    elif isinstance(value, numbers.Number | set | frozenset) or hasattr(value, "isoformat"):
        yield value
    else:  # It may have no equality of its own.
        yield type(value)
        yield from _leaves(getattr(value, "__dict__", None), depth + 1)


def _leaves_agree(one: Any, other: Any, scale: float) -> bool:
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
        return type(one) is type(other) and bool(one == other)
    if one.shape != other.shape or one.dtype.kind != other.dtype.kind:
        return False
    if not _is_inexact(one):
        return bool(np.array_equal(one, other))
    allowed = _OF_ITSELF * _largest(one) + _OF_THE_BATCH * scale
    return bool(np.allclose(one, other, rtol=0, atol=allowed, equal_nan=True))


def _is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fc"


def _largest(array: Any) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
