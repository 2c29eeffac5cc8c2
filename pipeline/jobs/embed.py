"""The `embed` job: sentence-transformers' vector of each text."""

import shlex
from collections.abc import Collection
from functools import cached_property
from typing import Any

from pipeline.core.errors import BadRecord, UsageError
from pipeline.documents.readable import Readable, Section, of_text, plain_lines
from pipeline.jobs.base import check_into, without
from pipeline.jobs.passages import Passages
from pipeline.jobs.reading import document_of, is_only_its_file, text_in
from pipeline.jobs.text import TextBuiltIn, TextJob
from pipeline.models.hub import read_json
from pipeline.records.identity import MISSING, field
from pipeline.records.texts import (
    TEXTS,
    TOKENS,
    BareText,
    Embeds,
    has_nothing,
    paths_in,
    values_named,
)


class BuiltInEmbed(TextBuiltIn):
    task = "embed"
    newer_options = (
        "revision",
        "into",
        "prefix",
        "query_prefix",
        "passage_tokens",
        "passage_overlap",
        "context",
    )

    def columns(self, inputs: list[bytes]) -> dict[str, Any]:
        return {self.vector_field: self.network(inputs)}

    def query_item(self, text: str) -> dict[str, Any]:
        if text != text.encode(errors="replace").decode():
            raise BadRecord("It is not valid Unicode. Check the terminal's encoding.")
        card, newer = self.hub_model.card, self.options
        prompt = card.prompts.get("query") or card.default_prompt
        prompt = newer.value("query_prefix") if newer.is_set("query_prefix") else prompt
        [tokens] = self.text_inputs.of([text], prompt, is_query=True)
        return {"tokens": tokens, "fields": {TOKENS: self.text_inputs.count_tokens(tokens)}}

    def reads(self) -> list[str]:
        context = [self._context, *paths_in(self._context)] if self._context else []
        return [*super().reads(), *dict.fromkeys(context)]

    def stored_item(self, document: dict[str, Any]) -> dict[str, Any] | None:
        text = field(document, self.embeds().stored_text)
        if not isinstance(text, str) or self._context:
            return None
        return {"tokens": self.tokens_of([text])[0], "fields": {}}

    def text_of(self, record: dict[str, Any]) -> str | None:
        text = super().text_of(record)
        return self._heading_of(record) + text if self._context and text is not None else text

    def items_of(self, records: list[dict[str, Any]]) -> list[Any]:
        if BareText in map(type, records):
            return [self._item_of(record) for record in records]
        if self._passages is None:
            items = super().items_of(records)
        else:
            passages = [self._items_of_passages(self._passages, record) for record in records]
            items = [(item for item in own) for own in passages]  # A generator means parts.
            self.counts[TEXTS] += len(records)
            if "," in self.job.text:
                self.count_fields(records, self.job.text)
        if self._context:
            self.count_fields(records, self._context)
        return items

    def _item_of(self, record: dict[str, Any]) -> Any:
        if type(record) is not BareText:
            return self.items_of([record])[0]
        [tokens] = self.tokens_of([text_in(self.job, record, self.job.text)])
        return {"tokens": tokens, "fields": {TOKENS: self.text_inputs.count_tokens(tokens)}}

    def embeds(self) -> Embeds:
        stored_text = "text" if self.options.value("passage_tokens") else self.job.text
        return Embeds(str(self.job.model), self.job.text, self.vector_field, stored_text)

    def _items_of_passages(self, passages: Passages, record: dict[str, Any]) -> list[Any]:
        names, heading = self.job.text, self._heading_of(record)
        if is_only_its_file(record, names):
            document, is_file = document_of(self.job, record), True
        else:
            document, is_file = of_text(text := text_in(self.job, record, names)), False
            if has_nothing(text):  # Unlike a file, a record of an input file still has a result.
                document = Readable(text, [Section(0, len(text))])
        kept = self.kept(record)
        for path in paths_in(names) if field(record, names) is MISSING else [names]:
            kept = without(kept, path)
        parts = [{**kept, **fields} for fields in passages.of(document, heading, is_file)]
        texts = [plain_lines(part["text"]) if is_file else part["text"] for part in parts]
        encoded = self.tokens_of([heading + text for text in texts])
        return [{"tokens": each, "fields": part} for each, part in zip(encoded, parts, strict=True)]

    def _heading_of(self, record: dict[str, Any]) -> str:
        """What the option `context` puts before a text."""
        values = values_named(record, self._context) if self._context else []
        context = "\n".join(str(each) for each in values if not has_nothing(each))
        context = self._passages.fitted(context) if context and self._passages else context
        return context and f"{context}\n\n"

    def advice(self) -> str:
        if not self.has_hub_model or self.options.is_set("prefix"):
            return super().advice()
        prompts = self.hub_model.card.prompts
        prompt = prompts.get("document") or prompts.get("passage") or prompts.get("corpus")
        if prompt in (None, "", self.prefix):
            return super().advice()
        flag = shlex.quote(f"prefix={prompt}")
        return (
            f"{super().advice()} The model has a prompt for documents, which is not used. "
            f"--option {flag} may improve searches, and recomputes what is stored."
        ).strip()

    def check_options(self) -> None:
        super().check_options()
        names = "into", "passage_tokens", "passage_overlap"
        into, most, overlap = map(self.options.value, names)
        if into != Embed.into:
            of_passages = ["text", "start", "end"] if most else []
            read = [path.partition(".")[0] for path in paths_in(self.job.text)]
            check_into(into, [*read, *of_passages])
        if overlap and overlap >= most:
            raise UsageError(f"passage_overlap={overlap} needs a larger passage_tokens.")
        if most and self.job.merge:
            raise UsageError(
                "passage_tokens cannot be used with --in-place or merge, as each passage is a "
                "document of its own. Leave it out, or store the passages in another collection."
            )

    def unsalted(self, given: Collection[str]) -> set[str]:
        names, newer = super().unsalted(given), self.options
        if not newer.is_taken("query_prefix"):
            names.add("query_prefix")
        if "prefix" in names and newer.is_set("prefix") and self._has_default_prompt():
            names.remove("prefix")  # Empty, it turns that prompt off.
        return names

    def _has_default_prompt(self) -> bool:
        """It reads the file, since the card may take seconds to make."""
        config = read_json(self.hub_model.folder / "config_sentence_transformers.json")
        return bool(config.get("prompts", {}).get(config.get("default_prompt_name")))

    def prepare(self) -> None:
        super().prepare()
        _ = self._passages

    @cached_property
    def vector_field(self) -> str:  # type: ignore[override]
        return str(self.options.value("into"))

    @cached_property
    def _context(self) -> str:
        return str(self.options.value("context"))

    @cached_property
    def prefix(self) -> str:
        """As in sentence-transformers, one that is given replaces the model's own prompt."""
        newer = self.options
        is_set = newer.is_set("prefix")
        return str(newer.value("prefix")) if is_set else self.hub_model.card.default_prompt

    @cached_property
    def _passages(self) -> Passages | None:
        most, overlap = map(self.options.value, ("passage_tokens", "passage_overlap"))
        if not most:
            return None
        if (model := self.hub_model).tokenizer is None:
            raise model.refusal("passage_tokens needs a model that has one fast tokenizer.")
        return Passages(model, self.text_inputs.untruncated, self.prefix, most, overlap)


class Embed(TextJob):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    # Read these through `NewerOptions`, since a subclass may mean something else by them.
    into: str = "embedding"
    prefix: str = ""
    query_prefix: str = ""
    passage_tokens: int = 0
    passage_overlap: int = 0
    context: str = ""

    @cached_property
    def __built_in__(self) -> BuiltInEmbed:
        return BuiltInEmbed(self)
