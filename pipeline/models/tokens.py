"""Turns texts into a network's inputs, which are bytes.

An input is usually the text's int32 tokens. If the model needs more than tokens, such as a chat
template or the length of its prompt, the input is the text itself, for the reference to tokenize.
"""

import copy
import struct
from functools import cached_property
from typing import Any, NamedTuple

from pipeline.models.card import HubModel
from pipeline.models.wordpiece import TOKEN_BYTES, tokenizing_with

_HEADER = struct.Struct("<hh")  # Whether it is a query, and the length of the prompt.
_ENCODING = "utf-32-le"  # A character takes as many bytes as a token, so it counts as one.


class PromptedText(NamedTuple):
    prompt: str
    text: str
    is_query: bool


class TextInputs:
    def __init__(self, model: HubModel) -> None:
        self._model = model
        self._tokenize = tokenizing_with(model.tokenizer) if model.card.takes_tokens else None

    def of(self, texts: list[str], prompt: str = "", is_query: bool = False) -> list[bytes]:
        if self._tokenize:
            return self._tokenize([prompt + text for text in texts] if prompt else texts)
        header = _HEADER.pack(is_query, len(prompt))
        return [header + (prompt + text).encode(_ENCODING) for text in texts]

    def count_cut(self, texts: list[str], inputs: list[bytes], prompt: str) -> int:
        """How many of the texts are longer than the model reads."""
        card = self._model.card
        most, tokenizer = card.most_tokens, self._model.tokenizer
        if not (most and tokenizer) or max(map(len, inputs), default=0) < most * TOKEN_BYTES:
            return 0
        pairs = zip(texts, inputs, strict=True)
        suspects = [prompt + text for text, packed in pairs if len(packed) >= most * TOKEN_BYTES]
        # A word takes a token at least, so only the others need be tokenized again.
        unsure = [text for text in suspects if len(text.split(maxsplit=most)) <= most]
        lengths = map(len, self.untruncated.encode_batch_fast(unsure))
        return len(suspects) - sum(length + card.added_tokens <= most for length in lengths)

    @cached_property
    def untruncated(self) -> Any:
        """A tokenizer that cuts no text."""
        tokenizer: Any = copy.deepcopy(self._model.tokenizer)
        tokenizer.no_truncation()
        return tokenizer

    def count_tokens(self, packed: bytes) -> int:
        tokenizer = self._model.tokenizer
        if self._tokenize or tokenizer is None:
            return len(packed) // TOKEN_BYTES
        prompt, text, _ = unpack_text(packed)
        return len(tokenizer.encode(prompt + text)) + self._model.card.added_tokens


def unpack_text(packed: bytes) -> PromptedText:
    is_query, prompt_length = _HEADER.unpack_from(packed)
    whole = packed[_HEADER.size :].decode(_ENCODING)
    return PromptedText(whole[:prompt_length], whole[prompt_length:], bool(is_query))
