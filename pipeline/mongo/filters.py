"""The MongoDB filters that users write."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import bson
from bson import json_util
from bson.errors import BSONError
from pymongo.errors import OperationFailure, PyMongoError

from pipeline.core.errors import CannotFinish, PipelineError, UsageError
from pipeline.mongo.client import as_fatal, brief, is_outage
from pipeline.mongo.extended_json import EXTENDED_JSON, as_json

_EXAMPLE = """Write it in Extended JSON, as in --where '{"lang": "en", "year": {"$gte": 2020}}'."""
_SHOWN_CHARACTERS = 300
_SCRIPTED = "$where", "$function", "$accumulator"
_PARSE_ERRORS = ArithmeticError, BSONError, LookupError, RecursionError, TypeError, ValueError


def parse_filter(text_or_mapping: str | Mapping[str, Any]) -> dict[str, Any]:
    """A filter from Extended JSON, or from a mapping of that or of BSON's own values."""
    given: Any = text_or_mapping
    try:
        tree = json.loads(given, object_pairs_hook=_distinct) if isinstance(given, str) else given
        parsed = _with_bson_values(tree)
        if not isinstance(parsed, dict):
            raise ValueError("it must be an object of fields and conditions")
        bson.encode(parsed, codec_options=EXTENDED_JSON)
    except _PARSE_ERRORS as error:
        raise UsageError(
            f"Cannot read the filter {str(given)[:_SHOWN_CHARACTERS]!r}: {error}. {_EXAMPLE}"
        ) from None
    return parsed


def refuse_javascript(where: Any) -> None:
    """For a filter from a caller, who may not be allowed to run code in the database."""
    if isinstance(where, bson.Code) or (isinstance(where, dict) and where.keys() & _SCRIPTED):
        raise UsageError(f"A search's filter cannot run JavaScript, as {', '.join(_SCRIPTED)} do.")
    if isinstance(where, dict | list):
        for inner in where.values() if isinstance(where, dict) else where:
            refuse_javascript(inner)


def filter_text(where: Mapping[str, Any]) -> str:
    return json_util.dumps(parse_filter(where), json_options=EXTENDED_JSON)


def as_refusal(error: BaseException, where: Mapping[str, Any] | None) -> UsageError | None:
    """The error to stop with, if a query failed because of this filter in it."""
    if not where or not isinstance(error, OperationFailure) or is_outage(error) or as_fatal(error):
        return None
    shown = as_json(where, ensure_ascii=False)[:_SHOWN_CHARACTERS]
    return UsageError(f"MongoDB refuses the filter {shown}: {brief(error)}. {_EXAMPLE}")


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it names {name!r} twice, which would drop a condition (use $and)")
    return dict(pairs)


def _with_bson_values(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_with_bson_values(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    inner = {name: _with_bson_values(each) for name, each in value.items()}
    if "$regex" in inner and inner.keys() - {"$regex", "$options"}:
        return inner  # The driver would keep the pattern and drop the other conditions.
    return json_util.object_hook(inner, EXTENDED_JSON)


def as_failed_read(error: PyMongoError, where: dict[str, Any]) -> PipelineError:
    remedy = "Check that it is running, and mongo.uri."
    unreadable = CannotFinish(f"Cannot read from MongoDB: {brief(error)}. {remedy}")
    return as_fatal(error) or as_refusal(error, where) or unreadable
