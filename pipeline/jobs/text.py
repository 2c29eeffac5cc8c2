"""What the jobs on text share: a tokenizer, and a network that takes its tokens."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.core.errors import BadRecord, suggestion
from pipeline.jobs.base import ModelJob
from pipeline.jobs.networks.probes import PROBES
from pipeline.jobs.wordpiece import TOKEN_BYTES, Tokenize, tokenizing_with
from pipeline.records.files import FileRecord
from pipeline.records.identity import MISSING, field

if TYPE_CHECKING:
    from torch import Tensor, dtype

    from pipeline.jobs.networks.choice import Network


class TextJob(ModelJob):
    text: str = "text"  # In every stored fingerprint, as ModelJob's options are.

    def preprocess(self, record: dict[str, Any]) -> Any:
        return self._items_of_records([record])[0]

    def preprocess_batch(self, records: list[dict[str, Any]]) -> list[Any]:
        return self._items_of_records(records)

    def length(self, item: Any) -> int:
        return len(item["tokens"]) // TOKEN_BYTES

    def infer(self, items: list[Any]) -> list[Any]:
        return self._results(items, self._columns([item["tokens"] for item in items]))

    def _reads(self) -> list[str]:
        return [self.text, *(self.keep or ())]

    def _is_lean(self) -> bool:
        hooks = ((getattr(self, name), getattr(TextJob, name)) for name in ("infer", "length"))
        return all(getattr(own, "__func__", None) is built_in for own, built_in in hooks)

    def _divide(self, items: list[Any]) -> tuple[list[Any], list[Any]]:
        try:
            return [item["tokens"] for item in items], [item["fields"] for item in items]
        except (KeyError, TypeError, IndexError):
            raise BadRecord(
                f"An item of the {self.name} job must be a dict with tokens and fields, as its "
                "own preprocess makes them."
            ) from None

    def _lengths(self, inputs: list[Any]) -> list[int]:
        return [len(tokens) // TOKEN_BYTES or 1 for tokens in inputs]

    def _columns(self, tokens: list[bytes]) -> dict[str, Any]:
        """Run the model. Each stored field gets a new column, which may be on the device."""
        raise NotImplementedError

    def _items_of_records(self, records: list[dict[str, Any]]) -> list[Any]:
        encoded = self._tokens_of_texts(list(map(self._text_of, records)))
        return [
            {"tokens": tokens, "fields": fields}
            for tokens, fields in zip(encoded, map(self._kept, records), strict=True)
        ]

    def _tokens_of_texts(self, texts: list[str]) -> list[bytes]:
        return self._run_tokenizer(texts)

    def _prepare(self) -> None:
        super()._prepare()
        _ = self._tokenizer

    def _text_of(self, record: dict[str, Any]) -> str:
        if isinstance(record, FileRecord) and self.text not in record:
            return record.text(self.path(record["path"]))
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

    def _is_whole(self, folder: Path) -> bool:
        vocabulary = any((folder / name).exists() for name in ("tokenizer.json", "vocab.txt"))
        return vocabulary and all(
            (folder / name).exists() for name in ("config.json", "tokenizer_config.json")
        )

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

    @cached_property
    def _run_tokenizer(self) -> Tokenize:
        return tokenizing_with(self._tokenizer)

    def _load_network(
        self,
        plain: "Callable[[dtype], Network]",
        device: str,
        loss: "Callable[[Tensor, Tensor], float]",
    ) -> None:
        from pipeline.jobs.networks.choice import Recipe, load_network

        recipe = Recipe(plain, device, self._most_tokens(), self._tokens_of_texts(PROBES), loss)
        self._arithmetic, self._network = load_network(recipe, self.precision)
