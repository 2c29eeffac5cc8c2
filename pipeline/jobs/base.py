"""What all the built-in jobs share: the fields that are stored with their results."""

from collections.abc import Collection
from functools import cached_property
from typing import Any, ClassVar

from pipeline.core.errors import BadRecord, UsageError
from pipeline.definition.built_in import BuiltIn, is_our_code
from pipeline.jobs.options import NewerOptions
from pipeline.records.identity import MISSING, field


class KeepingBuiltIn(BuiltIn):
    """An item is a dict of the model's input, and of the `fields` that go beside its result."""

    task: ClassVar[str]
    input_key: ClassVar[str]

    def __init__(self, job: Any) -> None:
        self.job = job

    @cached_property
    def options(self) -> NewerOptions:
        return NewerOptions(self.job)

    def is_lean(self) -> bool:
        defines_length = getattr(self.job.length, "__module__", "") != "pipeline.definition.job"
        return is_our_code(self.job.infer) and (is_our_code(self.job.length) or not defines_length)

    def divide(self, items: list[Any]) -> tuple[list[Any], list[Any]]:
        key = self.input_key
        try:
            return [item[key] for item in items], [item["fields"] for item in items]
        except (KeyError, TypeError, IndexError):
            raise BadRecord(
                f"An item of the {self.job.name} job must be a dict with {key} and fields, as its "
                "own preprocess makes them."
            ) from None

    def name_when_merging(self, into: str) -> str:
        has_usual_name = self.job.name in (self.task, f"{self.task}:{into}")
        is_elsewhere = into not in ("", getattr(type(self.job), "into", ""))
        return f"{self.task}:{into}" if has_usual_name and is_elsewhere else str(self.job.name)

    def kept(self, record: dict[str, Any]) -> dict[str, Any]:
        keep = self.job.keep
        if keep is None:
            return {} if self.job.merge else record
        kept: dict[str, Any] = {}
        for path in keep:
            if (value := field(record, path)) is MISSING:
                continue
            *outer, name = [path] if path in record else path.split(".")
            if outer and any(path.startswith(f"{other}.") for other in keep):
                continue  # A field around it is kept whole.
            holder = kept
            for each in outer:
                holder = holder.setdefault(each, {})
            holder[name] = value
        return kept


def check_into(into: str, in_use: Collection[str]) -> None:
    if not into or "." in into or "\0" in into or into.startswith("$"):
        raise UsageError(
            f"The option into cannot be {into!r}. Name a field, with no dot and no leading $."
        )
    if into in ("_id", "_pipeline", *in_use):
        raise UsageError(f"The option into cannot be {into!r}, as that field is in use.")


def without(fields: Any, path: str) -> Any:
    """A copy that lacks the value at a field or a dotted path."""
    name, _, rest = path.partition(".")
    if isinstance(fields, list) and not name.isdecimal():
        return [without(member, path) for member in fields]
    if isinstance(fields, list):
        return list(without({str(at): each for at, each in enumerate(fields)}, path).values())
    if not isinstance(fields, dict):
        return fields
    name, rest = (path, "") if path in fields else (name, rest)
    return {
        key: without(value, rest) if key == name else value
        for key, value in fields.items()
        if rest or key != name
    }
