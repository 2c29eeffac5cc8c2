"""Converts the reference for OpenVINO, and checks the result."""

from pathlib import Path
from typing import Any

import msgspec
import numpy
import torch

from pipeline.core.errors import describe
from pipeline.models.card import Array, HubModel
from pipeline.models.cpu import runtime
from pipeline.models.cpu.choice import EXPECTED, GRAPH, VERDICT, ExportVerdict
from pipeline.models.library import LibraryNetwork
from pipeline.models.outputs import MOST_FLOAT32_ERROR, relative_error
from pipeline.models.pieces import Limits, pieces_of
from pipeline.models.probes import probes_for
from pipeline.models.reference.pretrained import loading

_ONE_PIECE = Limits(2**30, 2**30, 0.0, images=2**30)


def save_export(model: HubModel, folder: Path) -> None:
    reference, probes = LibraryNetwork(model, "cpu", torch.float32), probes_for(model)
    expected = reference.one_by_one(probes)
    try:
        with loading(model):
            graph = _converted(reference, probes[1:4])
        problem = _problem(graph, reference.may_pad, probes, expected)
    except Exception as error:
        lines = [line for line in describe(error).splitlines() if line.strip()]
        problem = next((line for line in lines if line.startswith("--")), lines[-1]).strip("- ")
    if not problem:
        runtime.import_openvino().save_model(graph, folder / GRAPH, compress_to_fp16=False)
        numpy.save(folder / EXPECTED, expected)
    (folder / VERDICT).write_bytes(msgspec.json.encode(ExportVerdict(problem, reference.may_pad)))


def _converted(reference: LibraryNetwork, examples: list[Any]) -> Any:
    openvino = runtime.import_openvino()
    [(_, arrays)] = pieces_of(examples, _ONE_PIECE)
    # Only the number of images varies, but both the number of texts and their length do.
    shapes = [[-1, *each.shape[1:]] if each.ndim == 4 else [-1, -1] for each in arrays]
    inputs = [
        (openvino.PartialShape(shape), openvino.Type(each.dtype))
        for shape, each in zip(shapes, arrays, strict=True)
    ]
    if (network := reference.module.network) is not None:
        # Otherwise padding that lies beyond a sliding window becomes NaN, and spreads to the rest.
        network.set_attn_implementation("eager")
    with torch.no_grad():
        example = tuple(map(torch.from_numpy, arrays))
        return openvino.convert_model(reference.module, example_input=example, input=inputs)


def _problem(graph: Any, may_pad: bool, probes: list[Any], expected: Array) -> str:
    """Tracing keeps only the branches that the example took, so other shapes must be tried."""
    network = runtime.CompiledNetwork(graph, runtime.FLOAT32, may_pad)
    together, alone = network(probes), network(probes[:1])
    error = max(relative_error(together, expected), relative_error(alone, expected[:1]))
    return "" if error <= MOST_FLOAT32_ERROR else f"its results are {error:.1%} off the library's"
