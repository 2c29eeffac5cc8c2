"""The `embed` job: sentence-transformers' vectors, without the cost of importing it."""

import copy
import json
from collections.abc import Collection
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.core.errors import BadRecord, CannotFinish, UsageError
from pipeline.jobs.base import importing_for_good, without
from pipeline.jobs.options import NewerOptions
from pipeline.jobs.passages import Splitter
from pipeline.jobs.text import TextJob
from pipeline.jobs.wordpiece import TOKEN_BYTES
from pipeline.records.identity import field
from pipeline.records.texts import TOKENS, BareText, Embeds

if TYPE_CHECKING:
    from torch import dtype

    from pipeline.jobs.networks.choice import Network
    from pipeline.jobs.networks.encoder import Finish

_NEWER = ("into", "prefix", "query_prefix", "passage_tokens", "passage_overlap")
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Embed(TextJob):
    """Two underscores keep a name clear of those that users' subclasses have taken."""

    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    # Read these through `__newer`, since a subclass may mean something else by them.
    into: str = "embedding"
    prefix: str = ""
    query_prefix: str = ""
    passage_tokens: int = 0
    passage_overlap: int = 0

    def load_model(self, device: str) -> None:
        with importing_for_good():
            from pipeline.jobs.networks import choice
            from pipeline.jobs.networks.checkpoint import read_checkpoint
            from pipeline.jobs.networks.encoder import Encoder
            from pipeline.jobs.networks.outputs import vector_loss

        finish = self.__finish(device)
        if checkpoint := read_checkpoint(self._network_files, self._json("config.json")):
            self._load_network(partial(Encoder, checkpoint, finish, device), device, vector_loss)
        else:
            self._load_network(partial(self.__from_library, finish, device), device, vector_loss)
        quicker = choice.cpu_has_bfloat16() or bool(checkpoint and choice.cpu_has_int8())
        self._gains_from_fastest = device == "cpu" and quicker

    def _columns(self, tokens: list[bytes]) -> dict[str, Any]:
        return {self._vector_field: self._network(tokens)}

    def _query_item(self, text: str) -> dict[str, Any]:
        """What `infer` takes for a search's query."""
        if text != text.encode(errors="replace").decode():
            raise BadRecord("It is not valid Unicode. Check the terminal's encoding.")
        prefix = self.__newer.value("query_prefix") or self._prompt
        return {"tokens": self._run_tokenizer(self.__prompted(prefix, [text]))[0], "fields": {}}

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
        return {"tokens": tokens, "fields": {TOKENS: len(tokens) // TOKEN_BYTES}}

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
        return self._run_tokenizer(self.__prompted(self.__prefix, texts))

    def __prompted(self, prefix: str, texts: list[str]) -> list[str]:
        texts = [prefix + text for text in texts] if prefix else texts
        return list(map(str.lower, texts)) if self._settings.get("do_lower_case") else texts

    def _check_options(self) -> None:
        values = {name: self.__newer.value(name) for name in _NEWER}
        for name, value in values.items():
            kind = type(getattr(Embed, name))
            if type(value) is not kind or (kind is int and value < 0):
                wanted = "text" if kind is str else "a whole number, 0 or more"
                raise UsageError(f"The option {name} must be {wanted}, not {value!r}.")
        into, most, overlap = values["into"], values["passage_tokens"], values["passage_overlap"]
        if not into or "." in into or "\0" in into or into.startswith("$"):
            raise UsageError(
                f"The option into cannot be {into!r}. Name a field, with no dot and no leading $."
            )
        reserved = ["_id", "_pipeline", self.text.partition(".")[0]]
        reserved += ["text", "start", "end"] if most else []
        if into != Embed.into and into in reserved:
            raise UsageError(f"The option into cannot be {into!r}, as that field is in use.")
        if overlap and overlap >= most:
            raise UsageError(f"passage_overlap={overlap} needs a larger passage_tokens.")
        if most and self.merge:
            raise UsageError(
                "Passages are documents of their own, so they cannot merge. "
                "Leave out passage_tokens, or store them in another collection without merging."
            )

    def _unsalted(self, given: Collection[str]) -> set[str]:
        names = {name for name in _NEWER if not self.__newer.is_salted(name, given)}
        return names if self.__newer.is_taken("query_prefix") else names | {"query_prefix"}

    def _prepare(self) -> None:
        super()._prepare()
        _ = self.__splitter

    @property
    def __newer(self) -> NewerOptions:
        return NewerOptions(self, Embed)

    @cached_property
    def _vector_field(self) -> str:
        return str(self.__newer.value("into"))

    @cached_property
    def __prefix(self) -> str:
        """As in sentence-transformers, one that is given replaces the model's own prompt."""
        return self.__newer.value("prefix") or self._prompt

    @cached_property
    def __splitter(self) -> Splitter | None:
        most, overlap = map(self.__newer.value, ("passage_tokens", "passage_overlap"))
        if not most:
            return None
        if most > (limit := self._most_tokens()):
            raise UsageError(f"passage_tokens={most} is over the {limit} that the model reads.")
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.no_truncation()

        def count(text: str) -> int:
            return len(tokenizer.encode_batch_fast(self.__prompted(self.__prefix, [text]))[0])

        splitter = Splitter(tokenizer, count, most, overlap)
        if splitter.room <= overlap:
            raise UsageError(
                f"passage_tokens={most} leaves no room for text: the special tokens, the prefix "
                f"and the overlap take {most - splitter.room + overlap}."
            )
        return splitter

    def __finish(self, device: str) -> "Finish":
        from pipeline.jobs.networks import heads

        modes, steps = ["mean"], list[heads.Step]()
        for kind, folder in self._modules[1:]:
            if kind == "Pooling":
                modes = self._pooling_modes(json.loads((folder / "config.json").read_bytes()))
            elif kind == "Normalize":
                steps.append(heads.normalized)
            elif kind == "Dense":
                steps.append(heads.dense(folder, device))
            else:
                raise self._unsupported(f"a {kind} module")
        return heads.embedder(modes, steps)

    def __from_library(self, finish: "Finish", device: str, dtype: "dtype") -> "Network":
        with importing_for_good():
            from pipeline.jobs.networks.library import LibraryNetwork

        has_decoder = self._json("config.json").get("model_type") in ("t5", "mt5")
        kind = "AutoModelForTextEncoding" if has_decoder else "AutoModel"
        network = LibraryNetwork(kind, self._network_files, finish, device, dtype)
        if needed := [name for name in network.missing_weights if not name.startswith("pooler.")]:
            raise CannotFinish(
                f"The model {self.model!r} lacks weights ({needed[0]} is missing), so its "
                "vectors would be random. Choose a sentence-transformers model."
            )
        return network

    @cached_property
    def _modules(self) -> list[tuple[str, Path]]:
        file = self._files / "modules.json"
        listed = json.loads(file.read_bytes()) if file.exists() else []
        modules = [(each["type"].rpartition(".")[2], self._files / each["path"]) for each in listed]
        if modules and modules[0][0] != "Transformer":
            raise self._unsupported(f"a {modules[0][0]} module")
        return modules

    @property
    def _network_files(self) -> Path:
        return self._modules[0][1] if self._modules else self._files

    @cached_property
    def _prompt(self) -> str:
        config = self._json("config_sentence_transformers.json")
        return str(config.get("prompts", {}).get(config.get("default_prompt_name"), ""))

    @cached_property
    def _settings(self) -> Any:
        return self._json("sentence_bert_config.json")

    def _is_whole(self, folder: Path) -> bool:
        # Without these, a model that plain transformers cached would be pooled the wrong way.
        needed = ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json")
        return super()._is_whole(folder) and all((folder / name).exists() for name in needed)

    def _most_tokens(self) -> int:
        return int(self._settings.get("max_seq_length") or super()._most_tokens())

    def _pooling_modes(self, config: dict[str, Any]) -> list[str]:
        prompted = self.__prefix or self.__newer.value("query_prefix")
        if prompted and not config.get("include_prompt", True):
            raise self._unsupported("a prompt that is left out of the pooling")
        named = config.get("pooling_mode")
        flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
        return [named] if isinstance(named, str) else named or flagged

    def _unsupported(self, what: str) -> CannotFinish:
        return CannotFinish(
            f"The model {self.model!r} uses {what}, which the embed job cannot run. "
            "Write a job that calls sentence-transformers in infer."
        )
