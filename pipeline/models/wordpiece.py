"""Tokenizes through a cache of words, where that gives exactly the library's tokens."""

from array import array
from collections.abc import Callable
from typing import Any

TOKEN_BYTES = array("i").itemsize
_MOST_WORDS = 2**17  # About 20 MiB, and nearly every word of a language's running text.
_LONGEST_WORD = 40  # Longer ones seldom come again: addresses, hashes, text without spaces.

Tokenize = Callable[[list[str]], list[bytes]]


def tokenizing_with(tokenizer: Any) -> Tokenize:
    """A function from texts to the bytes of their int32 tokens."""
    if _splits_at_spaces(tokenizer) and (ends := _special_ends(tokenizer)):
        return WordCache(tokenizer, *ends).tokenize
    return lambda texts: [_packed(each.ids) for each in tokenizer.encode_batch_fast(texts)]


class WordCache(dict[str, bytes]):
    """The tokens of each word, as split at spaces. The library tokenizes a word only once."""

    def __init__(self, tokenizer: Any, opening: bytes, closing: bytes) -> None:
        self._tokenizer, self._opening, self._closing = tokenizer, opening, closing
        room = tokenizer.truncation["max_length"] * TOKEN_BYTES - len(opening + closing)
        from_left = tokenizer.truncation["direction"] == "left"
        self._kept = slice(-room, None) if from_left else slice(room)

    def __missing__(self, word: str) -> bytes:
        tokens = _packed(self._tokenizer.encode_batch_fast([word], False, False)[0].ids)
        if len(word) <= _LONGEST_WORD:
            if len(self) >= _MOST_WORDS:  # Cheaper than tracking use, and common words soon return.
                self.clear()
            self[word] = tokens
        return tokens

    def tokenize(self, texts: list[str]) -> list[bytes]:
        opening, closing, kept = self._opening, self._closing, self._kept
        join, tokens_of = b"".join, self.__getitem__
        # Not split(): some of Python's whitespace is control characters, which BERT deletes.
        return [
            opening + join(map(tokens_of, text.replace("\n", " ").split(" ")))[kept] + closing
            for text in texts
        ]


def _splits_at_spaces(tokenizer: Any) -> bool:
    """Whether nothing on one side of a space can change the tokens on the other."""
    parts = tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.model
    kinds = [type(part).__name__ for part in parts]
    if kinds != ["BertNormalizer", "BertPreTokenizer", "WordPiece"]:
        return False
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    forms = [*added, *map(tokenizer.normalizer.normalize_str, added)]
    return all(form.split() == [form] for form in forms)


def _special_ends(tokenizer: Any) -> tuple[bytes, bytes] | None:
    """The tokens that are put before and after a text, if that is all that happens to it."""
    sample = tokenizer.encode("a")
    own = [at for at, special in enumerate(sample.special_tokens_mask) if not special]
    if len(own) != 1 or not tokenizer.truncation:
        return None
    return _packed(sample.ids[: own[0]]), _packed(sample.ids[own[0] + 1 :])


def _packed(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()
