"""`--files`: a record for each matching file of a folder."""

import codecs
import contextlib
import hashlib
import os
import sqlite3
import time
from collections import Counter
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
        self._near_misses: Counter[str] = Counter()  # By their endings.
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
            for path, entry in self._files(self._order.folder, "", ()):
                if not matches(path):
                    self._note_miss(path, entry)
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
                + (
                    self.gap
                    or self.passed_over
                    or "Quote the pattern, and start it with **/ to look in inner folders."
                )
            )

    @property
    def passed_over(self) -> str:
        """A remark on the files that the user may have meant too."""
        counts = ", ".join(f"{count:,} .{ending}" for ending, count in self._near_misses.items())
        return counts and (
            f"The pattern leaves out files with similar endings: {counts}. "
            "Name several as in '*.{jpg,jpeg}', or leave them out with --exclude."
        )

    def _note_miss(self, path: str, entry: os.DirEntry[str]) -> None:
        if self._pattern.nearly_matches(path):
            self._near_misses[path.rpartition(".")[2].lower()] += 1
        elif not entry.is_file() and shown(path) == path and self._pattern.enters(path):
            # A link that led to files has broken, perhaps as a drive is not mounted.
            query = "SELECT 1 FROM hashes WHERE path > ? || '/' AND path < ? || '0'"
            if self._hashes.execute(query, (path, path)).fetchone():
                self.gap = f"The link {shown(entry.path)} leads nowhere."

    def _files(
        self, folder: str, above: str, outer: tuple[os.stat_result, ...]
    ) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """`outer` are the folders that the walk is inside, to which a link may lead back."""
        try:
            before = os.stat(folder)
            if any(os.path.samestat(before, each) for each in outer):
                return
            with os.scandir(folder) as entries:
                for entry in entries:
                    path = above + entry.name
                    if (entry.is_symlink() and not os.path.exists(entry.path)) or entry.is_file():
                        yield path, entry
                    elif self._enters(entry, path):
                        yield from self._files(entry.path, f"{path}/", (*outer, before))
            # An open folder goes on listing its files after it has been moved away.
            if not os.path.samestat(before, os.stat(folder)):
                self.gap = f"{shown(folder)} was replaced while it was read."
        except OSError as error:
            self.gap = f"Cannot read {shown(folder)}: {error.strerror}."

    def _enters(self, entry: os.DirEntry[str], path: str) -> bool:
        if not (entry.is_dir() and self._pattern.enters(path)):
            return False
        if not entry.is_symlink():
            return entry.path != self._state_dir
        # A link to a folder that holds the link would lead to the same files again.
        target, here = Path(entry.path).resolve(), Path(entry.path).parent.resolve()
        return not here.is_relative_to(target) and target != Path(self._state_dir).resolve()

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
