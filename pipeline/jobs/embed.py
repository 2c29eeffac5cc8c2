"""The `embed` job: sentence-transformers' vector of each text."""

import copy
import shlex
from collections.abc import Collection
from functools import cached_property
from typing import Any

from pipeline.core.errors import BadRecord, UsageError
from pipeline.jobs.base import check_into, without
from pipeline.jobs.options import NewerOptions
from pipeline.jobs.passages import Splitter
from pipeline.jobs.text import TextJob
from pipeline.models.hub import read_json
from pipeline.records.identity import field
from pipeline.records.texts import TOKENS, BareText, Embeds


class Embed(TextJob):
    """Two underscores keep a name clear of those that users' subclasses have taken."""

    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    # Read these through `NewerOptions`, since a subclass may mean something else by them.
    into: str = "embedding"
    prefix: str = ""
    query_prefix: str = ""
    passage_tokens: int = 0
    passage_overlap: int = 0

    _model_task = "embed"
    _newer_options = (
        "revision",
        "into",
        "prefix",
        "query_prefix",
        "passage_tokens",
        "passage_overlap",
    )

    def _columns(self, inputs: list[bytes]) -> dict[str, Any]:
        return {self._vector_field: self._network(inputs)}

    def _query_item(self, text: str) -> dict[str, Any]:
        """What `infer` takes for a search's query."""
        if text != text.encode(errors="replace").decode():
            raise BadRecord("It is not valid Unicode. Check the terminal's encoding.")
        card, newer = self._hub_model.card, NewerOptions(self)
        prompt = card.prompts.get("query") or card.default_prompt
        prompt = newer.value("query_prefix") if newer.is_set("query_prefix") else prompt
        return {"tokens": self._text_inputs.of([text], prompt, is_query=True)[0], "fields": {}}

    def _stored_item(self, document: dict[str, Any]) -> dict[str, Any] | None:
        """What `infer` took for a stored result, if that still holds its text."""
        text = field(document, "text" if self.__splitter else self.text)
        if not isinstance(text, str):
            return None
        return {"tokens": self._tokens_of_texts([text])[0], "fields": {}}

    def _items_of_records(self, records: list[dict[str, Any]]) -> list[Any]:
        if BareText in map(type, records):
            return [self.__item_of(record) for record in records]
        if self.__splitter is None:
            return super()._items_of_records(records)
        passages = [self.__passages(self.__splitter, record) for record in records]
        return [(item for item in items) for items in passages]  # A generator means parts.

    def __item_of(self, record: dict[str, Any]) -> Any:
        if type(record) is not BareText:
            return self._items_of_records([record])[0]
        [tokens] = self._tokens_of_texts([self._text_of(record)])
        return {"tokens": tokens, "fields": {TOKENS: self._text_inputs.count_tokens(tokens)}}

    def _embeds(self) -> Embeds:
        return Embeds(str(self.model), self.text, self._vector_field)

    def __passages(self, splitter: Splitter, record: dict[str, Any]) -> list[Any]:
        text, kept = self._text_of(record), without(self._kept(record), self.text)
        parts = [
            {**kept, "text": text[start:end], "start": start, "end": end}
            for start, end in splitter.spans(text)
        ]
        encoded = self._tokens_of_texts([part["text"] for part in parts])
        return [{"tokens": each, "fields": part} for each, part in zip(encoded, parts, strict=True)]

    def _tokens_of_texts(self, texts: list[str]) -> list[bytes]:
        return self._text_inputs.of(texts, self.__prefix)

    def _advice(self) -> str:
        if "_hub_model" not in vars(self) or NewerOptions(self).is_set("prefix"):
            return super()._advice()
        prompts = self._hub_model.card.prompts
        prompt = prompts.get("document") or prompts.get("passage") or prompts.get("corpus")
        if prompt in (None, "", self.__prefix):
            return super()._advice()
        flag = shlex.quote(f"prefix={prompt}")
        return (
            f"{super()._advice()} The model has a prompt for documents, which is not used. "
            f"--option {flag} may improve searches, and recomputes what is stored."
        ).strip()

    def _check_options(self) -> None:
        super()._check_options()
        names = "into", "passage_tokens", "passage_overlap"
        into, most, overlap = map(NewerOptions(self).value, names)
        if into != Embed.into:
            of_passages = ["text", "start", "end"] if most else []
            check_into(into, [self.text.partition(".")[0], *of_passages])
        if overlap and overlap >= most:
            raise UsageError(f"passage_overlap={overlap} needs a larger passage_tokens.")
        if most and self.merge:
            raise UsageError(
                "Passages are documents of their own, so they cannot merge. "
                "Leave out passage_tokens, or store them in another collection without merging."
            )

    def _unsalted(self, given: Collection[str]) -> set[str]:
        names, newer = super()._unsalted(given), NewerOptions(self)
        if not newer.is_taken("query_prefix"):
            names.add("query_prefix")
        if "prefix" in names and newer.is_set("prefix") and self.__has_default_prompt():
            names.remove("prefix")  # Empty, it turns that prompt off.
        return names

    def __has_default_prompt(self) -> bool:
        """It reads the file, since the card may take seconds to make."""
        config = read_json(self._hub_model.folder / "config_sentence_transformers.json")
        return bool(config.get("prompts", {}).get(config.get("default_prompt_name")))

    def _prepare(self) -> None:
        super()._prepare()
        _ = self.__splitter

    @cached_property
    def _vector_field(self) -> str:
        return str(NewerOptions(self).value("into"))

    @cached_property
    def __prefix(self) -> str:
        """As in sentence-transformers, one that is given replaces the model's own prompt."""
        newer = NewerOptions(self)
        is_set = newer.is_set("prefix")
        return str(newer.value("prefix")) if is_set else self._hub_model.card.default_prompt

    @cached_property
    def __splitter(self) -> Splitter | None:
        most, overlap = map(NewerOptions(self).value, ("passage_tokens", "passage_overlap"))
        if not most:
            return None
        model = self._hub_model
        if most > (limit := model.card.most_tokens or most):
            raise UsageError(f"passage_tokens={most} is over the {limit} that the model reads.")
        if model.tokenizer is None:
            raise model.refusal("passage_tokens needs a model that has one fast tokenizer.")
        tokenizer = copy.deepcopy(model.tokenizer)
        tokenizer.no_truncation()

        def count(text: str) -> int:
            [tokens] = tokenizer.encode_batch_fast([self.__prefix + text])
            return len(tokens) + model.card.added_tokens

        splitter = Splitter(tokenizer, count, most, overlap)
        if splitter.room <= overlap:
            raise UsageError(
                f"passage_tokens={most} leaves no room for text: the special tokens, the prefix "
                f"and the overlap take {most - splitter.room + overlap}."
            )
        return splitter
