"""The `classify` job: the likeliest label of each text."""

from typing import Any

from pipeline.core.errors import CannotFinish
from pipeline.jobs.text import TextJob


class Classify(TextJob):
    model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    def load_model(self, device: str) -> None:
        if missing := self._load("AutoModelForSequenceClassification", device):
            raise CannotFinish(
                f"The model {self.model!r} has no trained classifier ({min(missing)} is missing), "
                "so its labels would be random. Choose a text-classification model."
            )

    def infer(self, items: list[Any]) -> list[Any]:
        ids, mask = self._padded(items)
        config = self._network.config
        logits = self._network(input_ids=ids, attention_mask=mask).logits.float()
        if config.problem_type == "regression":
            scores = logits
        elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
            scores = logits.sigmoid()
        else:
            scores = logits.softmax(dim=1)
        best, labels = scores.max(dim=1)
        return [
            {**item["fields"], "label": config.id2label[label], "score": score}
            for item, label, score in zip(items, labels.tolist(), best.tolist(), strict=True)
        ]
