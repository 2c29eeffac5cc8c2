"""What a network's rows mean, and how close two networks' rows are."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
from msgspec import Struct

from pipeline.models.card import Array, Card, HubModel, Network

MOST_FLOAT32_ERROR = 1e-4  # Between two ways of computing the same model. Rounding gives 1e-6.
# What `fastest` promises, and the share of it that the probes may use. Users' inputs fare worse.
_LEAST_COSINE, _SCORE_TOLERANCE, _MARGIN = 0.999, 0.02, 0.7
# Beyond these, rounding has broken the model.
_LEAST_USABLE_COSINE, _MOST_USABLE_SCORE_ERROR = 0.95, 0.25


class Execution(NamedTuple):
    """A way of computing a model."""

    arithmetic: str
    network: Network
    # This loads the model again, in a type with a wider range.
    wider: "Callable[[], Execution] | None" = None
    note: str = ""  # For the run's closing lines.


class Closeness(Struct):
    """How close the rows from a lower precision are to those from float32."""

    text: str
    is_alike: bool  # As `precision=fastest` promises.
    is_usable: bool


def relative_error(rows: Array, expected: Array) -> float:
    if rows.shape != expected.shape:
        return math.inf
    largest = numpy.linalg.norm(expected, axis=1).max()
    error = float(numpy.linalg.norm(rows - expected, axis=1).max() / max(largest, 1e-30))
    return error if math.isfinite(error) else math.inf


def closeness(model: HubModel, rows: Array, expected: Array) -> Closeness:
    if relative_error(rows, expected) == math.inf:
        return Closeness("gave results that are not finite", False, False)
    if model.classifies:
        return Labels(model.card).closeness(rows, expected)
    sizes = numpy.linalg.norm(rows, axis=1) * numpy.linalg.norm(expected, axis=1)
    cosines = ((rows * expected).sum(1) + 1e-30) / (sizes + 1e-30)
    least = float(cosines.min())
    return Closeness(
        f"had a mean cosine of {cosines.mean():.4f} with float32, and a least of {least:.4f}",
        1 - least <= _MARGIN * (1 - _LEAST_COSINE),
        least >= _LEAST_USABLE_COSINE,
    )


class Labels:
    """Reads a classifier's logits as transformers' pipelines do."""

    def __init__(self, card: Card) -> None:
        self._names, self._is_regression = card.labels, card.problem_type == "regression"
        is_single = card.problem_type in (None, "single_label_classification")
        self.is_one_of_many = is_single and len(card.labels) > 1

    def columns(self, logits: Array, with_every_score: bool) -> dict[str, Any]:
        scores, names = self._scores(logits), self._names
        columns: dict[str, Any] = {
            "label": [names[at] for at in scores.argmax(1).tolist()],
            "score": scores.max(1).tolist(),
        }
        if with_every_score:
            orders = numpy.argsort(-scores, axis=1, kind="stable").tolist()
            columns["scores"] = [
                [{"label": names[at], "score": own[at]} for at in order]
                for order, own in zip(orders, scores.tolist(), strict=True)
            ]
        return columns

    def closeness(self, logits: Array, expected: Array) -> Closeness:
        same = int((logits.argmax(1) == expected.argmax(1)).sum())
        moved = float(numpy.abs(self._scores(logits) - self._scores(expected)).max())
        # A score near 0 or 1 hides a large error in its logit, and most of the probes' scores are.
        # So we test what the errors would do to a score near 0.5, which moves a quarter as far.
        errors = numpy.take_along_axis(logits - expected, numpy.argsort(-expected)[:, :2], 1)
        worst = float(numpy.abs(numpy.diff(errors) if self.is_one_of_many else errors).max())
        if not self._is_regression:
            worst /= 4
        return Closeness(
            f"gave {same} of {len(logits)} the label that float32 does, with scores within "
            f"{moved:.3f}",
            same == len(logits) and worst <= _MARGIN * _SCORE_TOLERANCE,
            moved <= _MOST_USABLE_SCORE_ERROR,
        )

    def _scores(self, logits: Array) -> Array:
        scores: Array = logits
        if self.is_one_of_many:
            powers = numpy.exp(logits - logits.max(1, keepdims=True))
            scores = powers / powers.sum(1, keepdims=True)
        elif not self._is_regression:
            scores = numpy.exp(-numpy.logaddexp(0, -logits))  # The sigmoid, without overflow.
        return scores
