"""The `embed-images` and `classify-images` jobs."""

import importlib.util
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.core.errors import BadRecord, CannotFinish, UsageError, install_hint, suggestion
from pipeline.jobs.base import ModelJob, importing_for_good, without
from pipeline.records.identity import MISSING, field

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.jobs.images.framing import Framing, Pixels

_PROCESSOR = "preprocessor_config.json"


class ImageJob(ModelJob):
    image: str = "path"

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls) and cls.name in ("embed-images", "classify-images"):
            cls.name = ""  # Like any job, a subclass is named after itself.

    def preprocess(self, record: dict[str, Any]) -> Any:
        source, kept = self._source_of(record), self._kept(record)
        if isinstance(source, bytes) and self.keep is None:
            kept = without(kept, self.image)
        return {"pixels": self._pixels_of(source), "fields": kept}

    def _reads(self) -> list[str]:
        """The record's fields that the job reads."""
        return list(dict.fromkeys([self.image, *(self.keep or ())]))

    def _prepare(self) -> None:
        super()._prepare()
        _ = self._framing

    def _source_of(self, record: dict[str, Any]) -> Path | bytes:
        value = field(record, self.image)
        if isinstance(value, bytes):
            return value
        if value is MISSING:
            raise BadRecord(
                f"The record has no field {self.image!r}. Name the field that holds the image's "
                "file name or bytes with --option image=FIELD. "
                f"{suggestion(self.image, map(str, record))}"
            )
        if isinstance(value, dict) and "bytes" in value:  # As Hugging Face's Parquet files have.
            raise BadRecord(f"The image is one level down. Pass --option image={self.image}.bytes")
        if not isinstance(value, str | os.PathLike) or "://" in str(value):
            raise BadRecord(
                f"The field {self.image!r} holds {repr(value)[:60]}, which is neither a file's "
                "name nor its bytes."
            )
        return self.path(value)

    def _pixels_of(self, source: Path | bytes) -> "Pixels":
        frame = self._framing.frame
        from pipeline.jobs.images.decoding import decoded

        return frame(decoded(source))

    def _is_whole(self, folder: Path) -> bool:
        return all((folder / name).exists() for name in ("config.json", _PROCESSOR))

    @cached_property
    def _framing(self) -> "Framing":
        if importlib.util.find_spec("PIL") is None:
            raise UsageError(f"The {self.name} job needs Pillow. {install_hint('torch')}")
        from pipeline.jobs.images.decoding import leave_size_warnings_to_us
        from pipeline.jobs.images.framing import framing_for

        leave_size_warnings_to_us()
        processor, kind = self._json(_PROCESSOR), self._json("config.json").get("model_type", "")
        try:
            if not processor:
                raise ValueError(f"it has no {_PROCESSOR}")
            return framing_for(self._files, processor, kind)
        except Exception as error:
            raise CannotFinish(
                f"The {self.name} job cannot use the model {self.model!r}: {error}. Choose a "
                "transformers model for images, or write a job of your own."
            ) from None

    def _load_network(
        self, device: str, classifies: bool, loss: "Callable[[Tensor, Tensor], float]"
    ) -> None:
        with importing_for_good():
            from pipeline.jobs.images.network import Model, load_image_network

        model = Model(self.model, self._files, self._json("config.json"), self._framing, classifies)
        self._arithmetic, self._network = load_image_network(model, device, self.precision, loss)


class EmbedImages(ImageJob):
    name = "embed-images"
    model: str = "facebook/dinov2-small"

    _vector_field = "embedding"

    def load_model(self, device: str) -> None:
        with importing_for_good():
            from pipeline.jobs.networks.choice import cpu_has_bfloat16
            from pipeline.jobs.networks.outputs import vector_loss

        self._load_network(device, False, vector_loss)
        self._gains_from_fastest = device == "cpu" and cpu_has_bfloat16()

    def infer(self, items: list[Any]) -> list[Any]:
        return self._results(items, {self._vector_field: self._network(items)})

    def _query_item(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """What `infer` takes for a search's query, whose name is from the working folder."""
        try:
            if not os.path.isfile(path):
                raise BadRecord(f"There is no file {path}. Search images with an image's file.")
            return {"pixels": self._pixels_of(Path(path)), "fields": {}}
        except BadRecord as error:
            raise UsageError(str(error)) from None


class ClassifyImages(ImageJob):
    name = "classify-images"
    model: str = "microsoft/resnet-50"

    def load_model(self, device: str) -> None:
        with importing_for_good():
            from pipeline.jobs.networks.outputs import Labels

        self._labels = Labels(self._json("config.json"))
        self._load_network(device, True, self._labels.loss)

    def infer(self, items: list[Any]) -> list[Any]:
        return self._results(items, self._labels.columns(self._network(items)))
