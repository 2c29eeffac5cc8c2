"""Splits a long text into passages that fit a model, at the best breaks that it has."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

_PARAGRAPH_GAP = re.compile(r"\n\s*\n|\u2029")
_CLOSERS = "\"'”’»)]」』）"


class _Break(IntEnum):
    IN_CHARACTER = 0  # A byte-level tokenizer gives some characters several tokens.
    IN_WORD = 1
    WORD = 2
    LINE = 3
    SENTENCE = 4
    PARAGRAPH = 5


class Splitter:
    """`tokenizer` must not truncate. `count` gives the tokens that the model would get for a
    passage, special ones and prefix included, and `most` limits those."""

    def __init__(
        self, tokenizer: Any, count: Callable[[str], int], most: int, overlap: int
    ) -> None:
        self._tokenizer, self._count, self._most, self._overlap = tokenizer, count, most, overlap
        self.room = most - count("")

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Each passage's start and end. Together they hold everything but white space."""
        offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        starts = [0, *(start for start, _ in offsets[1:]), len(text)]
        breaks = [_Break.PARAGRAPH] * len(starts)
        for at in range(1, len(offsets)):
            shared = starts[at] < offsets[at - 1][1]
            breaks[at] = _Break.IN_CHARACTER if shared else _break_at(text, starts[at])
        first, last = 0, len(starts) - 1
        while True:
            end = self._end(breaks, first, min(last, first + self.room))
            span = _stripped(text, starts[first], starts[end])
            # On its own, a passage can have more tokens than it had within the text.
            while end > first + 1 and self._count(text[slice(*span)]) > self._most:
                end = self._end(breaks, first, end - 1)
                span = _stripped(text, starts[first], starts[end])
            yield span
            if end == last:
                return
            shared_tokens = range(max(first + 1, end - self._overlap), end + 1)
            first = max(shared_tokens, key=lambda at: min(breaks[at], _Break.WORD))

    def _end(self, breaks: list[_Break], first: int, limit: int) -> int:
        """The last of the best breaks. An early paragraph's end counts only as a sentence's."""
        middle = (first + limit) // 2
        return max(
            range(limit, min(limit - 1, first + self._overlap), -1),
            key=lambda at: breaks[at] if at > middle else min(breaks[at], _Break.SENTENCE),
        )


def _break_at(text: str, position: int) -> _Break:
    left = right = position  # Some tokenizers count the space before a word as part of it.
    while left and text[left - 1].isspace():
        left -= 1
    while right < len(text) and text[right].isspace():
        right += 1
    gap, mark = text[left:right], text[max(0, left - 4) : left].rstrip(_CLOSERS)[-1:]
    if _PARAGRAPH_GAP.search(gap):
        return _Break.PARAGRAPH
    if gap and mark in tuple(".!?…।؟"):
        return _Break.SENTENCE
    if mark in tuple("。！？") and text[right : right + 1] not in _CLOSERS:
        return _Break.SENTENCE
    if gap:
        return _Break.LINE if "\n" in gap else _Break.WORD
    unspaced = mark and unicodedata.east_asian_width(mark) == "W"  # As Chinese is written.
    return _Break.WORD if unspaced else _Break.IN_WORD


def _stripped(text: str, start: int, end: int) -> tuple[int, int]:
    kept = text[start:end].lstrip()
    return end - len(kept), end - len(kept) + len(kept.rstrip())
