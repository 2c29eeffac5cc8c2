"""What a built-in job tells the engine, beyond its hooks.

Users subclass the built-in jobs, and any method that we put on those classes could collide with one
of theirs. So each job keeps this object under one reserved name, and the engine talks to that.
"""

from collections import Counter
from collections.abc import Collection
from typing import Any

from msgspec import Struct

from pipeline.records.columns import Columns
from pipeline.records.texts import Embeds


class BuiltInFacts(Struct, frozen=True):
    """What a built-in job, or a subclass of one, adds to its JobInfo."""

    task: str  # The built-in job's name.
    model: str  # A hub name, or an absolute path.
    revision: str  # As the option gives it.
    is_subclass: bool
    options: bytes  # The JSON of those that were set. A subclass's may be secret, so it has none.
    input_fields: tuple[str, ...]  # Those that the model reads, unless a subclass finds its input.
    name_when_merging: str  # Each `into` makes another job, so that their fields all stay.
    url: str = ""  # Of a remote model.
    schema: str = ""  # The JSON Schema of its answers, as it is in the fingerprint.


class BuiltIn:
    pinned_revision = ""  # That of the stored results. The engine sets it before any hook runs.
    settled: BuiltInFacts | None = None  # In a worker: what the job said when the run began.
    is_replacement = False  # Another consumer has loaded this job before.
    vector_field = ""  # Only a job that has one can be searched.

    def facts(self) -> BuiltInFacts:
        raise NotImplementedError

    def check_options(self) -> None:
        """Refuse values that their types allow, but that cannot work."""

    def salted(self, options: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
        """The options as they go into the fingerprint. `given` are those in the settings."""
        raise NotImplementedError

    def reads(self) -> list[str]:
        """The fields of a record that the job reads."""
        raise NotImplementedError

    def made_fields(self) -> tuple[str, ...]:
        """The names of the `columns`."""
        return (self.vector_field,)

    def embeds(self) -> Embeds | None:
        return None

    def prepare(self) -> None:
        """Load what `preprocess` needs, so that a failure is the run's and not each record's."""

    def advice(self) -> str:
        """A sentence for a run's closing lines. It is asked for once the model has loaded."""
        return ""

    def is_lean(self) -> bool:
        """Whether `divide`, `lengths` and `columns` or `row` may stand in for the hooks."""
        raise NotImplementedError

    def divide(self, items: list[Any]) -> tuple[list[Any], list[Any]]:
        """What the model needs of each item, and the fields that are stored beside its result."""
        raise NotImplementedError

    def lengths(self, inputs: list[Any]) -> list[int]:
        return [1] * len(inputs)

    def columns(self, inputs: list[Any]) -> Columns:
        raise NotImplementedError

    async def row(self, model_input: Any) -> dict[str, Any]:
        """A remote model has this in place of `columns`."""
        raise NotImplementedError

    def take_counts(self) -> Counter[str]:
        """What to add to the summary, since this was last asked."""
        return Counter()

    async def close(self) -> None:
        """Close the connections to a remote model."""

    def query_item(self, query: str) -> dict[str, Any]:
        """What `infer` takes for a search's query."""
        raise NotImplementedError

    def stored_item(self, document: dict[str, Any]) -> dict[str, Any] | None:
        """What `infer` took for a stored result, if that result still holds its input."""
        return None


def built_in_of(job: object) -> BuiltIn | None:
    found: BuiltIn | None = job.__built_in__ if hasattr(type(job), "__built_in__") else None  # type: ignore[attr-defined]
    return found


def is_our_code(member: Any) -> bool:
    """Whether a hook or a class is a built-in job's own, and not a subclass's."""
    return str(getattr(member, "__module__", "")).startswith("pipeline.jobs.")
