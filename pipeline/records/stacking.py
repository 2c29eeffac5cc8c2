"""`pipeline.stack`: one field of a batch's items as one array."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
from numpy.lib.stride_tricks import as_strided

from pipeline.core.errors import suggestion
from pipeline.records.columns import BatchItems

_SMALLEST_WORTH_A_VIEW = 2**12
_WORTH_A_SHORTER_BATCH = 2**22


def stack(
    items: Sequence[Mapping[str, Any]], field: str, *, pad: Any = None, device: Any = None
) -> Any:
    """The items' values of a field as one NumPy array or, with `device`, a torch tensor there.

    `pad` fills out unequal first axes. The result may share the items' memory: treat it as
    read-only, and as valid until the hook returns.
    """
    if not items:
        raise ValueError("stack needs at least one item.")
    for item in items:
        if field not in item:
            raise KeyError(f"An item has no field {field!r}. {suggestion(field, map(str, item))}")
    values = [item[field] for item in items]
    are_tensors = all(hasattr(value, "detach") for value in values)
    arrays = values if are_tensors and device is not None else list(map(as_array, values))
    shape = _shape_of(arrays, field, pad)
    if device is None:
        view = _side_by_side(arrays)
        if isinstance(items, BatchItems) and view is not None:
            items.was_stacked_in_place |= view.nbytes >= _WORTH_A_SHORTER_BATCH
        return _filled(numpy.empty, arrays, shape, pad) if view is None else view

    import torch

    if are_tensors and pad is not None and len(shape) > 1:
        return _padded_tensors(values, shape, pad).to(device)
    if are_tensors:
        return torch.stack(values).to(device)
    if torch.device(device).type != "cuda":
        return torch.from_numpy(stack(items, field, pad=pad)).to(device)
    # From pinned memory, the copy to the device does not hold up the host.
    kind = torch.from_numpy(numpy.empty(0, _type_of(arrays, pad))).dtype
    pinned = torch.empty(shape, dtype=kind, device="cpu", pin_memory=True)
    _filled(lambda *_: pinned.numpy(), arrays, shape, pad)
    return pinned.to(device, non_blocking=True)


def as_array(value: Any) -> Any:
    """A NumPy array from one, or from either framework's tensor."""
    if type(value) is numpy.ndarray and value.dtype.kind != "V":
        return value
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
        return value.numpy()
    array = numpy.asarray(value)
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


def _shape_of(arrays: list[Any], field: str, pad: Any) -> tuple[int, ...]:
    shapes = sorted({tuple(array.shape) for array in arrays})
    only_first_axes = all(shapes) and len({shape[1:] for shape in shapes}) == 1
    if len(shapes) > 1 and (pad is None or not only_first_axes):
        remedy = "Pass pad=VALUE" if only_first_axes else "Give them one shape in preprocess"
        raise ValueError(
            f"Cannot stack {field!r}, which has the shapes {shapes[0]} and {shapes[-1]}. {remedy}."
        )
    return len(arrays), *shapes[-1]


def _type_of(arrays: list[Any], pad: Any) -> Any:
    # An empty list has no type of its own, though NumPy calls it float.
    kinds = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    return _widened(numpy.result_type(*kinds), pad)


def _widened(kind: Any, pad: Any) -> Any:
    """The type, or a wider one if it could not hold the pad."""
    if pad is None or kind.kind in "fcO":
        return kind
    pad = as_array(pad)
    if (pad.dtype.kind in "US") != (kind.kind in "US"):
        raise ValueError(f"Cannot pad values of the type {kind} with {pad.tolist()!r}.")
    if kind.kind not in "biu":
        return numpy.result_type(kind, pad.dtype)
    with numpy.errstate(invalid="ignore"):
        if (pad.astype(kind) == pad).all():
            return kind
    return numpy.result_type(kind, "float64" if pad.dtype.kind == "f" else "int64")


def _padded_tensors(tensors: list[Any], shape: tuple[int, ...], pad: Any) -> Any:
    import torch

    kinds = {tensor.dtype for tensor in tensors if tensor.numel()} or {tensors[0].dtype}
    kind = functools.reduce(torch.promote_types, kinds)
    if not (kind.is_floating_point or kind.is_complex):
        wider = _widened(torch.empty(0, dtype=kind, device="cpu").numpy().dtype, pad)
        kind = torch.from_numpy(numpy.empty(0, wider)).dtype
    stacked = tensors[0].new_full(shape, as_array(pad).item(), dtype=kind)
    for row, tensor in enumerate(tensors):
        stacked[row, : len(tensor)] = tensor
    return stacked


def _filled(empty: Callable[..., Any], arrays: list[Any], shape: tuple[int, ...], pad: Any) -> Any:
    stacked = empty(shape, _type_of(arrays, pad))
    for number, array in enumerate(arrays):
        if array.shape == shape[1:]:
            stacked[number] = array
        else:
            stacked[number, : len(array)], stacked[number, len(array) :] = array, pad
    return stacked


def _side_by_side(arrays: list[Any]) -> Any:
    """A view, if they are evenly spaced in one buffer, as a chunk's are in the arena."""
    first = arrays[0]
    if first.base is None or first.nbytes < _SMALLEST_WORTH_A_VIEW or not first.flags.carray:
        return None
    form = first.dtype, first.shape, first.strides
    if any(a.base is not first.base or (a.dtype, a.shape, a.strides) != form for a in arrays):
        return None
    starts = [array.__array_interface__["data"][0] for array in arrays]
    step = starts[1] - starts[0] if starts[1:] else first.nbytes
    if step < first.nbytes or starts != list(range(starts[0], starts[-1] + 1, step)):
        return None
    return as_strided(first, (len(arrays), *first.shape), (step, *first.strides))
