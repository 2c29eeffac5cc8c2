"""Opens a file, whatever its compression, and hands it to the reader for its format."""

import codecs
import contextlib
import io
import os
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import PurePath
from typing import Any, TextIO

from xopen import xopen

from pipeline.core.errors import InputError
from pipeline.core.settings import InputSettings
from pipeline.inputs.conversions import with_types
from pipeline.inputs.jsons import read_json
from pipeline.inputs.records import UNDECODABLE, Broken, Numbered, bounded_lines, is_undecodable
from pipeline.inputs.tables import read_table
from pipeline.protocol.orders import Source

_HEAD_CHARACTERS = 2**16
_SMALLEST_ARCHIVE_BYTES = 9
_COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_LINES = {".jsonl", ".ndjson", ".jl"}
_FORMATS = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".pq": "parquet"}
_FORMATS |= dict.fromkeys((".json", *_LINES), "json") | dict.fromkeys((".txt", ".text"), "text")


def read_records(
    source: Source, settings: InputSettings, limit: int, note: Callable[[str], None]
) -> Iterator[Numbered]:
    def note_here(text: str) -> None:
        note(f"{source.name}: {text}")

    try:
        records = _read(source, settings, limit, note_here)
        if (first := next(records, None)) is None:
            note_here("it holds no records.")
        elif settings.types:
            yield from with_types(chain([first], records), settings.types, note_here)
        else:
            yield first
            yield from records
    except InputError as error:
        raise InputError(f"Cannot read {source.name}: {error}") from None
    except EOFError:
        raise InputError(
            f"Cannot read {source.name}: the archive is cut short. Fetch it again."
        ) from None
    except UnicodeError as error:
        raise InputError(f"Cannot read {source.name}: {error}. Check input.encoding.") from None
    except Exception as error:  # Each compression library has errors of its own.
        raise InputError(f"Cannot read {source.name}: {error}. Is the file damaged?") from None


def _read(
    source: Source, settings: InputSettings, limit: int, note: Callable[[str], None]
) -> Iterator[Numbered]:
    suffixes = [each for each in PurePath(source.name.lower()).suffixes if each not in _COMPRESSED]
    suffix = suffixes[-1] if suffixes else ""
    format = _FORMATS.get(suffix) if settings.format == "auto" else settings.format
    is_archive = format == "parquet" or PurePath(source.name.lower()).suffix in _COMPRESSED
    if is_archive and os.path.getsize(source.path) < _SMALLEST_ARCHIVE_BYTES:
        raise EOFError  # Too little is left for its library to know it by.
    with _binary(source) as stream:
        magic = stream.read(4)
    if not magic:
        return
    if format == "parquet" or (magic == b"PAR1" and not format):
        from pipeline.inputs.parquet import read_parquet

        with _binary(source) as stream:
            yield from read_parquet(stream)
        return

    tabular = format in ("csv", "tsv")
    with _text(source, settings.encoding, tabular) as text:
        head = text.read(_HEAD_CHARACTERS)
    if head[:64].count("\0") > 1:
        raise InputError(
            f"it is not {settings.encoding} text. If it was saved as Unicode or UTF-16, use "
            "--set input.encoding=utf-16. Spreadsheets must be saved as CSV."
        )
    if not format and head.strip() and not head.lstrip().startswith(("{", "[")):
        raise InputError(
            "its name does not tell its format. Set input.format to csv, tsv, text or json, "
            "as in --set input.format=csv"
        )
    with _text(source, settings.encoding, tabular) as text:
        if tabular:
            yield from read_table(text, head, format == "tsv", settings, limit, note)
        elif format == "text":
            if settings.format == "auto" and (doubt := _structure_in(head)):
                raise InputError(f'it looks like {doubt}. Set input.format to that, or to "text".')
            yield from _text_lines(text, limit)
        else:
            yield from read_json(text, head, format or "json", suffix in _LINES, limit)


def _structure_in(head: str) -> str | None:
    lines = [line.strip(" ") for line in head.split("\n")[:20] if line.strip()]
    if lines and all(line.startswith('{"') for line in lines):
        return "json"
    return "tsv" if len(lines) > 1 and all("\t" in line for line in lines) else None


def _text_lines(stream: TextIO, limit: int) -> Iterator[Numbered]:
    for number, line in enumerate(bounded_lines(stream, limit), 1):
        if isinstance(line, Broken):
            yield number, line
        elif not line.isspace():
            yield (
                number,
                Broken(UNDECODABLE) if is_undecodable(line) else {"text": line.rstrip("\n")},
            )


@contextlib.contextmanager
def _binary(source: Source) -> Iterator[Any]:
    # By descriptor, so that the content decides the compression and the name does not.
    with (
        open(source.path, "rb") as named,
        open(named.fileno(), "rb", closefd=False) as file,
        xopen(file, "rb", threads=0) as stream,
    ):
        yield stream


@contextlib.contextmanager
def _text(source: Source, encoding: str, keep_line_ends: bool) -> Iterator[TextIO]:
    try:
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise InputError(f"input.encoding {encoding!r} is unknown. Try cp1252 or utf-16.") from None
    with _binary(source) as stream:
        yield io.TextIOWrapper(stream, encoding, "surrogateescape", "" if keep_line_ends else None)
