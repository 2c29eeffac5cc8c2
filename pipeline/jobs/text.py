"""What the built-in jobs share: a hub model's files, its tokenizer, and padded batches."""

import contextlib
import gc
import importlib.util
import json
from array import array
from collections.abc import Iterator
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Literal

from pipeline.core.errors import BadRecord, UsageError, install_hint, suggestion
from pipeline.definition.job import Job
from pipeline.jobs.hub import model_folder
from pipeline.records.identity import MISSING, field

_TOKEN_BYTES = array("i").itemsize


class TextJob(Job):
    # These are in every stored fingerprint: a new option would have all results recomputed.
    model: str = ""
    text: str = "text"
    keep: list[str] | None = None
    precision: Literal["auto", "float32", "float16", "half", "bfloat16"] = "auto"

    thread_safe = True

    def preprocess(self, record: dict[str, Any]) -> Any:
        return TextJob.preprocess_batch(self, [record])[0]

    def preprocess_batch(self, records: list[dict[str, Any]]) -> list[Any]:
        encoded = self._tokenizer.encode_batch_fast([self._text_of(record) for record in records])
        return [
            {"tokens": array("i", each.ids).tobytes(), "fields": self._kept(record)}
            for each, record in zip(encoded, records, strict=True)
        ]

    def length(self, item: Any) -> int:
        return len(item["tokens"]) // _TOKEN_BYTES

    def _prepare(self) -> None:
        for package in ("torch", "transformers"):
            if importlib.util.find_spec(package) is None:
                raise UsageError(f"The {self.name} job needs {package}. {install_hint('torch')}")
        _ = self._tokenizer

    def _text_of(self, record: dict[str, Any]) -> str:
        text = field(record, self.text)
        if text is MISSING:
            raise BadRecord(
                f"The record has no field {self.text!r}. Name the field that holds the text "
                f"with --option text=FIELD. {suggestion(self.text, map(str, record))}"
            )
        if isinstance(text, bytes):  # Older Parquet writers do not mark text as such.
            text = text.decode()
        if not isinstance(text, str):
            raise BadRecord(f"The field {self.text!r} holds {repr(text)[:60]}, which is not text.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(
                f"The field {self.text!r} holds half of a surrogate pair, {text[error.start]!a}, "
                "as when text is cut in the middle of an emoji. Remove it, or export it whole."
            ) from None
        return text

    def _kept(self, record: dict[str, Any]) -> dict[str, Any]:
        if self.keep is None:
            return {} if self.merge else record
        kept: dict[str, Any] = {}
        for path in self.keep:
            if (value := field(record, path)) is not MISSING:
                *outer, name = [path] if path in record else path.split(".")
                if not any(path.startswith(f"{other}.") for other in self.keep) or not outer:
                    reduce(lambda into, each: into.setdefault(each, {}), outer, kept)[name] = value
        return kept

    @cached_property
    def _files(self) -> Path:
        return model_folder(self.model, self._is_whole)

    def _is_whole(self, folder: Path) -> bool:
        """Whether a cached model has all that this job reads."""
        vocabulary = any((folder / name).exists() for name in ("tokenizer.json", "vocab.txt"))
        return vocabulary and all(
            (folder / name).exists() for name in ("config.json", "tokenizer_config.json")
        )

    @property
    def _network_files(self) -> Path:
        return self._files

    def _json(self, name: str) -> Any:
        file = self._network_files / name
        return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}

    def _most_tokens(self) -> int:
        limits = (
            self._json("tokenizer_config.json").get("model_max_length"),
            self._json("config.json").get("max_position_embeddings"),
        )
        return int(min((limit for limit in limits if limit and 0 < limit < 2**30), default=512))

    @cached_property
    def _tokenizer(self) -> Any:
        if (self._network_files / "tokenizer.json").exists():  # Spares the pool importing torch.
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_file(str(self._network_files / "tokenizer.json"))
        else:
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(self._network_files).backend_tokenizer
        side = self._json("tokenizer_config.json").get("truncation_side", "right")
        tokenizer.no_padding()
        tokenizer.enable_truncation(self._most_tokens(), direction=side)
        return tokenizer

    def _load(self, kind: str, device: str) -> Any:
        """Load the weights with the transformers class of that name. Returns what it missed."""
        with importing_for_good():
            import transformers.modeling_utils

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        network, report = getattr(transformers, kind).from_pretrained(
            self._network_files, dtype=self._dtype(device), output_loading_info=True
        )
        self._device, self._network = device, network.to(device).eval()
        return report["missing_keys"]

    def _dtype(self, device: str) -> Any:
        import torch

        automatic = "float32" if device == "cpu" else "float16"
        return getattr(torch, automatic if self.precision == "auto" else self.precision)

    def _padded(self, items: list[Any]) -> tuple[Any, Any]:
        """Token ids and their mask, on the device."""
        import numpy

        from pipeline.jobs.transfers import to_device

        tokens = [item["tokens"] for item in items]
        lengths = numpy.fromiter(map(len, tokens), numpy.int64, len(tokens)) // _TOKEN_BYTES
        mask = numpy.arange(lengths.max()) < lengths[:, None]
        ids = numpy.full(mask.shape, self._network.config.pad_token_id or 0, numpy.int64)
        ids[mask] = numpy.frombuffer(b"".join(tokens), numpy.intc)
        return to_device(ids, self._device), to_device(mask.astype(numpy.int64), self._device)


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """A framework makes millions of objects that never die. Scanning them takes over a second."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if collecting:
            gc.enable()
