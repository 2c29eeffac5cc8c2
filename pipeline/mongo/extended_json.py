"""The dialect of JSON in which filters come in and results go out."""

import math
import uuid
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
ESCAPED_DOLLAR = r"\u0024"
DOLLAR = uuid.uuid4().hex  # It stands in for that escape while JSON is written or read.
_PLAIN = {str, int, bool, type(None)}
_storable = BsonEncoder("array").storable


def as_json(value: Any, ensure_ascii: bool = True) -> str:
    listed = vectors_as_lists(value)
    return json_util.dumps(listed, json_options=EXTENDED_JSON, ensure_ascii=ensure_ascii)


def from_json(text: str) -> Any:
    return json_util.loads(text, json_options=EXTENDED_JSON)


def result_bytes(result: Any) -> bytes:
    """The JSON of a job's result. A field name of its own that starts with $ is written with an
    escape, by which our client tells it from Extended JSON. To other readers it is the same."""
    return json_bytes(result, DOLLAR).replace(
        b'"' + DOLLAR.encode(), b'"' + ESCAPED_DOLLAR.encode()
    )


def json_bytes(value: Any, dollar: str = "$") -> bytes:
    """`as_json` for whatever a job may return, and many times as quick for vectors."""
    try:
        return msgspec.json.encode(_for_msgspec(value, dollar))
    except (TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise BadRecord(
            f"It cannot be sent as JSON: {error}. Convert it to lists, dicts, numbers and strings."
        ) from None


def _named(name: Any, dollar: str) -> Any:
    return dollar + name[1:] if type(name) is str and name.startswith("$") else name


def _for_msgspec(value: Any, dollar: str) -> Any:
    kind = type(value)
    if kind in _PLAIN or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {_named(name, dollar): _for_msgspec(each, dollar) for name, each in value.items()}
    if isinstance(value, list | tuple):
        are_finite_floats = {float}.issuperset(map(type, value)) and math.isfinite(sum(value))
        return list(value) if are_finite_floats else [_for_msgspec(x, dollar) for x in value]
    if hasattr(value, "__array__") and type(listed := _storable(value)) is not kind:
        return _for_msgspec(listed, dollar)
    return msgspec.Raw(as_json(_storable(value)).encode())
