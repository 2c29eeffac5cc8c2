"""What the jobs on text share: finding a record's text, and tokenizing it."""

from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from pipeline.jobs.model import ModelBuiltIn, ModelJob
from pipeline.jobs.reading import absent_fields, document_of, is_only_its_file, text_in
from pipeline.models.wordpiece import TOKEN_BYTES
from pipeline.records.texts import CUT_TEXTS, LACKING, TEXTS, paths_in

if TYPE_CHECKING:
    from pipeline.models.tokens import TextInputs


class TextBuiltIn(ModelBuiltIn):
    input_key = "tokens"

    def __init__(self, job: Any) -> None:
        super().__init__(job)
        self.counts: Counter[str] = Counter()

    def reads(self) -> list[str]:
        return [*dict.fromkeys([self.job.text, *paths_in(self.job.text)]), *(self.job.keep or ())]

    def take_counts(self) -> Counter[str]:
        counts, self.counts = self.counts, Counter()
        return counts

    def lengths(self, inputs: list[Any]) -> list[int]:
        return [len(tokens) // TOKEN_BYTES or 1 for tokens in inputs]

    def items_of(self, records: list[dict[str, Any]]) -> list[Any]:
        """A file with nothing to read gives None, which drops it."""
        texts = list(map(self.text_of, records))
        if None not in texts:
            return self._items_with(records, texts)
        present = [at for at, text in enumerate(texts) if text is not None]
        items = iter(self._items_with([records[x] for x in present], [texts[x] for x in present]))
        return [None if text is None else next(items) for text in texts]

    def text_of(self, record: dict[str, Any]) -> str | None:
        if type(record) is not dict and is_only_its_file(record, self.job.text):
            return document_of(self.job, record).whole or None
        return text_in(self.job, record, self.job.text)

    def count_fields(self, records: list[dict[str, Any]], names: str) -> None:
        for record in records:
            absent = absent_fields(record, names)
            self.counts.update({LACKING + path: count for path, count in absent.items()})

    def _items_with(self, records: list[dict[str, Any]], texts: list[Any]) -> list[Any]:
        encoded = self.tokens_of(texts)
        items = [
            {"tokens": tokens, "fields": fields}
            for tokens, fields in zip(encoded, map(self.kept, records), strict=True)
        ]
        self.counts[TEXTS] += len(texts)
        self.counts[CUT_TEXTS] += self.text_inputs.count_cut(texts, encoded, self.prefix)
        if "," in self.job.text:
            self.count_fields(records, self.job.text)
        return items

    @property
    def prefix(self) -> str:
        return ""

    def tokens_of(self, texts: list[str]) -> list[bytes]:
        return self.text_inputs.of(texts, self.prefix)

    def prepare(self) -> None:
        _ = self.text_inputs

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
