"""The `classify` job: the likeliest label of each text."""

from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.core.errors import CannotFinish
from pipeline.jobs.text import TextJob, importing_for_good

if TYPE_CHECKING:
    from torch import Tensor, dtype

    from pipeline.jobs.networks.choice import Network

_SCORE_TOLERANCE = 0.02


class Classify(TextJob):
    model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    def load_model(self, device: str) -> None:
        with importing_for_good():
            from pipeline.jobs.networks import choice, heads
            from pipeline.jobs.networks.checkpoint import read_checkpoint
            from pipeline.jobs.networks.encoder import Encoder

        config = self._json("config.json")
        self.__problem = config.get("problem_type")
        checkpoint = read_checkpoint(self._network_files, config)
        named = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}  # transformers' default.
        self.__labels = {int(number): label for number, label in named.items()}
        if checkpoint and (head := checkpoint.classifier) and len(head.output[1]) == len(named):
            plain = partial(Encoder, checkpoint, heads.classifier(head, device), device)
            self._load_network(plain, device, self.__loss)
        else:
            self._load_network(partial(self.__from_library, device), device, self.__loss)
        self._gains_from_fastest = device == "cpu" and choice.cpu_has_bfloat16()

    def _columns(self, tokens: list[bytes]) -> dict[str, Any]:
        logits = self._network(tokens).cpu()  # The batch's one wait: labels are text.
        if self.__problem == "regression":
            scores = logits
        else:
            scores = logits.softmax(dim=1) if self.__is_one_of_many(logits) else logits.sigmoid()
        best, labels = scores.max(dim=1)
        return {
            "label": list(map(self.__labels.__getitem__, labels.tolist())),
            "score": best.tolist(),
        }

    def __is_one_of_many(self, logits: "Tensor") -> bool:
        return self.__problem in (None, "single_label_classification") and logits.shape[1] > 1

    def __loss(self, logits: "Tensor", expected: "Tensor") -> float:
        """A sure score hides a large error in its logit, and the probes' are mostly sure. So this
        is what their errors would do to a score near a half, which moves a quarter as far."""
        if not logits.argmax(1).equal(expected.argmax(1)):
            return float("inf")
        errors = (logits - expected).gather(1, expected.argsort(1, descending=True)[:, :2])
        worst = (errors.diff() if self.__is_one_of_many(logits) else errors).abs().max()
        return float(worst) / (1 if self.__problem == "regression" else 4) / _SCORE_TOLERANCE

    def __from_library(self, device: str, dtype: "dtype") -> "Network":
        with importing_for_good():
            from pipeline.jobs.networks.library import LibraryNetwork

        kind, folder = "AutoModelForSequenceClassification", self._network_files
        network = LibraryNetwork(kind, folder, lambda logits, _: logits.float(), device, dtype)
        if missing := network.missing_weights:
            raise CannotFinish(
                f"The model {self.model!r} has no trained classifier ({missing[0]} is missing), "
                "so its labels would be random. Choose a text-classification model."
            )
        self.__labels = network.config.id2label
        return network
