"""What the built-in jobs that run a Hugging Face model share."""

import importlib.util
import os
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

import msgspec

from pipeline.core.errors import UsageError, install_hint
from pipeline.definition.built_in import BuiltInFacts, is_our_code
from pipeline.definition.job import Job
from pipeline.jobs.base import KeepingBuiltIn
from pipeline.records.columns import as_tensors

if TYPE_CHECKING:
    from pipeline.models.card import HubModel, Network, Task


class ModelBuiltIn(KeepingBuiltIn):
    newer_options: ClassVar[tuple[str, ...]] = ("revision",)
    network: "Network"
    _note, _device = "", "cpu"

    def load(self, device: str) -> None:
        from pipeline.models.loading import load_network

        self.network = network = load_network(self.hub_model, device, self.job.precision)
        self._note, self._device = network.choice.note, device

    def results(self, items: list[Any]) -> list[Any]:
        columns = self.columns([item[self.input_key] for item in items])
        results = [dict(item["fields"]) for item in items]
        for name, column in as_tensors(columns, self._device).items():
            for result, value in zip(results, column, strict=True):
                result[name] = value
        return results

    def advice(self) -> str:
        return self._note

    def check_options(self) -> None:
        self.options.check_types(self.newer_options)

    def salted(self, options: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
        left_out = self.unsalted(given)
        return {name: value for name, value in options.items() if name not in left_out}

    def unsalted(self, given: Collection[str]) -> set[str]:
        names = {name for name in self.newer_options if not self.options.is_salted(name, given)}
        # A result's mark has the revision itself, so naming the same one recomputes nothing.
        return names if self.options.is_taken("revision") else names | {"revision"}

    def facts(self) -> BuiltInFacts:
        job, model = self.job, str(self.job.model)
        is_subclass = not is_our_code(type(job))
        names = () if is_subclass else ("keep", "precision", "text", "image", *self.newer_options)
        options = {name: vars(job)[name] for name in names if name in vars(job)}
        batch_hook_is_ours = job.preprocess_batch.__module__.startswith("pipeline.")
        finds_input = is_our_code(job.preprocess) and batch_hook_is_ours
        return BuiltInFacts(
            task=self.task,
            model=os.path.abspath(model) if os.path.isdir(model) else model,
            revision=str(self.options.value("revision")),
            is_subclass=is_subclass,
            options=msgspec.json.encode(options, enc_hook=str),
            input_fields=(self.reads()[0],) if finds_input else (),
            name_when_merging=self.name_when_merging(options.get("into", "")),
        )

    @property
    def has_hub_model(self) -> bool:
        """False if a subclass has loaded a model of its own."""
        return "hub_model" in vars(self)

    @cached_property
    def hub_model(self) -> "HubModel":
        for package in ("torch", "transformers", "huggingface_hub"):
            if importlib.util.find_spec(package) is None:
                raise UsageError(
                    f"The {self.job.name} job needs {package}. {install_hint('torch')}"
                )
        from pipeline.models.revisions import model_at

        revision, task = self.options.value("revision"), cast("Task", self.task)
        return model_at(str(self.job.model), revision, self.pinned_revision, task)


class ModelJob(Job):
    # These are in every stored fingerprint.
    model: str = ""
    keep: list[str] | None = None
    precision: Literal["auto", "float32", "float16", "half", "bfloat16", "fastest"] = "auto"
    # Read this through `NewerOptions`, since a subclass may mean something else by it.
    revision: str = ""

    thread_safe = True

    @cached_property
    def __built_in__(self) -> ModelBuiltIn:
        raise NotImplementedError

    def load_model(self, device: str) -> None:
        self.__built_in__.load(device)

    def infer(self, items: list[Any]) -> list[Any]:
        """The engine calls the built-in's `columns` instead, unless a subclass overrides this."""
        return self.__built_in__.results(items)
