"""A batch's results as one dict, with a column for each field."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pipeline.core.errors import BadRecord

Columns = dict[str, Any]  # Lists, arrays or tensors, of one length.


class BatchItems(list[Any]):
    """The items of one call of `infer`."""

    # `stack` sets this if it has spared a large copy. It can only if the batch lies in one chunk.
    was_stacked_in_place = False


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
        elif hasattr(column, "columns") or hasattr(column, "tocsr"):
            what = f"a {type(column).__name__}, which is not an array of rows"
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
