"""What the jobs on text share: finding a record's text, and tokenizing it."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from pipeline.core.errors import BadRecord, suggestion
from pipeline.jobs.model import ModelBuiltIn, ModelJob
from pipeline.models.wordpiece import TOKEN_BYTES
from pipeline.records.files import FileRecord
from pipeline.records.identity import MISSING, field

if TYPE_CHECKING:
    from pipeline.models.tokens import TextInputs


class TextBuiltIn(ModelBuiltIn):
    input_key = "tokens"

    def reads(self) -> list[str]:
        return [self.job.text, *(self.job.keep or ())]

    def lengths(self, inputs: list[Any]) -> list[int]:
        return [len(tokens) // TOKEN_BYTES or 1 for tokens in inputs]

    def items_of(self, records: list[dict[str, Any]]) -> list[Any]:
        encoded = self.tokens_of(list(map(self._text_of, records)))
        return [
            {"tokens": tokens, "fields": fields}
            for tokens, fields in zip(encoded, map(self.kept, records), strict=True)
        ]

    def tokens_of(self, texts: list[str]) -> list[bytes]:
        return self.text_inputs.of(texts)

    def prepare(self) -> None:
        _ = self.text_inputs

    def _text_of(self, record: dict[str, Any]) -> str:
        name = self.job.text
        if isinstance(record, FileRecord) and name not in record:
            return record.text(self.job.path(record["path"]))
        text = field(record, name)
        if text is MISSING:
            raise BadRecord(
                f"The record has no field {name!r}. Name the field that holds the text "
                f"with --option text=FIELD. {suggestion(name, map(str, record))}"
            )
        if isinstance(text, bytes):  # Older Parquet writers do not mark text as such.
            text = text.decode()
        if not isinstance(text, str):
            raise BadRecord(f"The field {name!r} holds {repr(text)[:60]}, which is not text.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(
                f"The field {name!r} holds half of a surrogate pair, {text[error.start]!a}, "
                "as when text is cut in the middle of an emoji. Remove it, or export it whole."
            ) from None
        return text

    @cached_property
    def text_inputs(self) -> "TextInputs":
        model = self.hub_model
        from pipeline.models.tokens import TextInputs

        return TextInputs(model)


class TextJob(ModelJob):
    # These are in every stored fingerprint.
    text: str = "text"
    precision: Literal["auto", "float32", "float16", "half", "bfloat16", "fastest", "int8"] = "auto"  # type: ignore[assignment]

    @cached_property
    def __built_in__(self) -> TextBuiltIn:
        raise NotImplementedError

    def preprocess(self, record: dict[str, Any]) -> Any:
        return self.__built_in__.items_of([record])[0]

    def preprocess_batch(self, records: list[dict[str, Any]]) -> list[Any]:
        return self.__built_in__.items_of(records)

    def length(self, item: Any) -> int:
        return len(item["tokens"]) // TOKEN_BYTES
