"""The JSON Schema that answers must keep to."""

import json
import re
from pathlib import Path
from typing import Any

import jsonschema
import msgspec
import referencing
from referencing.exceptions import Unresolvable

from pipeline.core.errors import BadRecord, UsageError

_FENCED = re.compile(r"\s*```(?:json)?\s*(.*?)\s*```\s*", re.S)
_SHOWN_CHARACTERS = 200


def schema_text(option: str | dict[str, Any]) -> str:
    """Compact JSON, from a file's name, from JSON or from a table of the config file."""
    try:
        if isinstance(option, str):
            is_json = option.lstrip().startswith("{")
            option = json.loads(option if is_json else Path(option).read_bytes())
        if not isinstance(option, dict):
            raise ValueError("it must be an object")
        jsonschema.validators.validator_for(option).check_schema(option)
        text = json.dumps(option, ensure_ascii=False, separators=(",", ":"))
    except OSError as error:
        raise UsageError(f"Cannot read the schema {option}: {error.strerror}.") from None
    except (ValueError, TypeError, jsonschema.SchemaError) as error:
        reason = getattr(error, "message", error)
        raise UsageError(f"The option schema is no JSON Schema: {reason}.") from None
    return text


class Schema:
    def __init__(self, text: str) -> None:
        self.text, self.value = text, json.loads(text)
        # The registry is empty, so that no $ref is ever fetched.
        kind = jsonschema.validators.validator_for(self.value)
        self._validator = kind(self.value, registry=referencing.Registry())

    def checked(self, answer: str) -> Any:
        fenced = _FENCED.fullmatch(answer)  # As a server that ignores response_format may give it.
        try:
            value = msgspec.json.decode(fenced[1] if fenced else answer)
            fault = jsonschema.exceptions.best_match(self._validator.iter_errors(value))
        except (msgspec.DecodeError, RecursionError):
            raise BadRecord(f"The answer is not JSON: {answer[:_SHOWN_CHARACTERS]!r}") from None
        except Unresolvable as error:
            raise UsageError(
                f"The schema refers to {error.ref!r}, which it lacks. Put that in its $defs."
            ) from None
        if fault:
            reason = fault.message[:_SHOWN_CHARACTERS]
            raise BadRecord(f"The answer breaks the schema at {fault.json_path}: {reason}")
        return value
