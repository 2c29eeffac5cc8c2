"""The `embed-images` and `classify-images` jobs."""

import importlib.util
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.core.errors import BadRecord, UsageError, install_hint, suggestion
from pipeline.jobs.base import without
from pipeline.jobs.labelling import LabellingBuiltIn, LabellingJob
from pipeline.jobs.model import ModelBuiltIn, ModelJob
from pipeline.records.identity import MISSING, field


class ImageBuiltIn(ModelBuiltIn):
    input_key = "pixels"

    def item_of(self, record: dict[str, Any]) -> Any:
        source, kept = self._source_of(record), self.kept(record)
        if isinstance(source, bytes) and self.job.keep is None:
            kept = without(kept, self.job.image)
        return {"pixels": self._pixels_of(source), "fields": kept}

    def reads(self) -> list[str]:
        return list(dict.fromkeys([self.job.image, *(self.job.keep or ())]))

    def prepare(self) -> None:
        _ = self.image_inputs

    def _source_of(self, record: dict[str, Any]) -> Path | bytes:
        value = field(record, self.job.image)
        if isinstance(value, bytes):
            return value
        if value is MISSING:
            raise BadRecord(
                f"The record has no field {self.job.image!r}. Name the field that holds the "
                "image's file name or bytes with --option image=FIELD. "
                f"{suggestion(self.job.image, map(str, record))}"
            )
        if isinstance(value, dict) and "bytes" in value:  # As Hugging Face's Parquet files have.
            raise BadRecord(
                f"The image is one level down. Pass --option image={self.job.image}.bytes"
            )
        if not isinstance(value, str | os.PathLike) or "://" in str(value):
            raise BadRecord(
                f"The field {self.job.image!r} holds {repr(value)[:60]}, which is neither a file's "
                "name nor its bytes."
            )
        return Path(self.job.path(value))

    def _pixels_of(self, source: Path | bytes) -> Any:
        input_of = self.image_inputs
        from pipeline.jobs.images.decoding import decoded

        return input_of(decoded(source))

    @cached_property
    def image_inputs(self) -> Callable[[Any], Any]:
        if importlib.util.find_spec("PIL") is None:
            raise UsageError(f"The {self.job.name} job needs Pillow. {install_hint('torch')}")
        model = self.hub_model
        from pipeline.jobs.images.decoding import leave_size_warnings_to_us
        from pipeline.models.framing import image_inputs

        leave_size_warnings_to_us()
        return image_inputs(model)


class BuiltInEmbedImages(ImageBuiltIn):
    task = "embed-images"
    vector_field = "embedding"

    def columns(self, inputs: list[Any]) -> dict[str, Any]:
        return {self.vector_field: self.network(inputs)}

    def query_item(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """The query is a file's name, from the working folder."""
        try:
            if not os.path.isfile(path):
                raise BadRecord(f"There is no file {path}. Search images with an image's file.")
            return {"pixels": self._pixels_of(Path(path)), "fields": {}}
        except BadRecord as error:
            raise UsageError(str(error)) from None


class BuiltInClassifyImages(ImageBuiltIn, LabellingBuiltIn):
    task = "classify-images"


class ImageJob(ModelJob):
    image: str = "path"

    @cached_property
    def __built_in__(self) -> ImageBuiltIn:
        raise NotImplementedError

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls) and cls.name in ("embed-images", "classify-images"):
            cls.name = ""  # Like any job, a subclass is named after itself.

    def preprocess(self, record: dict[str, Any]) -> Any:
        return self.__built_in__.item_of(record)


class EmbedImages(ImageJob):
    name = "embed-images"
    model: str = "facebook/dinov2-small"

    @cached_property
    def __built_in__(self) -> BuiltInEmbedImages:
        return BuiltInEmbedImages(self)


class ClassifyImages(ImageJob, LabellingJob):
    name = "classify-images"
    model: str = "microsoft/resnet-50"

    @cached_property
    def __built_in__(self) -> BuiltInClassifyImages:
        return BuiltInClassifyImages(self)
