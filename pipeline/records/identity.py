"""Which record is which: keys, BSON equality, content hashes and fingerprints."""

import datetime as dt
import decimal
import math
import re
import uuid
from collections.abc import Callable, Hashable, Mapping
from hashlib import sha256
from typing import Any

import msgspec
import xxhash

from pipeline.core.errors import BadRecord, suggestion
from pipeline.records.codec import canonical, canonical_json
from pipeline.records.plain import all_are

DIGEST_BYTES = 16
OUT_OF_DATE = b"\0"  # In place of a fingerprint: the result stays until it is computed again.
NO_DIGEST = bytes(DIGEST_BYTES)  # Of an item that cannot be compared with others.
MISSING: Any = object()
_KEY_BYTES = 2**16
_SHORT_KEY_CHARACTERS = 64
_INT64 = range(-(2**63), 2**63)
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)

# It hashes the job's salt and a record's canonical bytes. It is only compared with an earlier one
# under the same key, so unlike the content hash it need not resist a deliberate collision.
fingerprint = xxhash.xxh3_128_digest


def field(record: Any, path: str) -> Any:
    """The value at a field or a dotted path, or MISSING. A field named with dots comes first."""
    if path in record:
        return record[path]
    for name in path.split("."):
        if isinstance(record, Mapping) and name in record:
            record = record[name]
        elif isinstance(record, list) and name.isdecimal() and int(name) < len(record):
            record = record[int(name)]
        else:
            return MISSING
    return record


def key_maker(key: str | tuple[str, ...] | None) -> Callable[[dict[str, Any], bytes], Any]:
    """A function from a record and its canonical bytes to its `_id`."""
    if key is None:
        return lambda record, encoded: (
            _key_value(record, "_id") if "_id" in record else content_hash(encoded)
        )
    if isinstance(key, str):
        return lambda record, encoded: _key_value(record, key)
    return lambda record, encoded: {f"k{n}": _key_value(record, path) for n, path in enumerate(key)}


def keys_of(
    records: list[dict[str, Any]], encoded: list[bytes], key: str | tuple[str, ...] | None
) -> list[Any]:
    """The keys that `key_maker` would give, faster for many records."""
    if not isinstance(key, tuple):
        keys: list[Any] = [record.get(key or "_id") for record in records]
        if all_are(keys, int) and min(keys) in _INT64 and max(keys) in _INT64:
            return keys
        if all_are(keys, str) and max(map(len, keys)) < _KEY_BYTES and "".join(keys).isascii():
            return keys
    return list(map(key_maker(key), records, encoded))


def stand_ins(keys: list[Any]) -> list[Hashable]:
    """Small values that are equal for exactly the keys that MongoDB holds equal."""
    if all_are(keys, int):
        return keys
    return [
        each
        if type(each) is int or (type(each) is str and len(each) <= _SHORT_KEY_CHARACTERS)
        else key_digest(key)
        for key, each in zip(keys, map(comparable, keys), strict=True)
    ]


def mixed(more: bytes, fingerprints: list[bytes]) -> list[bytes]:
    """The fingerprints with `more` hashed into each. Empty bytes leave them as they are."""
    return [fingerprint(more + each) for each in fingerprints] if more else fingerprints


def short_digest(text: str) -> bytes:
    """Short, since it is in every result and only tells a job's few sources or revisions apart."""
    return sha256(text.encode(errors="surrogateescape")).digest()[:6] if text else b""


def content_hash(encoded: bytes) -> str:
    return sha256(encoded).hexdigest()[: 2 * DIGEST_BYTES]


def job_salt(version: Any, merge: Any, vectors: str, options: dict[str, Any]) -> bytes:
    written = {name: _as_written(value) for name, value in options.items()}
    return sha256(canonical([version, merge, vectors, written])).digest()[:DIGEST_BYTES]


def key_digest(key: Any) -> bytes:
    """A hash that is equal for exactly the keys that MongoDB holds equal."""
    return sha256(canonical_json(comparable(key))).digest()[:DIGEST_BYTES]


