"""A batch's results as one dict, with a column for each field."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pipeline.core.errors import BadRecord

Columns = dict[str, Any]  # Lists, arrays or tensors, of one length.
# By `stack`, in this process. It can only where a batch lies within one chunk.
has_spared_a_copy = threading.Event()


def checked_columns(returned: Mapping[str, Any], count: int) -> Columns:
    advice = (
        "It must return a list with one value for each item, or a dict whose every value is a "
        "list, an array or a tensor with one row for each item."
    )
    if not returned:
        raise BadRecord(f"infer returned an empty dict. {advice}")
    for name, column in returned.items():
        if not isinstance(column, list | tuple | range) and not len(getattr(column, "shape", ())):
            what = f"a single {type(column).__name__}"
        elif len(column) != count:
            what = f"{len(column)} rows for {count} items"
        else:
            continue
        raise BadRecord(f"infer returned a dict whose {name!r} holds {what}. {advice}")
    return dict(returned)


def as_tensors(columns: Columns, device: str = "cpu") -> Columns:
    """A built-in job computes NumPy arrays, but hands torch tensors to users' code."""
    import torch

    return {
        name: torch.as_tensor(column, device=device) if hasattr(column, "shape") else column
        for name, column in columns.items()
    }


def rows_of(columns: Columns, values: Callable[[Any], Iterable[Any]] = iter) -> list[Any]:
    names = list(columns)
    rows = zip(*map(values, columns.values()), strict=True)
    return [dict(zip(names, row, strict=False)) for row in rows]
