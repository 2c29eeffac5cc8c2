"""The ledger's tables. Each step takes them from one format to the next, and none ever changes."""

import contextlib
import sqlite3
from pathlib import Path

from pipeline.host.locks import Lock
from pipeline.state.folder import StateFolder, refuse_newer_format

_FIRST = """
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,
    state TEXT NOT NULL,
    request TEXT NOT NULL,
    target TEXT,
    created REAL NOT NULL,
    started REAL,
    finished REAL,
    summary TEXT NOT NULL DEFAULT '{}',
    error TEXT,
    exit_status INTEGER,
    strikes INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX runs_by_state ON runs (state);
CREATE TABLE failures (
    run INTEGER NOT NULL,
    row INTEGER NOT NULL,
    target TEXT NOT NULL,
    digest BLOB NOT NULL,
    file TEXT NOT NULL,
    line INTEGER NOT NULL,
    key TEXT NOT NULL,
    stage TEXT NOT NULL,
    error TEXT NOT NULL,
    traceback TEXT NOT NULL,
    folder BLOB NOT NULL,
    record BLOB,
    PRIMARY KEY (run, row)
);
CREATE INDEX failures_by_key ON failures (target, digest);
CREATE TABLE sources (target TEXT PRIMARY KEY, version TEXT NOT NULL, hash TEXT NOT NULL);
"""
_SECOND = """
ALTER TABLE failures ADD COLUMN fingerprint BLOB;
CREATE TABLE notes (owner TEXT NOT NULL, name TEXT NOT NULL, value BLOB, PRIMARY KEY (owner, name));
"""
_STEPS = _FIRST, _SECOND
FORMAT = len(_STEPS)


def migrate(db: sqlite3.Connection, state: StateFolder, path: Path) -> None:
    """Each step is atomic, even if this process is killed or another opens the ledger meanwhile."""

    def found() -> int:
        return int(db.execute("PRAGMA user_version").fetchone()[0])

    if found() < FORMAT:
        with contextlib.closing(Lock(state.file(state.path / "ledger.lock"))) as lock:
            lock.acquire(wait=True)
            db.execute("PRAGMA journal_mode = WAL")
            for number in range(found(), FORMAT):
                done = f"PRAGMA user_version = {number + 1}"
                db.executescript(f"BEGIN IMMEDIATE; {_STEPS[number]} {done}; COMMIT;")
    refuse_newer_format(path, found(), FORMAT)