def comparable(value: Any) -> Hashable:
    """A stand-in on which Python's equality is BSON's: 1 is 1.0, but not "1" or True."""
    kind = type(value)
    if kind is str or kind is int or value is None:
        return value  # type: ignore[no-any-return]
    if kind.__name__ == "ObjectId":  # The commonest `_id`, as `_encoded` would give it.
        return "bson", b"\x13\0\0\0\x07\0" + value.binary + b"\0"
    value = bson_scalar(value)
    if isinstance(value, bool):
        return "bool", int(value)
    if hasattr(value, "to_decimal"):
        return _number(value.to_decimal())
    if isinstance(value, int | float):
        return _number(value)
    if isinstance(value, Mapping):
        return "object", *((name, comparable(inner)) for name, inner in value.items())
    if isinstance(value, list | tuple):
        return "array", *map(comparable, value)
    if isinstance(value, dt.datetime):
        aware = value if value.tzinfo else value.replace(tzinfo=dt.UTC)
        return "date", (aware - _EPOCH) // dt.timedelta(milliseconds=1)
    if isinstance(value, uuid.UUID):
        return "binary", 4, value.bytes
    if isinstance(value, bytes):
        return "binary", getattr(value, "subtype", 0), bytes(value)
    if isinstance(value, str) and not hasattr(value, "_type_marker"):
        return str.__str__(value)
    return "bson", _encoded(value)


def bson_scalar(value: Any) -> Any:
    """NumPy scalars, dates and decimals as the types that BSON stores them as."""
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, decimal.Decimal):
        from bson import Decimal128

        return Decimal128(value)
    if isinstance(value, dt.date) and not isinstance(value, dt.datetime):
        return dt.datetime(value.year, value.month, value.day)
    return value


def _number(value: int | float | decimal.Decimal) -> Hashable:
    if not decimal.Decimal(value).is_finite():
        return "number", str(decimal.Decimal(value))
    numerator, denominator = value.as_integer_ratio()
    return numerator if denominator == 1 else ("number", hex(numerator), hex(denominator))


def _encoded(value: Any) -> bytes:
    import bson

    return bson.encode({"": value}, codec_options=bson.CodecOptions(uuid_representation=4))


def _key_value(record: dict[str, Any], path: str) -> Any:
    value = field(record, path)
    kind = type(value)
    if kind is int and value in _INT64:
        return value
    if kind is str and value.isascii() and len(value) < _KEY_BYTES:
        return value
    if value is MISSING:
        hint = suggestion(path, map(str, record))
        raise BadRecord(f"The record has no key field {path!r}. {hint}")
    try:
        value = _storable_key(value)
        problem = _key_problem(value)
    except Exception as error:
        problem = f"not storable ({error})"
    if problem:
        raise BadRecord(f"The key {path!r} is {problem}, which cannot be an _id.")
    return value


def _storable_key(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return bson_scalar(value)
    if any(name.startswith("$") for name in value):
        raise ValueError("one of its fields starts with $")
    return {name: _storable_key(inner) for name, inner in value.items()}


def _key_problem(value: Any) -> str | None:
    if value is None:
        return "null"
    if isinstance(value, list | tuple):
        return "an array"
    if is_pattern(value):
        return "a regular expression"
    number = value.to_decimal() if hasattr(value, "to_decimal") else value
    if isinstance(number, float | decimal.Decimal) and math.isnan(number):
        return "NaN"
    return "longer than 64 KiB" if len(_encoded(value)) > _KEY_BYTES else None


def is_pattern(value: Any) -> bool:
    return isinstance(value, re.Pattern) or getattr(value, "_type_marker", None) == 11


def _as_written(value: Any) -> Any:
    try:
        return msgspec.to_builtins(value, order="deterministic", str_keys=True, enc_hook=_named)
    except TypeError:
        return _named(value)


def _named(value: Any) -> str:
    if hasattr(value, "tolist"):
        return repr(value.tolist())
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))  # An address differs in each process.
