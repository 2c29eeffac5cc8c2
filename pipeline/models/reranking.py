"""Scores texts against a query with a cross-encoder, as sentence-transformers does."""

import functools
import threading
from typing import Any

from pipeline.core.errors import CannotFinish, UsageError, describe
from pipeline.models.hub import model_folder, read_json

_one_at_a_time = threading.Lock()  # Its tokenizer is not thread-safe.


def rerank_scores(name: str, query: str, texts: list[str]) -> list[float]:
    with _one_at_a_time:
        pairs = [(query, text) for text in texts]
        return [float(x) for x in _cross_encoder(name).predict(pairs, show_progress_bar=False)]


@functools.lru_cache(1)
def _cross_encoder(name: str) -> Any:
    """It runs on the CPU, so that it takes no memory from the job's GPU."""
    folder = model_folder(name, "", "classify")
    kinds = read_json(folder / "config.json").get("architectures") or ()
    advice = "Set search.reranker to a cross-encoder that gives one score."
    # Another model would be given a head of random weights.
    if not any(kind.endswith("ForSequenceClassification") for kind in kinds):
        raise UsageError(f"The model {name!r} is no cross-encoder. {advice}")
    try:
        from sentence_transformers import CrossEncoder
        from transformers.utils import logging

        logging.disable_progress_bar()
        model = CrossEncoder(str(folder), device="cpu", local_files_only=True)
    except Exception as error:
        raise CannotFinish(f"Cannot load the reranker {name!r}: {describe(error)}") from None
    if model.num_labels != 1:
        raise UsageError(f"The model {name!r} gives {model.num_labels} scores. {advice}")
    return model
