"""Compression, and the files inside zip and tar archives."""

import contextlib
import io
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any

from xopen import xopen

from pipeline.core.errors import InputError
from pipeline.inputs.sources import DUMP_NOTES, is_partition, is_visible
from pipeline.inputs.steady import BUFFER_BYTES

Members = Iterator[tuple[str, IO[bytes]]]

_ZSTD_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")  # pzstd starts with one.
_ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e|copying)(\.(md|txt|rst|html|pdf))?")
_TAR_BLOCK_BYTES = 512


def decompressed(stream: io.BufferedReader) -> io.BufferedReader:
    """Detects the compression from the content. One `peek` at the result gives a full buffer."""
    start = stream.peek()
    if start.startswith(b"\x1f\x8b\0"):  # Not gzip, but the length of a BSON document.
        return stream
    format: Any = "zst" if _ZSTD_SKIPPABLE_FRAME.match(start) else None
    opened: Any = xopen(stream, "rb", threads=0, format=format)
    return stream if opened is stream else buffered(opened)


def buffered(stream: Any) -> io.BufferedReader:
    return io.BufferedReader(_Nameless(stream), BUFFER_BYTES)


class _Nameless(io.RawIOBase):
    """Hides a member's name, which xopen would believe over its content."""

    closed = False  # The buffered reader checks this for each line, and a property is slow.

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto(buffer)  # type: ignore[no-any-return]


@contextlib.contextmanager
def seekable(stream: io.BufferedReader) -> Iterator[IO[bytes]]:
    """Parquet and zip are read from their end, so a compressed one is unpacked to disk."""
    if stream.seekable():
        yield stream
        return
    import tempfile

    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(stream, file)
        yield file


def members_of(stream: io.BufferedReader, note: Callable[[str], None]) -> Members | None:
    """The files of an archive that may hold records. None if it is no archive."""
    start = stream.peek()
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _zipped(stream, note)
    if start[257:263] in (b"ustar\0", b"ustar "):
        return _tarred(stream, note)
    return None


def _zipped(stream: io.BufferedReader, note: Callable[[str], None]) -> Members:
    import zipfile

    with seekable(stream) as file:
        if not zipfile.is_zipfile(file):
            raise EOFError  # A zip's list of files is at its end, so this one is cut short.
        with zipfile.ZipFile(file) as archive:
            if {"[Content_Types].xml", "META-INF/manifest.xml"} & set(archive.namelist()):
                raise InputError("it is a spreadsheet or an office document. Save it as CSV.")
            if min((each.header_offset for each in archive.infolist()), default=0) > 0:
                raise InputError("it is several zip archives joined. Name each as an input.")
            for member in sorted(archive.infolist(), key=lambda each: each.filename):
                if member.is_dir() or not _is_wanted(member.filename, note):
                    continue
                try:
                    opened = archive.open(member)
                except RuntimeError as error:  # A password, or a rare kind of compression.
                    raise InputError(f"{error}. Unpack the archive first.") from None
                with opened:
                    yield member.filename, opened


def _tarred(stream: io.BufferedReader, note: Callable[[str], None]) -> Members:
    import tarfile

    # A buffer of one block, so that tarfile takes nothing past the first empty one.
    with tarfile.open(fileobj=stream, mode="r|", bufsize=_TAR_BLOCK_BYTES) as archive:
        for member in archive:
            if member.isdir() or not _is_wanted(member.name, note):
                continue
            if member.isfile() and (opened := archive.extractfile(member)):
                yield member.name, opened
            else:
                note(f"{member.name} is a link, and is left out.")
    # tarfile stops without an error at a header that is cut or damaged. A whole archive ends in
    # blocks of zeros.
    if not stream.peek():
        raise EOFError
    while rest := stream.read(BUFFER_BYTES):
        if rest.strip(b"\0"):
            raise InputError("the archive is damaged, or is several joined. Unpack it first.")


def _is_wanted(name: str, note: Callable[[str], None]) -> bool:
    path = PurePosixPath(name)
    folders = (is_visible(each) or is_partition(each) or each == ".." for each in path.parts[:-1])
    if not (is_visible(path.name) and all(folders)):
        return False
    if "_delta_log" in path.parts:
        raise InputError("it holds a Delta table, with deleted rows too. Export that as Parquet.")
    if _ABOUT_THE_DATA.fullmatch(path.name) or DUMP_NOTES.fullmatch(path.name):
        note(f"{name} is taken to describe the data, and is left out.")
        return False
    return True
