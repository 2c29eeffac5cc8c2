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

from pipeline.core.errors import InputError, UsageError
from pipeline.inputs.patterns import Pattern
from pipeline.inputs.records import Broken
from pipeline.inputs.sources import shown
from pipeline.protocol.orders import Walk
from pipeline.records.files import FileRecord, stamp_of

_SETTLED_NS = 2 * 10**9  # Two changes this close may leave a file with the same times.
_SPARE_ROWS = 1000


class Folder:
    """Remembers each file's content hash for as long as its size, times and inode are the same."""

    def __init__(self, order: Walk, state_dir: str, hashes: Path, most_bytes: int) -> None:
        self._order, self._state_dir, self._most_bytes = order, state_dir, most_bytes
        self._hashes_file, self._pattern = hashes, Pattern(order.settings)
        self.gap = ""  # What could not be read, if anything.
        try:
            self._encoding = codecs.lookup(order.settings.encoding).name
        except LookupError as error:
            raise UsageError(f"Wrong value for input.encoding: {error}.") from None

    def records(self) -> Generator[tuple[str, FileRecord | Broken], None, None]:
        matches, only, count = self._pattern.matches, self._order.only, 0
        with contextlib.closing(sqlite3.connect(self._hashes_file)) as self._hashes, self._hashes:
            self._hashes.execute(
                "CREATE TABLE IF NOT EXISTS hashes (path TEXT PRIMARY KEY, stamp TEXT, hash BLOB)"
            )
            for path, entry in self._files(self._order.folder, ""):
                if not matches(path):
                    continue
                count += 1
                if only is None or path in only:
                    try:
                        yield shown(path), self._record(path, entry)
                    except FileNotFoundError:
                        pass  # It was deleted. If its whole folder went, `_files` notices.
                    except OSError as error:
                        self.gap = f"Cannot read {shown(entry.path)}: {error.strerror}."
            [[rows]] = self._hashes.execute("SELECT count(*) FROM hashes")
            if rows > 2 * count + _SPARE_ROWS:  # Most rows are of files that are gone.
                self._hashes.execute("DELETE FROM hashes")
        if not count and only is None:
            raise InputError(
                f"No file in {self._order.folder} matches {self._pattern.text!r}. "
                + (self.gap or "Quote the pattern, and start it with **/ to look in inner folders.")
            )

    def _files(self, folder: str, above: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        try:
            before = os.stat(folder)
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_file() or (entry.is_symlink() and not os.path.exists(entry.path)):
                        yield above + entry.name, entry
                    elif self._enters(entry, above + entry.name):
                        yield from self._files(entry.path, f"{above}{entry.name}/")
            # An open folder goes on listing its files after it has been moved away.
            if not os.path.samestat(before, os.stat(folder)):
                self.gap = f"{shown(folder)} was replaced while it was read."
        except OSError as error:
            self.gap = f"Cannot read {shown(folder)}: {error.strerror}."

    def _enters(self, entry: os.DirEntry[str], path: str) -> bool:
        is_a_folder = entry.is_dir(follow_symlinks=False)
        return is_a_folder and entry.path != self._state_dir and self._pattern.enters(path)

    def _record(self, path: str, entry: os.DirEntry[str]) -> FileRecord | Broken:
        if shown(path) != path:
            return Broken("The file's name is not UTF-8, so it cannot be an _id. Rename it.")
        try:
            found = entry.stat()
            content, stamp = self._hash(path, entry.path, found), stamp_of(found)
        except OSError as error:
            # A file that cannot be read, or a link into a disk that has gone, is still a record,
            # so it keeps its results. The job will say what is wrong, if it opens the file.
            found, content, stamp = os.lstat(entry.path), str(error.errno).encode(), ""
        record = FileRecord(_id=path, path=path, size=found.st_size)
        record.content = content + self._encoding.encode()
        record.file, record.stamp = entry.path, stamp
        record.encoding, record.most_bytes = self._encoding, self._most_bytes
        return record

    def _hash(self, path: str, file: str, found: os.stat_result) -> bytes:
        stamp = stamp_of(found)
        query = "SELECT hash FROM hashes WHERE path = ? AND stamp = ?"
        if known := self._hashes.execute(query, (path, stamp)).fetchone():
            return bytes(known[0])
        is_settled = time.time_ns() - found.st_ctime_ns > _SETTLED_NS
        with open(file, "rb") as stream:
            digest = hashlib.file_digest(stream, xxhash.xxh3_128).digest()
        if is_settled:
            self._hashes.execute("REPLACE INTO hashes VALUES (?, ?, ?)", (path, stamp, digest))
        return digest
