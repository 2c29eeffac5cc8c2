"""Loads a model's reference, or refuses a model of the wrong kind."""

from typing import Any

import torch

from pipeline.models.card import HubModel
from pipeline.models.hub import read_json
from pipeline.models.plain import plain_settings


def load_reference(model: HubModel, dtype: torch.dtype | str) -> Any:
    """A module on the CPU. Call it with a piece's arrays, or its `rows` with library features."""
    if model.takes_images:
        from pipeline.models.reference.images import ImageReference

        return ImageReference(model, dtype).eval()
    from pipeline.models.reference import texts

    if model.classifies:
        _refuse_other_classifiers(model)
        return texts.Classifier(model, dtype).eval()
    _refuse_other_embedders(model)
    if settings := plain_settings(model.folder):
        return texts.PlainEmbedder(model, dtype, settings).eval()
    return texts.SentenceEmbedder(model, dtype).eval()


def _refuse_other_classifiers(model: HubModel) -> None:
    config = read_json(model.folder / "config.json")
    remedy = "Choose a text-classification model."
    for name in config.get("architectures") or ():
        if name.endswith(("TokenClassification", "QuestionAnswering", "MultipleChoice")):
            raise model.refusal(f"it is a {name}, which does not label whole texts. {remedy}")
    marks = "sentence_transformers", "sbert_ce_default_activation_function"
    if _saved_as(model) == "CrossEncoder" or any(mark in config for mark in marks):
        raise model.refusal(f"it is a cross-encoder, which scores pairs of texts. {remedy}")


def _refuse_other_embedders(model: HubModel) -> None:
    for module in read_json(model.folder / "modules.json"):
        if not module["type"].startswith("sentence_transformers."):
            raise model.refusal(
                f"it has the module {module['type']}, which is not part of sentence-transformers. "
                "Choose another model, or write a job of your own that loads this one."
            )
    if (kind := _saved_as(model)) not in (None, "SentenceTransformer"):
        raise model.refusal(
            f"it is a {kind}, which does not give one dense vector for a text. Choose a "
            "SentenceTransformer model."
        )


def _saved_as(model: HubModel) -> Any:
    return read_json(model.folder / "config_sentence_transformers.json").get("model_type")
