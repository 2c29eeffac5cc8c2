"""A model's files, and what its library says about it."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy
from msgspec import Struct

from pipeline.core.errors import CannotFinish

Task = Literal["embed", "classify", "embed-images", "classify-images"]
Step = Literal["card", "export", "encoder"]  # The cache's entries that need the libraries.
Array = numpy.ndarray[Any, Any]
# A network gives a float32 row for each input. Several threads may call it at once.
Network = Callable[[list[Any]], Array]


class PreparingCrashed(CannotFinish):
    """The process that was preparing the model died."""


class Framing(Struct, frozen=True):
    """An image is resized and its middle is cut out. The model takes `pixels * scale + shift`."""

    size: tuple[int, int]  # The width and height of the cut.
    resized: tuple[int, int] | int  # The size before the cut, or only its short side.
    resample: int
    scale: list[float]
    shift: list[float]


class Card(Struct):
    warnings: list[str] = []
    is_saved_in_bfloat16: bool = False
    # For a classifier:
    labels: list[str] = []
    problem_type: str | None = None
    # For a model of texts:
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    most_tokens: int | None = None
    added_tokens: int = 0  # What the model reads beyond the text's tokens, such as a template.
    long_probe_tokens: int = 0
    takes_tokens: bool = False  # Whether a text's tokens are all that the reference needs.
    # For a model of images. If it has no framing, the library's processor prepares each image.
    framing: Framing | None = None

    @property
    def takes_arrays(self) -> bool:
        """Whether its inputs are tokens or pixels. Only the reference can run other models."""
        return self.takes_tokens or self.framing is not None


class HubModel:
    """A model's folder and its task. `preparing.open_model` makes one."""

    def __init__(
        self, name: str, folder: Path, task: Task, prepare: Callable[["HubModel", Step], Path]
    ) -> None:
        self.name, self.folder, self.task = name, folder, task
        self.takes_images = task.endswith("-images")
        self.classifies = task.startswith("classify")
        self._prepare = prepare

    def prepared(self, step: Step) -> Path:
        """The step's folder in the cache, which is built first if it is absent."""
        return self._prepare(self, step)

    @cached_property
    def card(self) -> Card:
        file = self.prepared("card") / "card.json"
        return msgspec.json.decode(file.read_bytes(), type=Card)

    @cached_property
    def tokenizer(self) -> Any:
        """The library's tokenizer, set to truncate. None if the library could not save it."""
        from tokenizers import Tokenizer

        file = self.prepared("card") / "tokenizer.json"
        return Tokenizer.from_file(str(file)) if file.exists() else None

    def refusal(self, reason: str) -> CannotFinish:
        return CannotFinish(f"The {self.task} job cannot use the model {self.name!r}: {reason}")
