"""What all the built-in jobs share: a hub model's files, and the fields stored with its results."""

import contextlib
import gc
import importlib.util
import json
from collections.abc import Iterator
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Literal

from pipeline.core.errors import UsageError, install_hint
from pipeline.definition.job import Job
from pipeline.jobs.hub import model_folder
from pipeline.records.identity import MISSING, field


class ModelJob(Job):
    # These are in every stored fingerprint: a newer option must go through `NewerOptions`.
    model: str = ""
    keep: list[str] | None = None
    precision: Literal["auto", "float32", "float16", "half", "bfloat16", "fastest"] = "auto"

    thread_safe = True

    _arithmetic = ""  # It stays empty in a subclass that loads a model of its own.
    _gains_from_fastest = False

    def _results(self, items: list[Any], columns: dict[str, Any]) -> list[Any]:
        results = [dict(item["fields"]) for item in items]
        for name, column in columns.items():
            for result, value in zip(results, column, strict=True):
                result[name] = value
        return results

    def _advice(self) -> str:
        """A sentence for the run's closing lines, or "". Ask once the model has loaded."""
        if self.precision == "fastest" and self._arithmetic:
            return f"precision=fastest chose {self._arithmetic}."
        if self.precision != "auto" or not self._gains_from_fastest:
            return ""
        return (
            "On this CPU, --option precision=fastest should be quicker, with nearly the same "
            "results. Changing it recomputes what is stored."
        )

    def _prepare(self) -> None:
        for package in ("torch", "huggingface_hub", "safetensors", "tokenizers"):
            if importlib.util.find_spec(package) is None:
                raise UsageError(f"The {self.name} job needs {package}. {install_hint('torch')}")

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
    def _files(self) -> Path:
        return model_folder(self.model, self._is_whole)

    def _is_whole(self, folder: Path) -> bool:
        """Whether a cached model has all that this job reads."""
        raise NotImplementedError

    @property
    def _network_files(self) -> Path:
        return self._files

    def _json(self, name: str) -> Any:
        file = self._network_files / name
        return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """A framework makes millions of objects that never die. Scanning them takes over a second."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if collecting:
            gc.enable()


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
