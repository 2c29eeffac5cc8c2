"""The `classify` job: the likeliest label of each text."""

from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.core.errors import CannotFinish
from pipeline.jobs.base import importing_for_good
from pipeline.jobs.text import TextJob

if TYPE_CHECKING:
    from torch import dtype

    from pipeline.jobs.networks.choice import Network


class Classify(TextJob):
    model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    def load_model(self, device: str) -> None:
        with importing_for_good():
            from pipeline.jobs.networks import choice, heads
            from pipeline.jobs.networks.checkpoint import read_checkpoint
            from pipeline.jobs.networks.encoder import Encoder
            from pipeline.jobs.networks.outputs import Labels

        config = self._json("config.json")
        self.__labels = labels = Labels(config)
        checkpoint = read_checkpoint(self._network_files, config)
        head = checkpoint.classifier if checkpoint else None
        if checkpoint and head and len(head.output[1]) == len(labels.names):
            plain = partial(Encoder, checkpoint, heads.classifier(head, device), device)
            self._load_network(plain, device, labels.loss)
        else:
            self._load_network(partial(self.__from_library, device), device, labels.loss)
        self._gains_from_fastest = device == "cpu" and choice.cpu_has_bfloat16()

    def _columns(self, tokens: list[bytes]) -> dict[str, Any]:
        return self.__labels.columns(self._network(tokens))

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
        self.__labels.names = network.config.id2label
        return network
