"""Runs the reference itself, on pieces with little padding."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from pipeline.models.card import Array, HubModel
from pipeline.models.gpu.copying import to_array, to_device
from pipeline.models.outputs import MOST_FLOAT32_ERROR, Execution, relative_error
from pipeline.models.pieces import Limits, by_length, evenly, pieces_of
from pipeline.models.probes import probes_for
from pipeline.models.reference.loading import load_reference
from pipeline.models.tokens import unpack_text

# A GPU needs large pieces to keep it busy. The limits also bound its memory, whatever the batch.
LIMITS = {"cpu": Limits(1024, 32, 0.0, images=8), "cuda": Limits(2**15, 256, 0.15, images=256)}


def library_choice(model: HubModel, device: str, arithmetic: str) -> Execution:
    network = LibraryNetwork(model, device, getattr(torch, arithmetic))
    wider = None if arithmetic == "float32" else lambda: library_choice(model, device, "float32")
    return Execution(arithmetic, network, wider)


class LibraryNetwork:
    def __init__(self, model: HubModel, device: str, dtype: torch.dtype) -> None:
        self._model, self._device = model, torch.device(device)
        self.module = load_reference(model, dtype)
        if model.card.framing:
            self.module.use_framing(model.card.framing)
        self.module.to(device)
        self._limits = LIMITS[self._device.type]
        self.may_pad = model.takes_images or self._ignores_padding(dtype)
        if not self.may_pad:
            self._limits = self._limits._replace(padding_tokens=0, padding_share=0.0)

    def __call__(self, inputs: list[Any]) -> Array:
        return self._rows(inputs, self._limits)

    def one_by_one(self, inputs: list[Any]) -> Array:
        return numpy.concatenate([self([each]) for each in inputs])

    @torch.inference_mode()
    def _rows(self, inputs: list[Any], limits: Limits) -> Array:
        if self._model.card.takes_arrays:
            pieces = self._of_arrays(inputs, limits)
        elif self._model.takes_images:
            pieces = self._of_processed_images(inputs, limits)
        else:
            pieces = self._of_texts(inputs, limits)
        places, rows = zip(*pieces, strict=True)
        return to_array(torch.cat(rows))[numpy.concatenate(places).argsort()]

    def _of_arrays(self, inputs: list[Any], limits: Limits) -> Iterator[tuple[Array, Tensor]]:
        for places, arrays in pieces_of(inputs, limits):
            yield places, self.module(*(to_device(each, self._device) for each in arrays))

    def _of_processed_images(
        self, inputs: list[dict[str, Array]], limits: Limits
    ) -> Iterator[tuple[Array, Tensor]]:
        by_shapes = defaultdict(list)
        for at, features in enumerate(inputs):
            by_shapes[tuple(each.shape for each in features.values())].append(at)
        for alike in map(numpy.array, by_shapes.values()):
            for part in evenly(len(alike), limits.images):
                places = alike[part]
                joined = {
                    name: numpy.concatenate([inputs[at][name] for at in places])
                    for name in inputs[places[0]]
                }
                yield places, self._rows_of(joined)

    def _of_texts(self, inputs: list[bytes], limits: Limits) -> Iterator[tuple[Array, Tensor]]:
        by_role = defaultdict(list)
        unpacked = list(map(unpack_text, inputs))
        for at, each in enumerate(unpacked):
            by_role[each.prompt, each.is_query].append(at)
        for role, alike in by_role.items():
            texts = [unpacked[at].text for at in alike]
            lengths = self.module.lengths(texts, *role)
            for own in by_length(lengths, limits):
                features = self.module.features([texts[at] for at in own], *role)
                yield numpy.array(alike)[own], self._rows_of(features)

    def _rows_of(self, features: dict[str, Any]) -> Tensor:
        moved = dict(features)
        for name, each in features.items():
            if isinstance(each, Tensor | numpy.ndarray):
                moved[name] = to_device(each, self._device)
        rows: Tensor = self.module.rows(moved)
        return rows

    def _ignores_padding(self, dtype: torch.dtype) -> bool:
        """Convolutions and Fourier transforms read padding, and so do some classifiers."""
        probes = probes_for(self._model)
        pair = [probes[1], probes[-2]]  # A short text, and one several times as long.
        padded = self._rows(pair, self._limits._replace(tokens=2**30, padding_tokens=2**30))
        error = relative_error(padded, self.one_by_one(pair))
        return error <= max(MOST_FLOAT32_ERROR, 4 * torch.finfo(dtype).eps)
