"""`--files`: a record for each matching file of a folder."""

import codecs
import contextlib
import hashlib
import os
import sqlite3
import time
from collections.abc import Generator, Iterator
from pathlib import Path

import xxhash
from wcmatch import glob

from pipeline.core.errors import InputError, UsageError
from pipeline.inputs.records import Broken
from pipeline.inputs.sources import shown
from pipeline.protocol.orders import Walk
from pipeline.records.files import FileRecord

_SYNTAX = glob.GLOBSTAR | glob.BRACE
_SETTLED_NS = 2 * 10**9  # A file's times may not show a second change this soon after a first.
_SPARE_ROWS = 1000


class Folder:
    """A content hash is remembered for as long as the file's size, times and inode stay."""

    def __init__(self, order: Walk, state_dir: str, hashes: Path, most_bytes: int) -> None:
        self._order, self._state_dir, self._most_bytes = order, state_dir, most_bytes
        self._hashes_file, self._pattern = hashes, (order.settings.files or "").removeprefix("./")
        self.gap = ""
        try:
            self._encoding = codecs.lookup(order.settings.encoding).name
        except LookupError as error:
            raise UsageError(f"Wrong value for input.encoding: {error}.") from None

    def records(self) -> Generator[tuple[str, FileRecord | Broken], None, None]:
        matches, only, count = glob.compile(self._pattern, flags=_SYNTAX).match, self._order.only, 0
        with contextlib.closing(sqlite3.connect(self._hashes_file)) as self._hashes, self._hashes:
            self._hashes.execute(
                "CREATE TABLE IF NOT EXISTS hashes (path TEXT PRIMARY KEY, stamp TEXT, hash BLOB)"
            )
            for path, entry in self._files(self._order.folder, ""):
                count += (is_match := matches(path))
                if is_match and (only is None or path in only):
                    with contextlib.suppress(FileNotFoundError):
                        yield shown(path), self._record(path, entry)
            [[rows]] = self._hashes.execute("SELECT count(*) FROM hashes")
            if rows > 2 * count + _SPARE_ROWS:
                self._hashes.execute("DELETE FROM hashes")
        if not count and only is None:
            raise InputError(
                f"No file in {self._order.folder} matches {self._pattern!r}. "
                + (self.gap or "Quote the pattern, and start it with **/ to look in inner folders.")
            )

    def _files(self, folder: str, above: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        goes_deeper = "**" in self._pattern or above.count("/") < self._pattern.count("/")
        shows_hidden = "/." in f"/{self._pattern}" or "{." in self._pattern or ",." in self._pattern
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_file():
                        yield above + entry.name, entry
                    elif goes_deeper and entry.is_dir(follow_symlinks=False):
                        is_hidden = entry.name.startswith(".") and not shows_hidden
                        if not is_hidden and entry.path != self._state_dir:
                            yield from self._files(entry.path, f"{above}{entry.name}/")
        except OSError as error:
            self.gap = f"Cannot read {shown(folder)}: {error.strerror}."

    def _record(self, path: str, entry: os.DirEntry[str]) -> FileRecord | Broken:
        if shown(path) != path:
            return Broken("The file's name is not UTF-8, so it cannot be an _id. Rename it.")
        try:
            found = entry.stat()
            content = self._hash(path, entry.path, found)
        except FileNotFoundError:
            raise
        except OSError as error:  # The job will say so too, if it opens the file.
            found, content = entry.stat(follow_symlinks=False), str(error.errno).encode()
        record = FileRecord(_id=path, path=path, size=found.st_size)
        record.content = content + self._encoding.encode()
        record.encoding, record.most_bytes = self._encoding, self._most_bytes
        return record

    def _hash(self, path: str, file: str, found: os.stat_result) -> bytes:
        stamp = f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"
        query = "SELECT hash FROM hashes WHERE path = ? AND stamp = ?"
        if known := self._hashes.execute(query, (path, stamp)).fetchone():
            return bytes(known[0])
        is_settled = time.time_ns() - found.st_ctime_ns > _SETTLED_NS
        with open(file, "rb") as stream:
            digest = hashlib.file_digest(stream, xxhash.xxh3_128).digest()
        if is_settled:
            self._hashes.execute("REPLACE INTO hashes VALUES (?, ?, ?)", (path, stamp, digest))
        return digest
