"""JSON lines, arrays, and values that follow one another."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from pipeline.core.errors import InputError
from pipeline.inputs.records import (
    TOO_DEEP,
    Broken,
    Numbered,
    exceeds,
    filled_lines,
    invalid_json,
    too_large,
)
from pipeline.inputs.wrappers import refuse_shell_output, refuse_wrapper

_SPACE = re.compile(r"[\s\ufeff]*")
_IN_STRING = re.compile(r'(?:[^"\\]+|\\.)*+', re.DOTALL)
_TO_BRACKET = re.compile(rf'(?:[^"\[\]{{}}]+|"{_IN_STRING.pattern}")*+', re.DOTALL)
_BRACKETS = re.compile(r"[\[{]+|[\]}]+")
_READ_CHARACTERS = 2**20
# This decoder only finds where values end, so its hooks keep as little of them as they can.
_decoder = json.JSONDecoder(parse_int=len, parse_float=len, object_pairs_hook=len)


def read_json(
    stream: TextIO, head: str, format: str, named_lines: bool, limit: int
) -> Iterator[Numbered]:
    """`head` is the start of the text. `named_lines` says that the file's name promises lines."""
    refuse_shell_output(head)
    if format == "json-map":
        return _Values(stream, limit).members()
    if format == "jsonl":
        return filled_lines(stream, limit)
    if format == "json-values":
        return _Values(stream, limit).records()
    lines = _holds_lines(head, named_lines)
    records = filled_lines(stream, limit) if lines else _Values(stream, limit).records()
    first = list(islice(records, 2))
    if len(first) == 1 and head.lstrip().startswith("{"):
        refuse_wrapper(first[0][1], named_lines)
    return chain(first, records)


def _holds_lines(head: str, named_lines: bool) -> bool:
    """Whether the text looks like JSON lines, rather than an array or pretty-printed values."""
    spans: list[tuple[int, int]] = []
    position = _skip_space(head, 0)
    try:
        while position < len(head) and len(spans) < 100:
            start, end = position, _decoder.raw_decode(head, position)[1]
            spans.append((start, end))
            position = _skip_space(head, end)
            shares_line = head.startswith(("{", "["), position) and "\n" not in head[end:position]
            if shares_line or "\n" in head[start:end]:
                return False
    except (ValueError, RecursionError):
        pass
    if head.lstrip().startswith("["):
        return any(head[start] == "{" for start, _ in spans)
    first_line = head.lstrip().partition("\n")[0].strip()
    whole_lines = (line for line in head.split("\n") if line.startswith("{") and line.endswith("}"))
    return bool(spans) or (named_lines and first_line != "{") or any(whole_lines)


def _skip_space(text: str, position: int) -> int:
    return _SPACE.match(text, position).end()  # type: ignore[union-attr]


class _Refused(Exception):
    """A value is too large or too deep for the json module to find its end."""


class _Values:
    """Slides a window over the text, and lets the json module find where each value ends."""

    def __init__(self, stream: TextIO, limit: int) -> None:
        self._stream, self._limit = stream, limit
        self._text, self._position, self._line = "", 0, 1

    def records(self) -> Iterator[Numbered]:
        while next_character := self._peek():
            if next_character == "[":
                for _ in self._until("]"):
                    yield self._member()
            else:
                try:
                    yield self._value()
                except _Refused as refusal:  # It may be the whole file, so it is not read through.
                    raise self._error(
                        f"{refusal} If it holds records by name, set input.format to json-map; "
                        "if the file has a record on each line, to jsonl."
                    ) from None

    def members(self) -> Iterator[Numbered]:
        while self._peek():
            if self._peek() != "{":
                raise self._error('input.format "json-map" needs an object')
            for _ in self._until("}"):
                line, name = self._member()
                if self._peek() != ":":
                    raise self._error("not valid JSON: expecting ':'")
                self._position += 1
                text = self._member()[1]
                if isinstance(text, str) and text.startswith("{"):
                    rest = text[1:] if text[1:].strip() == "}" else f",{text[1:]}"
                    text = f'{{"_id":{name}{rest}'  # If the record has its own _id, that one wins.
                yield line, name if isinstance(name, Broken) else text

    def _until(self, closer: str) -> Iterator[None]:
        """Yields before each member of the array or object that starts here."""
        self._position += 1
        while self._peek() != closer:
            yield
            if self._peek() == ",":
                self._position += 1
            elif not self._peek():
                raise self._error(
                    f"the file ends before its closing {closer!r}, so it is cut short"
                )
            elif self._peek() != closer:
                raise self._error(f"not valid JSON: expecting ',' or {closer!r}")
        self._position += 1

    def _member(self) -> tuple[int, str | Broken]:
        try:
            return self._value()
        except _Refused as refusal:
            line, reason = self._line, str(refusal)
        self._pass_over()
        return line, Broken(reason)

    def _pass_over(self) -> None:
        """Goes to the end of the value that starts here, holding one window at a time."""
        line, depth, in_string = self._line, 0, self._peek() == '"'
        if in_string:
            self._position += 1
        while True:
            scan = _IN_STRING if in_string else _TO_BRACKET
            self._advance(scan.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._text.startswith('"', self._position):
                in_string = not in_string
                self._position += 1
            elif run := _BRACKETS.match(self._text, self._position):
                step = len(run[0]) if run[0][0] in "[{" else -min(len(run[0]), depth)
                depth += step
                self._position += abs(step)
            elif self._read_more():
                continue
            else:
                raise InputError(f"line {line}: the record never ends. Is the file cut short?")
            if not depth and not in_string:
                return

    def _value(self) -> tuple[int, str | Broken]:
        self._peek()
        while True:
            try:
                end = _decoder.raw_decode(self._text, self._position)[1]
                # A number that ends near the window's end may go on beyond it.
                if end + 8 < len(self._text) or not self._read_more():
                    break
            except RecursionError:
                raise _Refused(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                near_end = error.pos + 16 > len(self._text)
                unfinished = near_end or error.msg.startswith("Unterminated")
                if unfinished and len(self._text) - self._position > self._limit:
                    raise _Refused(too_large(self._limit)) from None
                if not (unfinished and self._read_more()):
                    self._advance(error.pos)
                    cut = ". Is the file cut short?" if unfinished else ""
                    raise self._error(f"not valid JSON: {invalid_json(error)}{cut}") from None
        line, text = self._line, self._text[self._position : end]
        self._advance(end)
        return line, Broken(too_large(self._limit)) if exceeds(text, self._limit) else text

    def _peek(self) -> str:
        while True:
            self._advance(_skip_space(self._text, self._position))
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        more = self._stream.read(max(_READ_CHARACTERS, min(held, self._limit - held)))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _error(self, text: str) -> InputError:
        return InputError(f"line {self._line}: {text}")
