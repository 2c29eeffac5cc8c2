"""A record between its file and its first hook: JSON text, a dict, or the reason it is neither."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec

from pipeline.core.errors import BadRecord
from pipeline.core.log import size

DEEPEST = 100  # MongoDB's own limit.
TOO_DEEP = f"The record is nested more than {DEEPEST} levels deep, which is the limit."
UNDECODABLE = (
    "The line has bytes that are not text in the encoding used. Set input.encoding to the "
    "file's, as in --set input.encoding=cp1252"
)
SHELL_VALUE = re.compile(
    r"\b(ObjectId|ISODate|Number(Long|Int|Decimal)|Long|Decimal128|BinData|UUID|Timestamp)\("
)
SHELL_ADVICE = "Export the records with mongoexport or mongodump."

_PIECE_CHARACTERS = 2**20
_decode = msgspec.json.Decoder().decode
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class Broken(msgspec.Struct, frozen=True):
    error: str


Raw = str | dict[str, Any] | Broken
Numbered = tuple[int, Raw]  # With the line on which it starts.


def too_large(limit: int) -> str:
    return f"The record is larger than limits.record_bytes, {size(limit)}."


def exceeds(text: str, limit: int) -> bool:
    """Whether it takes more than `limit` bytes in UTF-8."""
    if len(text) > limit:
        return True
    if len(text) <= limit // 4 or text.isascii():  # A character takes at most four bytes.
        return False
    return len(text.encode(errors="replace")) > limit


def invalid_json(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    cause = error.msg.removesuffix(" at")
    if SHELL_VALUE.match(found):
        return f"{found!r} is how the mongo shell prints a value; mongoexport writes JSON"
    return f"{cause} at {found!r}" if found else f"{cause} at the end of the line"


def is_undecodable(text: str) -> bool:
    return not text.isascii() and _ESCAPED_BYTE.search(text) is not None


def bounded_lines(stream: TextIO, limit: int) -> Iterator[str | Broken]:
    """Yields each line with its ending. A line over the limit is skipped without being held."""
    readline, safe = stream.readline, min(limit // 4, _PIECE_CHARACTERS - 1)
    while line := readline(_PIECE_CHARACTERS):
        yield line if len(line) <= safe else _long_line(line, stream, limit)


def filled_lines(stream: TextIO, limit: int) -> Iterator[Numbered]:
    """`bounded_lines`, numbered and without the blank ones, in one loop for speed."""
    readline, safe, number = stream.readline, min(limit // 4, _PIECE_CHARACTERS - 1), 0
    while text := readline(_PIECE_CHARACTERS):
        number += 1
        line = text if len(text) <= safe else _long_line(text, stream, limit)
        if type(line) is not str or not line.isspace():
            yield number, line


def _long_line(piece: str, stream: TextIO, limit: int) -> str | Broken:
    pieces, length = [], 0
    while piece:
        length += len(piece.rstrip("\r\n").encode(errors="replace"))
        if length <= limit:
            pieces.append(piece)
        piece = "" if piece.endswith(("\n", "\r")) else stream.readline(_PIECE_CHARACTERS)
    return "".join(pieces) if length <= limit else Broken(too_large(limit))


def parse(raw: Raw) -> dict[str, Any]:
    """The record itself, from a raw one that has passed `checked`."""
    if type(raw) is not str:
        return raw  # type: ignore[return-value]
    if '"$' not in raw:
        try:
            return _decode(raw)  # type: ignore[no-any-return]
        except (ValueError, msgspec.DecodeError):
            pass
    return _parse_slowly(raw)  # type: ignore[no-any-return]


def parse_all(texts: list[str]) -> list[Any]:
    """`parse` for many."""
    if "$" not in "".join(texts):
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            return list(map(_decode, texts))
    return list(map(parse, texts))


def checked(raw: Raw) -> tuple[dict[str, Any], bool]:
    """Parses a record, or raises BadRecord. Also says whether it holds only JSON's own types."""
    if isinstance(raw, Broken):
        raise BadRecord(raw.error)
    try:
        record: Any = parse(raw)
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    if not isinstance(record, dict):
        raise BadRecord(
            f"A record must be an object with named fields, not {type(record).__name__}: "
            f"{repr(record)[:60]}"
        )
    shallow = isinstance(raw, str) and (
        len(raw) <= 2 * DEEPEST or raw.count("{") + raw.count("[") <= DEEPEST
    )
    if not shallow and _is_too_deep(record):
        raise BadRecord(TOO_DEEP)
    return record, isinstance(raw, str) and '"$' not in raw


def _parse_slowly(text: str) -> Any:
    """Handles Extended JSON and NaN, and says what is wrong with text that is not JSON."""
    if is_undecodable(text):
        raise BadRecord(UNDECODABLE)
    try:
        hook = _extended if '"$' in text else None
        return json.loads(text.lstrip("\ufeff").rstrip("\n"), object_hook=hook)
    except json.JSONDecodeError as error:
        raise BadRecord(
            f"Not valid JSON: {invalid_json(error)} (column {error.pos + 1})."
        ) from None
    except ValueError as error:
        raise BadRecord(f"Not valid JSON: {error}") from None


def _extended(document: dict[str, Any]) -> Any:
    # JSON Schema also uses {"$ref": ...}, and queries use {"$regex": ...}, so both stay dicts.
    names = [name for name in document if name.startswith("$")]
    if not names or len(names) < len(document) or "$ref" in names or names == ["$regex"]:
        return document
    from bson import json_util

    from pipeline.mongo.extended_json import EXTENDED_JSON

    try:
        value = json_util.object_hook(document, EXTENDED_JSON)
    except Exception as error:
        raise BadRecord(f"Not valid Extended JSON: {repr(document)[:100]}: {error}") from None
    return int(value) if names == ["$numberLong"] else value


def _is_too_deep(record: dict[str, Any]) -> bool:
    level: list[Any] = [record]
    for _ in range(DEEPEST):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for some in members for inner in some if isinstance(inner, dict | list)]
        if not level:
            return False
    return True
