"""What all the built-in jobs share: a model, and the fields that are stored with its results."""

import importlib.util
import os
from collections.abc import Collection
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec

from pipeline.core.errors import BadRecord, UsageError, install_hint
from pipeline.definition.job import Job
from pipeline.definition.spec import BuiltInFacts
from pipeline.jobs.options import NewerOptions
from pipeline.records.columns import as_tensors
from pipeline.records.identity import MISSING, field

if TYPE_CHECKING:
    from pipeline.models.card import HubModel, Network, Task


class ModelJob(Job):
    # These are in every stored fingerprint.
    model: str = ""
    keep: list[str] | None = None
    precision: Literal["auto", "float32", "float16", "half", "bfloat16", "fastest"] = "auto"
    # Read this through `NewerOptions`, since a subclass may mean something else by it.
    revision: str = ""

    thread_safe = True

    _model_task: ClassVar["Task"]
    _model_input: ClassVar[str]  # The key of an item that holds what the network takes.
    _newer_options: ClassVar[tuple[str, ...]] = ("revision",)
    _network: "Network"
    _pinned_revision = ""  # That of the stored results. The engine sets it before any hook runs.

    __note, __device = "", "cpu"

    def load_model(self, device: str) -> None:
        from pipeline.models.loading import load_network

        self._network = network = load_network(self._hub_model, device, self.precision)
        self.__note, self.__device = network.choice.note, device

    def infer(self, items: list[Any]) -> list[Any]:
        """A run calls `_columns` instead, unless a subclass has an `infer` of its own."""
        columns = self._columns([item[self._model_input] for item in items])
        results = [dict(item["fields"]) for item in items]
        for name, column in as_tensors(columns, self.__device).items():
            for result, value in zip(results, column, strict=True):
                result[name] = value
        return results

    def _is_lean(self) -> bool:
        hooks = (getattr(self, name) for name in ("infer", "length"))
        return all(getattr(hook, "__module__", "").startswith("pipeline.") for hook in hooks)

    def _divide(self, items: list[Any]) -> tuple[list[Any], list[Any]]:
        key = self._model_input
        try:
            return [item[key] for item in items], [item["fields"] for item in items]
        except (KeyError, TypeError, IndexError):
            raise BadRecord(
                f"An item of the {self.name} job must be a dict with {key} and fields, as its "
                "own preprocess makes them."
            ) from None

    def _advice(self) -> str:
        return self.__note

    def _check_options(self) -> None:
        NewerOptions(self).check_types(self._newer_options)

    def _unsalted(self, given: Collection[str]) -> set[str]:
        newer = NewerOptions(self)
        names = {name for name in self._newer_options if not newer.is_salted(name, given)}
        # A result's mark has the revision itself, so naming the same one recomputes nothing.
        return names if newer.is_taken("revision") else names | {"revision"}

    def _built_in_facts(self) -> BuiltInFacts:
        newer, task, model = NewerOptions(self), self._model_task, str(self.model)
        is_subclass = not type(self).__module__.startswith("pipeline.jobs.")
        names = () if is_subclass else ("keep", "precision", "text", "image", *self._newer_options)
        options = {name: vars(self)[name] for name in names if name in vars(self)}
        into = options.get("into", "")
        has_usual_name = self.name in (task, f"{task}:{into}")
        is_renamed = has_usual_name and into not in ("", getattr(type(self), "into", ""))
        finders = self.preprocess, self.preprocess_batch
        finds_input = all(getattr(x, "__module__", "").startswith("pipeline.") for x in finders)
        return BuiltInFacts(
            task,
            os.path.abspath(model) if os.path.isdir(model) else model,
            str(newer.value("revision")),
            is_subclass,
            msgspec.json.encode(options, enc_hook=str),
            self._reads()[0] if finds_input else "",
            f"{task}:{into}" if is_renamed else self.name,
        )

    def _kept(self, record: dict[str, Any]) -> dict[str, Any]:
        if self.keep is None:
            return {} if self.merge else record
        kept: dict[str, Any] = {}
        for path in self.keep:
            if (value := field(record, path)) is not MISSING:
                *outer, name = [path] if path in record else path.split(".")
                if not any(path.startswith(f"{other}.") for other in self.keep) or not outer:
                    reduce(lambda into, each: into.setdefault(each, {}), outer, kept)[name] = value
        return kept

    @cached_property
    def _hub_model(self) -> "HubModel":
        for package in ("torch", "transformers", "huggingface_hub"):
            if importlib.util.find_spec(package) is None:
                raise UsageError(f"The {self.name} job needs {package}. {install_hint('torch')}")
        from pipeline.models.revisions import model_at

        revision = NewerOptions(self).value("revision")
        return model_at(str(self.model), revision, self._pinned_revision, self._model_task)


def check_into(into: str, in_use: Collection[str]) -> None:
    if not into or "." in into or "\0" in into or into.startswith("$"):
        raise UsageError(
            f"The option into cannot be {into!r}. Name a field, with no dot and no leading $."
        )
    if into in ("_id", "_pipeline", *in_use):
        raise UsageError(f"The option into cannot be {into!r}, as that field is in use.")


def without(fields: Any, path: str) -> Any:
    """A copy that lacks the value at a field or a dotted path."""
    if isinstance(fields, list):
        return list(without({str(at): each for at, each in enumerate(fields)}, path).values())
    name, _, rest = (path, "", "") if path in fields else path.partition(".")
    return {
        key: without(value, rest) if key == name else value
        for key, value in fields.items()
        if rest or key != name
    }
