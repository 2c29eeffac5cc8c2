"""Records as MessagePack, for fingerprints and for the ledger.

Stored hashes depend on these bytes, and test vectors freeze them: never change an encoding or
reuse a tag. JSON's own types are plain MessagePack; every other value is extension 1, holding
the list [tag, parts...].
"""

import datetime as dt
import decimal
import pathlib
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import msgpack

from pipeline.core.errors import BadRecord

_sorted = msgpack.Encoder(order="deterministic").encode
canonical_plain = _sorted  # For exact built-in types: it equals `canonical`, or it raises.
_PLAIN = (bool, float, bytes, type(None))
_BASES: dict[type, Any] = {int: int, float: float, str: str.__str__, bytearray: bytes}
_EXTENSION = 1


def canonical(value: Any) -> bytes:
    """The same bytes for equal records, whatever the order of their fields."""
    return _sorted(_plain(value))


def canonical_json(value: Any) -> bytes:
    """`canonical`, faster, for a value that holds only JSON's types."""
    try:
        return _sorted(value)
    except (OverflowError, UnicodeEncodeError):
        return canonical(value)


def encode_record(value: Any) -> bytes:
    return msgpack.encode(_plain(value))


def decode_record(data: bytes) -> Any:
    return msgpack.decode(data, ext_hook=_restore)


def _tagged(tag: str, *parts: Any) -> msgpack.Ext:
    return msgpack.Ext(_EXTENSION, _sorted([tag, *parts]))


def _plain(value: Any) -> Any:
    kind = type(value)
    if kind is str:
        return value if value.isascii() else _text(value)
    if kind is int:
        return value if -(2**63) <= value < 2**64 else _tagged("int", hex(value))
    if kind in _PLAIN:
        return value
    if isinstance(value, Mapping):
        if all(type(name) is str and _text(name) is name for name in value):
            return {name: _plain(inner) for name, inner in value.items()}
        pairs = sorted([canonical(name), canonical(inner)] for name, inner in value.items())
        return _tagged("map", pairs)
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return _special(value)


def _text(value: str) -> Any:
    try:
        value.encode()
    except UnicodeEncodeError:
        return _tagged("text", value.encode(errors="surrogatepass"))
    return value


def _special(value: Any) -> Any:
    if hasattr(value, "_type_marker") and not isinstance(value, int):
        import bson

        return _tagged("bson", bson.encode({"": value}))
    for tag, kind in (("datetime", dt.datetime), ("date", dt.date), ("time", dt.time)):
        if isinstance(value, kind):
            return _tagged(tag, value.isoformat())
    if isinstance(value, dt.timedelta):
        return _tagged("timedelta", value.days, value.seconds, value.microseconds)
    for tag, named in (("decimal", decimal.Decimal), ("uuid", uuid.UUID), ("path", pathlib.Path)):
        if isinstance(value, named):
            return _tagged(tag, _plain(str(value)))
    if isinstance(value, set | frozenset):
        return _tagged("set", sorted(map(canonical, value)))
    for base, exact in _BASES.items():
        if isinstance(value, base):
            return _plain(exact(value))
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        import numpy

        array = numpy.asarray(value)
        if array.ndim == 0 or array.dtype.hasobject:
            return _plain(array.tolist())
        return _tagged("array", array.dtype.str, array.shape, array.tobytes())
    raise BadRecord(
        f"The record holds a {type(value).__name__}, which cannot be fingerprinted. "
        "Pass plain data, and build the object in preprocess."
    )


def _restore(code: int, data: memoryview) -> Any:
    tag, *parts = decode_record(bytes(data))
    return _RESTORERS[tag](*parts)


def _restore_bson(data: bytes) -> Any:
    import bson

    return bson.decode(data)[""]


def _restore_array(dtype: str, shape: list[int], data: bytes) -> Any:
    import numpy

    return numpy.frombuffer(data, dtype).reshape(shape).copy()


def _hashable(data: bytes) -> Any:
    value = decode_record(data)
    return tuple(value) if isinstance(value, list) else value


_RESTORERS: dict[str, Callable[..., Any]] = {
    "array": _restore_array,
    "bson": _restore_bson,
    "date": dt.date.fromisoformat,
    "datetime": dt.datetime.fromisoformat,
    "decimal": decimal.Decimal,
    "int": lambda text: int(text, 16),
    "map": lambda pairs: {_hashable(name): decode_record(inner) for name, inner in pairs},
    "path": pathlib.Path,
    "set": lambda members: set(map(_hashable, members)),
    "text": lambda data: data.decode(errors="surrogatepass"),
    "time": dt.time.fromisoformat,
    "timedelta": dt.timedelta,
    "uuid": uuid.UUID,
}
