"""Splits a long text into passages that fit a model, at the best breaks that it has.

A text is cut at its best break, and each half again until it fits. Equal breaks are ranked by a
hash of the words that follow them. So a break's rank depends only on the text beside it, and an
edit leaves distant passages as they were, which lets their results be reused.
"""

import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

import numpy

_PARAGRAPH_GAP = re.compile(r"\n\s*\n|\u2029")
_HEADING = re.compile(r"#{1,6}[ \t]")
_CLOSERS = "\"'”’»)]」』）"
_HASHED_CHARACTERS = 24
_SMALLEST_SHARE = 0.35  # Of a passage's room. A shorter one is made only to keep a sentence whole.
_HASH_BITS = 32


class _Break(IntEnum):
    IN_CHARACTER = 0  # A byte-level tokenizer gives some characters several tokens.
    IN_WORD = 1
    WORD = 2
    LINE = 3
    SENTENCE = 4  # Or a row of a table.
    PARAGRAPH = 5
    SECTION = 6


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
        last, previous = len(starts) - 1, 0
        ranks: Any = None  # Most texts fit whole, and never need them.
        pending = [(0, last)]
        while pending:
            first, end = pending.pop()
            begin = first
            if first and self._overlap and ranks is not None:
                shared = range(max(previous + 1, first - self._overlap), first + 1)
                begin = max(shared, key=lambda at: min(ranks[at] >> _HASH_BITS, _Break.WORD))
            # On its own, a passage can have more tokens than it had within the text.
            span = _stripped(text, starts[begin], starts[end]) if end - begin <= self.room else None
            if end - first <= 1 or (span and self._count(text[slice(*span)]) <= self._most):
                span = span or _stripped(text, starts[first], starts[end])
                if span[0] < span[1] or (first, end) == (0, last):
                    yield span
                previous = begin
                continue
            ranks = _ranks(text, starts, offsets) if ranks is None else ranks
            cut = self._best_break(ranks, first, end)
            pending += [(cut, end), (first, cut)]

    def _best_break(self, ranks: Any, first: int, end: int) -> int:
        margin = max(1, min(round(_SMALLEST_SHARE * self.room), (end - first) // 2))
        inner = _best_of(ranks, first + margin, end - margin + 1)
        anywhere = _best_of(ranks, first + 1, end)
        kind_inner, kind_anywhere = ranks[inner] >> _HASH_BITS, ranks[anywhere] >> _HASH_BITS
        return inner if kind_inner >= min(kind_anywhere, _Break.SENTENCE) else anywhere


def _best_of(ranks: Any, start: int, stop: int) -> int:
    """Of equals the middle one, or a text that repeats itself would lose a line at a time."""
    candidates = ranks[start:stop]
    best = numpy.flatnonzero(candidates == candidates.max())
    return start + int(best[len(best) // 2])


def _ranks(text: str, starts: list[int], offsets: list[tuple[int, int]]) -> Any:
    """For the place before each token: the kind of break, and in the low bits a hash."""
    ranks = [0] * len(starts)
    line_end, is_in_row, is_in_heading = -1, False, False
    for at in range(1, len(offsets)):
        position = starts[at]
        if position < offsets[at - 1][1]:
            continue
        if (before := starts[at - 1]) > line_end:  # The token before this break starts a line.
            before += len(text[before:position]) - len(text[before:position].lstrip())
            line_end = found if (found := text.find("\n", before)) >= 0 else len(text)
            is_in_row = text.startswith("|", before)
            is_in_heading = bool(_HEADING.match(text, before))
        kind, following = _break_at(text, position, is_in_row, is_in_heading)
        words = text[following : following + _HASHED_CHARACTERS].encode(errors="replace")
        ranks[at] = kind << _HASH_BITS | zlib.crc32(words)
    return numpy.array(ranks, numpy.int64)


def _break_at(text: str, position: int, is_in_row: bool, is_in_heading: bool) -> tuple[_Break, int]:
    """The kind of break, and where the text after it starts."""
    left = right = position  # Some tokenizers count the space before a word as part of it.
    while left and text[left - 1].isspace():
        left -= 1
    while right < len(text) and text[right].isspace():
        right += 1
    gap, mark = text[left:right], text[max(0, left - 4) : left].rstrip(_CLOSERS)[-1:]
    if "\n" in gap or "\u2029" in gap:
        if is_in_heading:  # A heading stays with what follows it.
            return _Break.LINE, right
        if _HEADING.match(text, right):
            return _Break.SECTION, right
        if _PARAGRAPH_GAP.search(gap):
            return _Break.PARAGRAPH, right
        ends_sentence = is_in_row or mark in tuple(".!?…।؟。！？")
        return _Break.SENTENCE if ends_sentence else _Break.LINE, right
    if gap and mark in tuple(".!?…।؟") and not is_in_row:
        return _Break.SENTENCE, right
    if mark in tuple("。！？") and text[right : right + 1] not in _CLOSERS and not is_in_row:
        return _Break.SENTENCE, right
    is_unspaced = mark and unicodedata.east_asian_width(mark) == "W"  # As Chinese is written.
    return _Break.WORD if gap or is_unspaced else _Break.IN_WORD, right


def _stripped(text: str, start: int, end: int) -> tuple[int, int]:
    kept = text[start:end].lstrip()
    return end - len(kept), end - len(kept) + len(kept.rstrip())
