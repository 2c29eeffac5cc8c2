"""A model's files, and what its library says about it."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy
from msgspec import Struct

from pipeline.core.errors import CannotFinish
from pipeline.models import cache

Task = Literal["embed", "classify", "embed-images", "classify-images"]
Array = numpy.ndarray[Any, Any]
# From inputs to a float32 row for each. Several threads may call it at once.
Network = Callable[[list[Any]], Array]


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
    # Of a classifier.
    labels: list[str] = []
    problem_type: str | None = None
    # Of a model of texts.
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    most_tokens: int | None = None
    added_tokens: int = 0  # How many more it reads than its tokenizer gives, as from a template.
    long_probe_tokens: int = 0
    takes_tokens: bool = False  # Whether a text's tokens are all that the reference needs.
    # Of a model of images. Without it, the library's processor prepares each image.
    framing: Framing | None = None

    @property
    def takes_arrays(self) -> bool:
        """Only then can anything but the reference compute it."""
        return self.takes_tokens or self.framing is not None


class HubModel:
    def __init__(self, name: str, folder: Path, task: Task) -> None:
        self.name, self.folder, self.task = name, folder, task
        self.takes_images = task.endswith("-images")
        self.classifies = task.startswith("classify")

    @cached_property
    def card(self) -> Card:
        file = cache.prepared(self, "card") / "card.json"
        return msgspec.json.decode(file.read_bytes(), type=Card)

    @cached_property
    def tokenizer(self) -> Any:
        """The library's own, which truncates as the model needs. None if it cannot be saved."""
        from tokenizers import Tokenizer

        file = cache.prepared(self, "card") / "tokenizer.json"
        return Tokenizer.from_file(str(file)) if file.exists() else None

    def refusal(self, reason: str) -> CannotFinish:
        return CannotFinish(f"The {self.task} job cannot use the model {self.name!r}: {reason}")
