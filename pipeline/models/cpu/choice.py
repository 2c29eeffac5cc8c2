"""Chooses the arithmetic on a CPU. Nothing is timed, so a host always makes the same choice."""

from functools import cached_property, partial
from pathlib import Path

import msgspec
import numpy
from msgspec import Struct

from pipeline.core import log
from pipeline.core.errors import describe, install_hint
from pipeline.models import cache
from pipeline.models.card import HubModel, PreparingCrashed
from pipeline.models.cpu import int8
from pipeline.models.cpu.features import cpu_features, has_runtime
from pipeline.models.cpu.runtime import (
    BFLOAT16,
    FLOAT32,
    Arithmetic,
    CompiledNetwork,
    import_openvino,
)
from pipeline.models.outputs import Closeness, Execution, closeness
from pipeline.models.probes import probes_for

GRAPH, EXPECTED, VERDICT = "model.xml", "expected.npy", "verdict.json"
# A compiled graph has its own copy of the weights, so it is cached only up to this size.
_MOST_CACHED_BYTES = 2**28


class ExportVerdict(Struct):
    problem: str  # Why there is no export, if there is none.
    may_pad: bool = False


def choose_on_cpu(model: HubModel, precision: str) -> Execution:
    if not model.card.takes_arrays:
        return _by_library(model, precision)
    if not has_runtime():
        log.warn(f"The model runs more slowly without OpenVINO. {install_hint('torch')}")
        return _by_library(model, precision)
    try:
        export = _Export(model)
        problem = export.verdict.problem
    except PreparingCrashed as error:
        problem = str(error)
    if problem:
        log.warn(f"The model runs more slowly, in torch, as OpenVINO cannot take it: {problem}")
        return _by_library(model, precision)
    if precision == "fastest":
        arithmetic = next((x for x in _quicker(model) if export.closeness(x).is_alike), FLOAT32)
        return export.choice(arithmetic, f"precision=fastest chose {arithmetic.name}.")
    if precision == "int8":
        arithmetic = int8.quickest()
        found = export.closeness(arithmetic)
        if found.is_usable:
            return export.choice(arithmetic, f"On its probes, precision=int8 {found.text}.")
        log.warn(f"The model runs in float32. On its probes, precision=int8 {found.text}.")
    elif precision == "bfloat16" and "bfloat16" in cpu_features():
        return export.choice(BFLOAT16)
    elif precision == "auto" and "bfloat16" in cpu_features():
        return export.choice(
            FLOAT32,
            "On this CPU, --option precision=fastest should be quicker, with nearly the same "
            "results. Changing it recomputes what is stored.",
        )
    elif precision not in ("auto", "float32"):
        return export.choice(FLOAT32, f"This CPU is quicker in float32 than in {precision}.")
    return export.choice(FLOAT32)


def _quicker(model: HubModel) -> list[Arithmetic]:
    """The kinds of arithmetic that beat float32 on this CPU, the quickest first."""
    found = [BFLOAT16] if "bfloat16" in cpu_features() else []
    if "vnni" in cpu_features() and not model.takes_images:
        found.append(int8.IN_SMALL_GROUPS)
    return found


def _by_library(model: HubModel, precision: str) -> Execution:
    from pipeline.models.library import library_choice

    if precision in ("fastest", "int8"):
        choice = library_choice(model, "cpu", "float32")
        return choice._replace(note=f"With this model, precision={precision} is float32.")
    return library_choice(model, "cpu", "float32" if precision == "auto" else precision)


class _Export:
    def __init__(self, model: HubModel) -> None:
        self._model, self._folder = model, model.prepared("export")

    @cached_property
    def verdict(self) -> ExportVerdict:
        return msgspec.json.decode((self._folder / VERDICT).read_bytes(), type=ExportVerdict)

    def choice(self, arithmetic: Arithmetic, note: str = "") -> Execution:
        wider = None if arithmetic is FLOAT32 else lambda: self.choice(FLOAT32)
        is_rounded = arithmetic.name == "int8"
        folder = self._checked(arithmetic) if is_rounded else self._folder
        is_small = (folder / GRAPH).with_suffix(".bin").stat().st_size < _MOST_CACHED_BYTES
        keeping = partial(cache.built, self._model) if is_small else None
        network = CompiledNetwork(folder / GRAPH, arithmetic, self.verdict.may_pad, keeping)
        return Execution(arithmetic.name, network, wider, note)

    def closeness(self, arithmetic: Arithmetic) -> Closeness:
        file = self._checked(arithmetic) / VERDICT
        return msgspec.json.decode(file.read_bytes(), type=Closeness)

    def _checked(self, arithmetic: Arithmetic) -> Path:
        """The cache's entry that says how close this is to float32. For int8 it has the graph."""

        def build(draft: Path) -> None:
            probes, folder = probes_for(self._model), self._folder
            try:
                if arithmetic.name == "int8":
                    graph = import_openvino().Core().read_model(folder / GRAPH)
                    int8.round_graph(graph, arithmetic, probes)
                    import_openvino().save_model(graph, draft / GRAPH, compress_to_fp16=False)
                    folder = draft
                rows = CompiledNetwork(folder / GRAPH, arithmetic, self.verdict.may_pad)(probes)
                found = closeness(self._model, rows, numpy.load(self._folder / EXPECTED))
            except (RuntimeError, IndexError, ValueError) as error:
                found = Closeness(f"failed: {describe(error)}", False, False)
            (draft / VERDICT).write_bytes(msgspec.json.encode(found))

        return cache.built(self._model, arithmetic.key, build)
