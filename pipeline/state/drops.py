"""Remembers the records that `preprocess` dropped, so that a sync's next pass can skip them.

A dropped record leaves no fingerprint in MongoDB. This cache lasts as long as the job is loaded.
"""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator


def remember_drops(file: str, digests_and_fingerprints: Iterable[tuple[bytes, bytes]]) -> None:
    with _opened(file) as db:
        db.executemany("REPLACE INTO drops VALUES (?, ?)", digests_and_fingerprints)


def dropped_among(file: str, fingerprints: list[bytes]) -> set[bytes]:
    marks = ", ".join("?" * len(fingerprints))
    query = f"SELECT fingerprint FROM drops WHERE fingerprint IN ({marks})"
    with _opened(file) as db:
        return {each for (each,) in db.execute(query, fingerprints)}


@contextlib.contextmanager
def _opened(file: str) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(file, timeout=60)) as db, db:
        db.executescript(
            "PRAGMA synchronous = OFF;"
            "CREATE TABLE IF NOT EXISTS drops (digest BLOB PRIMARY KEY, fingerprint BLOB UNIQUE)"
        )
        yield db
