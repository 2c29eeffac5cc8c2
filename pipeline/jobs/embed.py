"""The `embed` job: sentence-transformers' vector of each text."""

import copy
import shlex
from collections.abc import Collection
from functools import cached_property
from typing import Any

from pipeline.core.errors import BadRecord, UsageError
from pipeline.jobs.base import check_into, without
from pipeline.jobs.passages import Splitter
from pipeline.jobs.text import TextBuiltIn, TextJob
from pipeline.models.hub import read_json
from pipeline.records.identity import field
from pipeline.records.texts import TOKENS, BareText, Embeds


class BuiltInEmbed(TextBuiltIn):
    task = "embed"
    newer_options = (
        "revision",
        "into",
        "prefix",
        "query_prefix",
        "passage_tokens",
        "passage_overlap",
    )

    def columns(self, inputs: list[bytes]) -> dict[str, Any]:
        return {self.vector_field: self.network(inputs)}

    def query_item(self, text: str) -> dict[str, Any]:
        if text != text.encode(errors="replace").decode():
            raise BadRecord("It is not valid Unicode. Check the terminal's encoding.")
        card, newer = self.hub_model.card, self.options
        prompt = card.prompts.get("query") or card.default_prompt
        prompt = newer.value("query_prefix") if newer.is_set("query_prefix") else prompt
        return {"tokens": self.text_inputs.of([text], prompt, is_query=True)[0], "fields": {}}

    def stored_item(self, document: dict[str, Any]) -> dict[str, Any] | None:
        text = field(document, "text" if self._splitter else self.job.text)
        if not isinstance(text, str):
            return None
        return {"tokens": self.tokens_of([text])[0], "fields": {}}

    def items_of(self, records: list[dict[str, Any]]) -> list[Any]:
        if BareText in map(type, records):
            return [self._item_of(record) for record in records]
        if self._splitter is None:
            return super().items_of(records)
        passages = [self._passages(self._splitter, record) for record in records]
        return [(item for item in items) for items in passages]  # A generator means parts.

    def _item_of(self, record: dict[str, Any]) -> Any:
        if type(record) is not BareText:
            return self.items_of([record])[0]
        [tokens] = self.tokens_of([self._text_of(record)])
        return {"tokens": tokens, "fields": {TOKENS: self.text_inputs.count_tokens(tokens)}}

    def embeds(self) -> Embeds:
        return Embeds(str(self.job.model), self.job.text, self.vector_field)

    def _passages(self, splitter: Splitter, record: dict[str, Any]) -> list[Any]:
        text, kept = self._text_of(record), without(self.kept(record), self.job.text)
        parts = [
            {**kept, "text": text[start:end], "start": start, "end": end}
            for start, end in splitter.spans(text)
        ]
        encoded = self.tokens_of([part["text"] for part in parts])
        return [{"tokens": each, "fields": part} for each, part in zip(encoded, parts, strict=True)]

    def tokens_of(self, texts: list[str]) -> list[bytes]:
        return self.text_inputs.of(texts, self._prefix)

    def advice(self) -> str:
        if not self.has_hub_model or self.options.is_set("prefix"):
            return super().advice()
        prompts = self.hub_model.card.prompts
        prompt = prompts.get("document") or prompts.get("passage") or prompts.get("corpus")
        if prompt in (None, "", self._prefix):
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
            check_into(into, [self.job.text.partition(".")[0], *of_passages])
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
        _ = self._splitter

    @cached_property
    def vector_field(self) -> str:  # type: ignore[override]
        return str(self.options.value("into"))

    @cached_property
    def _prefix(self) -> str:
        """As in sentence-transformers, one that is given replaces the model's own prompt."""
        newer = self.options
        is_set = newer.is_set("prefix")
        return str(newer.value("prefix")) if is_set else self.hub_model.card.default_prompt

    @cached_property
    def _splitter(self) -> Splitter | None:
        most, overlap = map(self.options.value, ("passage_tokens", "passage_overlap"))
        if not most:
            return None
        model = self.hub_model
        if most > (limit := model.card.most_tokens or most):
            raise UsageError(f"passage_tokens={most} is over the {limit} that the model reads.")
        if model.tokenizer is None:
            raise model.refusal("passage_tokens needs a model that has one fast tokenizer.")
        tokenizer = copy.deepcopy(model.tokenizer)
        tokenizer.no_truncation()

        def count(text: str) -> int:
            [tokens] = tokenizer.encode_batch_fast([self._prefix + text])
            return len(tokens) + model.card.added_tokens

        splitter = Splitter(tokenizer, count, most, overlap)
        if splitter.room <= overlap:
            raise UsageError(
                f"passage_tokens={most} leaves no room for text: the special tokens, the prefix "
                f"and the overlap take {most - splitter.room + overlap}."
            )
        return splitter


class Embed(TextJob):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    # Read these through `NewerOptions`, since a subclass may mean something else by them.
    into: str = "embedding"
    prefix: str = ""
    query_prefix: str = ""
    passage_tokens: int = 0
    passage_overlap: int = 0

    @cached_property
    def __built_in__(self) -> BuiltInEmbed:
        return BuiltInEmbed(self)
