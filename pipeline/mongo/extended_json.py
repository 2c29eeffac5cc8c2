"""The dialect of JSON in which filters come in and results go out."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
from bson import UuidRepresentation, json_util
from bson.codec_options import DatetimeConversion

from pipeline.core.errors import BadRecord
from pipeline.mongo.values import BsonEncoder, vectors_as_lists

EXTENDED_JSON = json_util.RELAXED_JSON_OPTIONS.with_options(
    uuid_representation=UuidRepresentation.STANDARD,
    datetime_conversion=DatetimeConversion.DATETIME_AUTO,
)
_PLAIN = {str, int, bool, type(None)}
_storable = BsonEncoder("array").storable


def as_json(value: Any, ensure_ascii: bool = True) -> str:
    listed = vectors_as_lists(value)
    return json_util.dumps(listed, json_options=EXTENDED_JSON, ensure_ascii=ensure_ascii)


def from_json(text: str) -> Any:
    return json_util.loads(text, json_options=EXTENDED_JSON)


def json_bytes(value: Any) -> bytes:
    """`as_json` for whatever a job may return, and many times as quick for vectors."""
    try:
        return msgspec.json.encode(_for_msgspec(value))
    except (TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise BadRecord(
            f"It cannot be sent as JSON: {error}. Convert it to lists, dicts, numbers and strings."
        ) from None


def _for_msgspec(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {name: _for_msgspec(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        are_finite_floats = {float}.issuperset(map(type, value)) and math.isfinite(sum(value))
        return list(value) if are_finite_floats else list(map(_for_msgspec, value))
    if hasattr(value, "__array__") and type(listed := _storable(value)) is not kind:
        return _for_msgspec(listed)
    return msgspec.Raw(as_json(_storable(value)).encode())
