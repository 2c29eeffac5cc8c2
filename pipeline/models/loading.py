"""Gives the network for a model, a device and a precision."""

import threading
from typing import Any

import numpy

from pipeline.core import log
from pipeline.core.errors import BadRecord
from pipeline.models.card import Array, HubModel
from pipeline.models.outputs import Execution


def load_network(model: HubModel, device: str, precision: str) -> "FiniteNetwork":
    precision = "float16" if precision == "half" else precision
    for warning in model.card.warnings:
        log.warn(warning)
    if device == "cpu":
        from pipeline.models.cpu.choice import choose_on_cpu

        return FiniteNetwork(choose_on_cpu(model, precision))
    from pipeline.models.gpu.choice import choose_on_gpu

    return FiniteNetwork(choose_on_gpu(model, device, precision))


class FiniteNetwork:
    """Some models overflow only on rare inputs, which no probe finds. So every row is checked."""

    def __init__(self, choice: Execution) -> None:
        self.choice = choice
        self._wider: FiniteNetwork | None = None
        self._loading = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Array:
        rows = self.choice.network(inputs)
        finite = numpy.isfinite(rows)
        if not finite.all():
            broken = numpy.flatnonzero(~finite.all(axis=1))
            rows[broken] = self._widened()([inputs[at] for at in broken])
        return rows

    def _widened(self) -> "FiniteNetwork":
        if self.choice.wider is None:
            raise BadRecord(
                "The model's result for it is not finite, even in float32, so it is not stored. "
                "The model's weights may be damaged."
            )
        with self._loading:
            if self._wider is None:
                self._wider = FiniteNetwork(self.choice.wider())
                log.warn(
                    f"The model overflows in {self.choice.arithmetic} on some inputs, so those are "
                    f"computed again in {self._wider.choice.arithmetic}."
                )
            return self._wider
