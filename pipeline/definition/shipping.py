"""Pickling for jobs and items, including what a script or a notebook defines."""

import functools
import io
import marshal
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle

from pipeline.core.errors import BadRecord

_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_CACHED_FUNCTION = type(functools.cache(len))

unship = pickle.loads


class _ItemPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends tensors as NumPy arrays, which is far cheaper than torch's own pickling."""

    def reducer_override(self, value: Any) -> Any:
        if is_simple_array(value):  # NumPy's own way goes through Python in both directions.
            return type(value), (value.shape, value.dtype, pickle.PickleBuffer(value))
        torch = sys.modules.get("torch")
        if torch is not None and type(value) is torch.Tensor and value.layout is torch.strided:
            tensor = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            if tensor.dtype is torch.bfloat16:  # NumPy has no such type.
                return _tensor, (tensor.view(torch.int16).numpy(), "bfloat16")
            return _tensor, (tensor.numpy(), "")
        return super().reducer_override(value)


class _JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also rebuilds the things that scripts keep at module level, such as a MongoClient."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:  # cloudpickle would drop its file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if kind in _LOCKS:
            return _lock, (_LOCKS[kind],)
        if kind is functools.cached_property:
            return _cached_property, (value.func, value.attrname)
        if kind is _CACHED_FUNCTION and value.__module__ == "__main__":
            return _cached_function, (value.__wrapped__, value.cache_parameters())
        if pymongo := sys.modules.get("pymongo"):
            if kind is pymongo.MongoClient:
                return _client, (value._init_kwargs,)
            if kind is pymongo.database.Database:
                return kind, (value.client, value.name, *_options(value))
            if kind is pymongo.collection.Collection:
                return kind, (value.database, value.name, False, *_options(value))
        return super().reducer_override(value)


def is_simple_array(value: Any) -> bool:
    """Whether it is NumPy's own array of numbers, in one piece."""
    return (
        type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
        and value.dtype.kind in "biufc"
        and value.flags.c_contiguous
        and value.size > 0
    )


def dump_items(value: Any, in_band: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    stream = io.BytesIO()
    _ItemPickler(stream, protocol=5, buffer_callback=in_band).dump(value)
    return stream.getvalue()


def item_digest(item: Any, update: Callable[[Any], None]) -> bool:
    """Feed a hash with the same bytes for equal items. Returns False if that cannot be done."""
    if type(item) is bytes:
        update(b"\0" + item)
        return True
    stream = io.BytesIO()
    pickler = _ItemPickler(stream, protocol=5, buffer_callback=lambda each: update(each.raw()))
    pickler.fast = True  # Or the pickle would tell which equal values are one object.
    try:
        pickler.dump(item)
    except Exception:  # For instance, it holds itself.
        return False
    update(stream.getvalue() + len(stream.getvalue()).to_bytes(8, "little"))
    return True


def pickled(value: Any) -> bytes:
    try:
        return dump_items(value)
    except Exception as error:
        where = next((f" (in {name!r})" for name in _unpicklable_fields(value)), "")
        raise BadRecord(
            f"The item cannot be pickled{where}, so it cannot go to the next stage's process: "
            f"{error}. Return plain data, arrays or tensors, and keep files, locks and "
            "connections on the job."
        ) from None


def _unpicklable_fields(value: Any) -> Iterable[Any]:
    for name, inner in value.items() if isinstance(value, dict) else ():
        try:
            dump_items(inner)
        except Exception:
            yield name


def ship(job: Any) -> bytes:
    stream = io.BytesIO()
    _JobPickler(stream, protocol=5).dump(job)
    return stream.getvalue()


def _tensor(array: Any, dtype: str) -> Any:
    import torch

    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    return tensor.view(getattr(torch, dtype)) if dtype else tensor


def _lock(kind: str) -> Any:
    return getattr(threading, kind)()


def _cached_property(function: Any, name: str) -> Any:
    rebuilt = functools.cached_property(function)
    rebuilt.attrname = name
    return rebuilt


def _cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _client(arguments: dict[str, Any]) -> Any:
    from pymongo import MongoClient

    return MongoClient(**{**arguments, "connect": False})


def _options(handle: Any) -> tuple[Any, ...]:
    return handle.codec_options, handle.read_preference, handle.write_concern, handle.read_concern
