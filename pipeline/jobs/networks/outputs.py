"""What a network's rows mean, and how far `precision=fastest` may move them.

A loss is how far rows are from float32's at worst, as a share of what is allowed.
"""

from typing import Any

import torch
from torch import Tensor

_LEAST_COSINE = 0.999
_SCORE_TOLERANCE = 0.02


def vector_loss(vectors: Tensor, expected: Tensor) -> float:
    return (1 - float(torch.cosine_similarity(vectors, expected).min())) / (1 - _LEAST_COSINE)


class Labels:
    """Reads a classifier's logits as its config.json says to."""

    def __init__(self, config: dict[str, Any]) -> None:
        named = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}  # transformers' default.
        self.names = {int(number): label for number, label in named.items()}
        self._problem = config.get("problem_type")

    def columns(self, logits: Tensor) -> dict[str, Any]:
        scores = logits = logits.cpu()  # The batch's one wait: labels are text.
        if self._problem != "regression":
            scores = logits.softmax(dim=1) if self._is_one_of_many(logits) else logits.sigmoid()
        best, labels = scores.max(dim=1)
        return {"label": list(map(self.names.__getitem__, labels.tolist())), "score": best.tolist()}

    def loss(self, logits: Tensor, expected: Tensor) -> float:
        """A sure score hides a large error in its logit, and the probes' are mostly sure. So this
        is what their errors would do to a score near a half, which moves a quarter as far."""
        if not logits.argmax(1).equal(expected.argmax(1)):
            return float("inf")
        errors = (logits - expected).gather(1, expected.argsort(1, descending=True)[:, :2])
        worst = (errors.diff() if self._is_one_of_many(logits) else errors).abs().max()
        return float(worst) / (1 if self._problem == "regression" else 4) / _SCORE_TOLERANCE

    def _is_one_of_many(self, logits: Tensor) -> bool:
        return self._problem in (None, "single_label_classification") and logits.shape[1] > 1
