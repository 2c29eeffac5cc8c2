"""What the jobs on text share: finding a record's text, and tokenizing it."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from pipeline.core.errors import BadRecord, suggestion
from pipeline.jobs.base import ModelJob
from pipeline.models.wordpiece import TOKEN_BYTES
from pipeline.records.files import FileRecord
from pipeline.records.identity import MISSING, field

if TYPE_CHECKING:
    from pipeline.models.tokens import TextInputs


class TextJob(ModelJob):
    # These are in every stored fingerprint.
    text: str = "text"
    precision: Literal["auto", "float32", "float16", "half", "bfloat16", "fastest", "int8"] = "auto"  # type: ignore[assignment]

    _model_input = "tokens"

    def preprocess(self, record: dict[str, Any]) -> Any:
        return self._items_of_records([record])[0]

    def preprocess_batch(self, records: list[dict[str, Any]]) -> list[Any]:
        return self._items_of_records(records)

    def length(self, item: Any) -> int:
        return len(item["tokens"]) // TOKEN_BYTES

    def _reads(self) -> list[str]:
        return [self.text, *(self.keep or ())]

    def _lengths(self, inputs: list[Any]) -> list[int]:
        return [len(tokens) // TOKEN_BYTES or 1 for tokens in inputs]

    def _items_of_records(self, records: list[dict[str, Any]]) -> list[Any]:
        encoded = self._tokens_of_texts(list(map(self._text_of, records)))
        return [
            {"tokens": tokens, "fields": fields}
            for tokens, fields in zip(encoded, map(self._kept, records), strict=True)
        ]

    def _tokens_of_texts(self, texts: list[str]) -> list[bytes]:
        return self._text_inputs.of(texts)

    def _prepare(self) -> None:
        _ = self._text_inputs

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

    @cached_property
    def _text_inputs(self) -> "TextInputs":
        model = self._hub_model
        from pipeline.models.tokens import TextInputs

        return TextInputs(model)
