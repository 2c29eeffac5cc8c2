"""The `embed-images` and `classify-images` jobs."""

import importlib.util
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.core.errors import BadRecord, UsageError, install_hint, suggestion
from pipeline.jobs.base import ModelJob, without
from pipeline.jobs.labelling import LabellingJob
from pipeline.records.identity import MISSING, field


class ImageJob(ModelJob):
    image: str = "path"

    _model_input = "pixels"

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
        _ = self._image_inputs

    def _lengths(self, inputs: list[Any]) -> list[int]:
        return [1] * len(inputs)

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

    def _pixels_of(self, source: Path | bytes) -> Any:
        input_of = self._image_inputs
        from pipeline.jobs.images.decoding import decoded

        return input_of(decoded(source))

    @cached_property
    def _image_inputs(self) -> Callable[[Any], Any]:
        if importlib.util.find_spec("PIL") is None:
            raise UsageError(f"The {self.name} job needs Pillow. {install_hint('torch')}")
        model = self._hub_model
        from pipeline.jobs.images.decoding import leave_size_warnings_to_us
        from pipeline.models.framing import image_inputs

        leave_size_warnings_to_us()
        return image_inputs(model)


class EmbedImages(ImageJob):
    name = "embed-images"
    model: str = "facebook/dinov2-small"

    _model_task = "embed-images"
    _vector_field = "embedding"

    def _columns(self, inputs: list[Any]) -> dict[str, Any]:
        return {self._vector_field: self._network(inputs)}

    def _query_item(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """What `infer` takes for a search's query, whose name is from the working folder."""
        try:
            if not os.path.isfile(path):
                raise BadRecord(f"There is no file {path}. Search images with an image's file.")
            return {"pixels": self._pixels_of(Path(path)), "fields": {}}
        except BadRecord as error:
            raise UsageError(str(error)) from None


class ClassifyImages(ImageJob, LabellingJob):
    name = "classify-images"
    model: str = "microsoft/resnet-50"

    _model_task = "classify-images"
