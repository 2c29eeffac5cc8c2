"""Opens a file, whatever it is packed in, and hands it to the reader for its format."""

import codecs
import io
import math
import re
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain
from pathlib import Path, PurePath
from typing import IO, NamedTuple, TextIO

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.errors import InputError
from pipeline.core.settings import InputSettings, Settings
from pipeline.inputs.archives import buffered, decompressed, members_of, seekable
from pipeline.inputs.conversions import amended
from pipeline.inputs.impostors import refuse_binary, refuse_document
from pipeline.inputs.jsons import read_json
from pipeline.inputs.records import UNDECODABLE, Broken, Numbered, bounded_lines, is_undecodable
from pipeline.inputs.sources import copy, is_stream, partition_values
from pipeline.inputs.steady import steady
from pipeline.inputs.tables import read_table
from pipeline.protocol.orders import Source

_HEAD_CHARACTERS = 2**16
_SMALLEST_ARCHIVE_BYTES = 9
_DEEPEST_ARCHIVE = 3
_COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip", ".tar", ".tgz"}
_LINES = {".jsonl", ".ndjson", ".jl"}
_FORMATS = {
    ".csv": "csv",
    ".bson": "bson",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".json", *_LINES), "json"),
    **dict.fromkeys((".txt", ".text"), "text"),
}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


class _File(NamedTuple):
    name: str
    partition: str
    settings: InputSettings
    limit: int
    memory_bytes: float
    note: Callable[[str], None]
    depth: int = 0  # How many archives it is in.


def read_sources(
    inputs: Iterable[Source], settings: Settings
) -> Generator[tuple[Source, Numbered], None, None]:
    """Their records in turn, for a command that reads them in its own process."""
    with tempfile.TemporaryDirectory() as scratch:
        for source in inputs:
            file = copy(source, Path(scratch, "stream")) if is_stream(source) else source
            for each in read_records(file, settings.input, settings.limits.record_bytes, log.warn):
                yield file, each


def read_records(
    source: Source,
    settings: InputSettings,
    limit: int,
    note: Callable[[str], None],
    memory_bytes: float = math.inf,
) -> Iterator[Numbered]:
    """`limit` is the most bytes that a record may take, and `note` takes warnings."""

    def note_here(text: str) -> None:
        note(f"{source.name}: {text}")

    file = _File(source.name, source.partition, settings, limit, memory_bytes, note_here)
    try:
        with steady(source.path) as stream:
            records = _read(stream, file)
            if (first := next(records, None)) is None:
                note_here("it holds no records.")
            else:
                yield first
                yield from records
    except Exception as error:
        raise InputError(f"Cannot read {source.name}: {_explained(error)}") from None


def _explained(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, EOFError):
        return "the archive is cut short. Fetch it again."
    if isinstance(error, UnicodeError):
        return f"{error}. Check input.encoding."
    return f"{error}. Is the file damaged?"  # Each compression library has errors of its own.


def _read(stream: io.BufferedReader, file: _File) -> Iterator[Numbered]:
    name, settings = PurePath(file.name.lower()), file.settings
    suffix = next((each for each in reversed(name.suffixes) if each not in _COMPRESSED), "")
    format = _FORMATS.get(suffix) if settings.format == "auto" else settings.format
    is_archive = format == "parquet" or name.suffix in _COMPRESSED
    if is_archive and len(stream.peek()) < _SMALLEST_ARCHIVE_BYTES:
        raise EOFError  # It is cut so short that its library would not recognise it.
    stream = decompressed(stream)
    if not (start := stream.peek()):
        return iter(())
    if members := members_of(stream, file.note):
        return chain.from_iterable(_read_member(*member, file) for member in members)
    if settings.format != "text":
        refuse_document(start)

    fields, types = partition_values(file.partition), settings.types
    # A file with a known format needs a longer signature, since a text may start with "PAR1".
    if format == "parquet" or start.startswith(b"PAR1\x15" if format else b"PAR1"):
        records = _read_parquet(stream, file)
    elif format == "bson":
        from pipeline.inputs.dumps import read_bson

        records = read_bson(stream, file.limit)
    else:
        of_columns = {field: kind for field, kind in types.items() if field not in fields}
        file = file._replace(settings=replace(settings, types=of_columns))
        records = _read_text(stream, format, suffix in _LINES, file)
    return amended(records, fields, types, file.note) if fields or types else records


def _read_member(name: str, stream: IO[bytes], archive: _File) -> Iterator[Numbered]:
    if archive.depth == _DEEPEST_ARCHIVE:
        raise InputError("it holds archives within archives. Unpack it first.")
    shown = name.encode(errors="backslashreplace").decode()
    file = archive._replace(
        name=name,
        partition=f"{archive.partition}/{PurePath(name).parent}",
        note=lambda text: archive.note(f"{shown}: {text}"),
        depth=archive.depth + 1,
    )
    try:
        for line, raw in _read(buffered(stream), file):
            yield line, Broken(f"{shown}: {raw.error}") if isinstance(raw, Broken) else raw
    except Exception as error:
        raise InputError(f"{shown}: {_explained(error)}") from None


def _read_parquet(stream: io.BufferedReader, file: _File) -> Iterator[Numbered]:
    from pipeline.inputs.parquet import read_parquet

    with seekable(stream) as whole:
        yield from read_parquet(whole, file.limit, file.memory_bytes, file.note)


def _read_text(
    stream: io.BufferedReader, format: str | None, named_lines: bool, file: _File
) -> Iterator[Numbered]:
    settings, start = file.settings, stream.peek()
    tabular = format in ("csv", "tsv")
    head = _text(io.BytesIO(start), settings.encoding, tabular).read(_HEAD_CHARACTERS)
    refuse_binary(start, head, settings.encoding)
    if not format and head.strip() and not head.lstrip().startswith(("{", "[")):
        raise InputError(
            "its name does not tell its format. Set input.format to csv, tsv, text or json, "
            "as in --set input.format=csv"
        )
    text = _text(stream, settings.encoding, tabular)
    by_name = settings.format == "auto"
    if tabular:
        if by_name and not (settings.columns or settings.header_line) and _JSON_START.match(head):
            raise InputError(f'it looks like json. Set input.format to that, or to "{format}".')
        return read_table(text, head, format == "tsv", settings, file.limit, file.note)
    if format == "text":
        if by_name and (likelier := _structure_in(head)):
            raise InputError(f'it looks like {likelier}. Set input.format to that, or to "text".')
        return _text_lines(text, file.limit)
    return read_json(text, head, format or "json", named_lines, file.limit)


def _structure_in(head: str) -> str | None:
    lines = [line.strip(" ") for line in head.split("\n")[:20] if line.strip()]
    if lines and all(line.startswith('{"') for line in lines):
        return "json"
    return "tsv" if len(lines) > 1 and all("\t" in line for line in lines) else None


def _text_lines(stream: TextIO, limit: int) -> Iterator[Numbered]:
    for number, line in enumerate(bounded_lines(stream, limit), 1):
        if isinstance(line, Broken):
            yield number, line
            continue
        # Files that were joined with `cat` each bring their byte-order mark.
        text = line.removeprefix("\ufeff").rstrip("\n")
        if text.strip():
            yield number, Broken(UNDECODABLE) if is_undecodable(text) else {"text": text}


def _text(stream: IO[bytes], encoding: str, keep_line_ends: bool) -> TextIO:
    try:
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise InputError(f"input.encoding {encoding!r} is unknown. Try cp1252 or utf-16.") from None
    return io.TextIOWrapper(stream, encoding, "surrogateescape", "" if keep_line_ends else None)
