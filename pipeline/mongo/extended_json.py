"""The dialect of JSON in which filters come in and results go out."""

from typing import Any

from bson import UuidRepresentation, json_util
from bson.codec_options import DatetimeConversion

from pipeline.mongo.values import vectors_as_lists

EXTENDED_JSON = json_util.RELAXED_JSON_OPTIONS.with_options(
    uuid_representation=UuidRepresentation.STANDARD,
    datetime_conversion=DatetimeConversion.DATETIME_AUTO,
)


def as_json(value: Any, ensure_ascii: bool = True) -> str:
    listed = vectors_as_lists(value)
    return json_util.dumps(listed, json_options=EXTENDED_JSON, ensure_ascii=ensure_ascii)


def from_json(text: str) -> Any:
    return json_util.loads(text, json_options=EXTENDED_JSON)
