"""Runs, submissions and failures, in SQLite, so that they are kept while MongoDB is down."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from pipeline.core import log
from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.settings import Given, InputSettings, JobSettings
from pipeline.core.summary import Summary
from pipeline.protocol.orders import Source
from pipeline.state.folder import StateFolder
from pipeline.state.schema import migrate

BOOKMARK = "bookmark"  # The name of a target's note that holds its sync's place in a change stream.
HISTORY = "history"  # The name of a run's note that holds its figures over time.
INTERRUPTED, KILLED = 130, 137  # The exit statuses of runs that ended so, as a shell gives them.
KILLED_ERROR = "Its process was killed, perhaps for lack of memory, or its host went down."
_FAR = 2**62  # This is greater than any id or row, and still fits SQLite's integers.
_SOURCE = "coalesce(json_extract(request, '$.source'), '')"

State = Literal["queued", "running", "done", "failed", "cancelled"]


class Request(Struct, frozen=True):
    """What was asked for. It holds no URI, which may hold a password."""

    sources: list[Source] = field(default_factory=list)
    input: InputSettings = field(default_factory=InputSettings)
    job: JobSettings = field(default_factory=JobSettings)  # The job that a submission is for.
    settings: dict[str, Any] = field(default_factory=dict)  # Older releases kept this, not `given`.
    given: list[Given] = field(default_factory=list)  # A run's settings, which `retry` reuses.
    force: bool = False
    profile: bool = False
    snapshot: str = ""  # A submission's folder in the spool. The sources' paths are relative to it.
    retry: int | None = None  # The run whose failures are the input; 0 for every run.
    target: str | None = None  # The target that those failures belong to.
    limit: int | None = None
    mirror: bool = False  # True for a sync, which removes results and skips unchanged failures.
    source: str | None = None  # The source's digest in hex, once that is known.

    @property
    def names(self) -> list[str]:
        named = [source.name for source in self.sources]
        return [self.input.collection] if self.input.collection else named

    @property
    def runs_every_record(self) -> bool:
        """Whether even a record whose stored result is up to date goes through the hooks."""
        return self.force or self.input.refresh or self.retry is not None

    @property
    def is_live(self) -> bool:
        """Whether the source is a collection or a folder, which is read in place, not copied."""
        return bool(self.input.collection or self.input.files)


class Entry(Struct):
    """A run or a submission."""

    id: int
    kind: Literal["run", "submission"]
    state: State
    request: Request
    target: str | None
    created: float
    started: float | None
    finished: float | None
    summary: Summary
    error: str | None
    exit_status: int | None
    strikes: int  # How many times in a row the daemon died on it with nothing stored.


class FailedRecord(Struct):
    run: int
    row: int
    target: str
    digest: bytes
    file: str
    line: int
    key: str  # Extended JSON.
    stage: str
    error: str
    traceback: str
    folder: bytes
    record: bytes | None  # None if it could not be read or has no key, so a retry cannot help.
    fingerprint: bytes | None = None

    @property
    def place(self) -> str:
        return f"{self.file} line {self.line}" if self.line else self.file

    @property
    def readable_key(self) -> str:
        """The key as JSON with its letters unescaped, or "" if the record has no key."""
        return "" if self.key == "null" else json.dumps(json.loads(self.key), ensure_ascii=False)

    @property
    def subject(self) -> str:
        """The record's place. For a document that is its `_id`, as a collection has no lines."""
        is_document = not self.line and self.key not in ("null", json.dumps(self.file))
        return f"{self.file} _id {self.readable_key}".strip() if is_document else self.place

    @property
    def frames(self) -> tuple[str, ...]:
        """The traceback's path through the code, without the error's message."""
        return tuple(line for line in self.traceback.splitlines() if line.startswith("  File"))


_ENTRY_COLUMNS = ", ".join(Entry.__struct_fields__)
_FAILURE_COLUMNS = ", ".join(FailedRecord.__struct_fields__)


class Ledger:
    """Many processes may have the ledger open. A change is on disk when its method returns."""

    def __init__(self, state: StateFolder) -> None:
        self.state = state
        path = state.file(state.path / "ledger.sqlite")
        self._db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        migrate(self._db, state, path)
        self._db.executescript("PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 4194304")

    def close(self) -> None:
        self._db.close()

    def add(self, kind: str, request: Request) -> int:
        cursor = self._db.execute(
            "INSERT INTO runs (kind, state, request, created) VALUES (?, ?, ?, ?)",
            (kind, "queued" if kind == "submission" else "running", _json(request), time.time()),
        )
        assert cursor.lastrowid is not None
        return cursor.lastrowid

    def get(self, id: int) -> Entry:
        if found := self.entries("id = ?", max(0, min(id, _FAR))):
            return found[0]
        raise UsageError(f"There is no run or submission {id}. `pipeline status` lists them.")

    def entries(self, where: str = "TRUE", *values: Any) -> list[Entry]:
        """The entries that match an SQL condition, oldest first."""
        query = f"SELECT {_ENTRY_COLUMNS} FROM runs WHERE {where} ORDER BY id"
        return [_entry(row) for row in self._db.execute(query, values)]

    def state_of(self, id: int) -> State | None:
        """Unlike `get`, this does not decode the request, which may list any number of files."""
        row = self._db.execute("SELECT state FROM runs WHERE id = ?", (id,)).fetchone()
        return row[0] if row else None

    def unfinished(self) -> Iterator[Entry]:
        """The queued and running entries, oldest first. Each is read only when it is needed."""
        first = "SELECT min(id) AS id FROM runs WHERE state = '{}' AND id > :after"
        query = f"SELECT min(id) FROM ({first.format('queued')} UNION {first.format('running')})"
        id = 0
        while id := self._db.execute(query, {"after": id}).fetchone()[0]:
            yield from self.entries("id = ?", id)

    def latest(self) -> Entry | None:
        found = self.entries("started = (SELECT max(started) FROM runs)")
        return found[-1] if found else None

    def last_success(self) -> float | None:
        query = "SELECT max(finished) FROM runs WHERE state = 'done' AND kind = 'submission'"
        return self._db.execute(query).fetchone()[0]  # type: ignore[no-any-return]

    def start(self, id: int, target: str) -> bool:
        return self._change(id, state="running", target=target, started=time.time())

    def claim(self, entry: Entry, target: str) -> bool:
        """Start a submission, unless it has been cancelled or claimed since it was read."""
        with self._transaction():
            claimed = self._db.execute(
                "UPDATE runs SET state = 'running', target = ?, started = ?, strikes = strikes + 1 "
                "WHERE id = ? AND finished IS NULL AND started IS ?",
                (target, time.time(), entry.id, entry.started),
            ).rowcount
            if claimed and entry.request.retry is not None:
                # A retry that resumes starts over, so what failed again is its input once more.
                self._db.execute(
                    "UPDATE failures SET run = ?, row = -rowid WHERE run = ?",
                    (entry.request.retry, entry.id),
                )
        return bool(claimed)

    def clear_strikes(self, id: int) -> None:
        self._db.execute("UPDATE runs SET strikes = 0 WHERE id = ?", (id,))

    def save_progress(self, id: int, summary: Summary) -> None:
        self._db.execute("UPDATE runs SET summary = ? WHERE id = ?", (_json(summary), id))

    def save_history(self, id: int, summary: Summary, history: bytes) -> None:
        """This does not wait for the disk, so it survives a kill but maybe not a power cut."""
        try:
            self._db.execute("PRAGMA synchronous = NORMAL")
            self.save_progress(id, summary)
            self.set_note(str(id), HISTORY, history)
        finally:
            self._db.execute("PRAGMA synchronous = FULL")

    def finish(self, id: int, state: State, exit_status: int, error: str | None = None) -> bool:
        """Returns False if the entry had ended already."""
        return self._change(
            id, state=state, exit_status=exit_status, error=error, finished=time.time()
        )

    def fail(self, id: int, error: BaseException) -> bool:
        """Finish an entry with the error that ended it."""
        if not isinstance(error, Exception):
            return self.finish(id, "failed", INTERRUPTED, "It was interrupted.")
        exit_status = error.exit_status if isinstance(error, PipelineError) else 3
        return self.finish(id, "failed", exit_status, log.hide_passwords(str(error) or repr(error)))

    def close_killed_runs(self, target: str) -> None:
        """The caller has just locked the target, so a run that is still marked running is dead."""
        query = "SELECT id FROM runs WHERE state = 'running' AND kind = 'run' AND target = ?"
        for (id,) in self._db.execute(query, (target,)).fetchall():
            self.finish(id, "failed", KILLED, KILLED_ERROR)

    def requeue(self, id: int) -> None:
        self._change(id, state="queued", strikes=0)

    def revive(self, id: int) -> bool:
        """Queue a failed submission again, unless it would overwrite what later input stored."""
        cursor = self._db.execute(
            "UPDATE runs SET state = 'queued', finished = NULL, error = NULL, exit_status = NULL, "
            "strikes = 0 WHERE id = ? AND state = 'failed' AND NOT EXISTS ("
            "SELECT 1 FROM runs AS later WHERE later.target = runs.target "
            "AND later.started > runs.started)",
            (id,),
        )
        return cursor.rowcount == 1

    def needed_snapshots(self, horizon: float) -> set[str]:
        """The snapshots of unfinished submissions, and of those that failed after `horizon`."""
        query = (
            "SELECT json_extract(request, '$.snapshot') FROM runs "
            "WHERE state IN ('queued', 'running') OR (state = 'failed' AND finished >= ?)"
        )
        return {name for (name,) in self._db.execute(query, (horizon,))}

    def readdress(self, entry: Entry, job: JobSettings) -> None:
        """Change the job that a submission is for."""
        request = _json(msgspec.structs.replace(entry.request, job=job))
        self._change(entry.id, request=request)

    def set_source_digest(self, id: int, source: str) -> None:
        query = "UPDATE runs SET request = json_set(request, '$.source', ?) WHERE id = ?"
        self._db.execute(query, (source, id))

    def sources_of_failures(self, target: str, run: int | None) -> set[str]:
        """The source digests of runs with open failures. A run of an older release gives ""."""
        query = (
            f"SELECT DISTINCT {_SOURCE} FROM runs WHERE id IN "
            "(SELECT run FROM failures WHERE target = ? AND run = coalesce(?, run))"
        )
        return {source for (source,) in self._db.execute(query, (target, run))}

    def failed_keys_of_sources(self, target: str, sources: list[str]) -> list[str]:
        query = (
            "SELECT key FROM failures LEFT JOIN runs ON runs.id = run WHERE failures.target = ? "
            f"AND key != 'null' AND {_SOURCE} IN ({', '.join('?' * len(sources))})"
        )
        return [key for (key,) in self._db.execute(query, (target, *sources))]

    def add_failures(self, failures: Iterable[FailedRecord]) -> None:
        with self._transaction():
            for failure in failures:
                self._db.execute(
                    "DELETE FROM failures WHERE target = ? AND digest = ? "
                    "AND (run != ? OR key != 'null')",
                    (failure.target, failure.digest, failure.run),
                )
                values = msgspec.structs.astuple(failure)
                marks = ", ".join("?" * len(values))
                query = f"INSERT OR REPLACE INTO failures ({_FAILURE_COLUMNS}) VALUES ({marks})"
                self._db.execute(query, values)

    def failures(self, run: int | None = None, target: str | None = None) -> Iterator[FailedRecord]:
        """The open failures of a run, of a target, or of both."""
        query = (
            f"SELECT {_FAILURE_COLUMNS} FROM failures WHERE (run, row) > (?, ?) AND run <= ? "
            "AND target = coalesce(?, target) ORDER BY run, row LIMIT 16"
        )
        after, last_run = (run or 0, -_FAR), _FAR if run is None else run
        # Read in pages, as an open cursor would hide other processes' changes from us.
        while page := self._db.execute(query, (*after, last_run, target)).fetchall():
            yield from (FailedRecord(*row) for row in page)
            after = page[-1][:2]

    def has_failures(self, target: str) -> bool:
        query = "SELECT 1 FROM failures WHERE target = ? LIMIT 1"
        return self._db.execute(query, (target,)).fetchone() is not None

    def failed_among(self, target: str, digests: list[bytes]) -> dict[bytes, bytes | None]:
        """Maps each digest that has an open failure to the fingerprint with which it failed."""
        marks = ", ".join("?" * len(digests))
        query = f"SELECT digest, fingerprint FROM failures WHERE target = ? AND digest IN ({marks})"
        return dict(self._db.execute(query, (target, *digests)).fetchall())

    def failed_keys(
        self, target: str, run: int | None = None, file: str | None = None
    ) -> list[str]:
        query = (
            "SELECT key FROM failures WHERE target = ? AND run = coalesce(?, run) "
            "AND file = coalesce(?, file) AND key != 'null'"
        )
        return [key for (key,) in self._db.execute(query, (target, run, file))]

    def adopt_failures(self, target: str, run: int, digests: dict[int, bytes]) -> None:
        """Move open failures to a run. `digests` maps that run's rows to the failures' digests."""
        with self._transaction():
            self._db.executemany(
                "UPDATE OR IGNORE failures SET run = :run, row = :row "
                "WHERE target = :target AND digest = :digest AND (run != :run OR key = 'null')",
                (
                    {"run": run, "row": row, "target": target, "digest": digest}
                    for row, digest in digests.items()
                ),
            )

    def close_keyless_failures(self, target: str, run: int, first_row: int) -> None:
        """Close the failures without a key that a complete pass did not meet again."""
        query = "DELETE FROM failures WHERE target = ? AND key = 'null' AND (run != ? OR row < ?)"
        self._db.execute(query, (target, run, first_row))

    def count_failures(self) -> int:
        return self._db.execute("SELECT count(*) FROM failures").fetchone()[0]  # type: ignore[no-any-return]

    def count_failures_by_run(self, target: str) -> dict[int, int]:
        query = "SELECT run, count(*) FROM failures WHERE target = ? GROUP BY run ORDER BY run"
        return dict(self._db.execute(query, (target,)).fetchall())

    def close_failures(self, target: str, digests: Iterable[bytes]) -> None:
        with self._transaction():
            self._db.executemany(
                "DELETE FROM failures WHERE target = ? AND digest = ?",
                ((target, digest) for digest in digests),
            )

    def renew_failures(self, target: str, newer: Iterable[tuple[Any, ...]]) -> None:
        """Update failures' copies of records from (file, line, folder, record, digest) tuples."""
        with self._transaction():
            self._db.executemany(
                "UPDATE failures SET file = ?, line = ?, folder = ?, record = ? "
                "WHERE digest = ? AND target = ?",
                ((*values, target) for values in newer),
            )

    def code_hash(self, target: str, version: object) -> str | None:
        """The hash of the job's code that made this version's results."""
        query = "SELECT hash FROM sources WHERE target = ? AND version = ?"
        row = self._db.execute(query, (target, repr(version))).fetchone()
        return row[0] if row else None

    def set_code_hash(self, target: str, version: object, code_hash: str) -> None:
        values = target, repr(version), code_hash
        self._db.execute("INSERT OR REPLACE INTO sources VALUES (?, ?, ?)", values)

    def forget_before(self, moment: float) -> None:
        """Drop old history, but no failure that can still be retried."""
        old = "SELECT id FROM runs WHERE finished < :moment"
        with self._transaction():
            values = {"moment": moment}
            self._db.execute(
                f"DELETE FROM failures WHERE record IS NULL AND run IN ({old})", values
            )
            self._db.execute(
                f"DELETE FROM runs WHERE id IN ({old}) AND id NOT IN (SELECT run FROM failures) "
                # The latest and the latest success stay, for `status` and the metrics.
                "AND finished < (SELECT max(finished) FROM runs) AND finished IS NOT :success",
                values | {"success": self.last_success()},
            )
            self._db.execute(
                "DELETE FROM notes WHERE name = ? AND owner NOT IN (SELECT id || '' FROM runs)",
                (HISTORY,),
            )

    def note(self, owner: str, name: str) -> bytes | None:
        query = "SELECT value FROM notes WHERE owner = ? AND name = ?"
        row = self._db.execute(query, (owner, name)).fetchone()
        return row[0] if row else None

    def set_note(self, owner: str, name: str, value: bytes | None) -> None:
        """The owner is a target, or a run's id."""
        self._db.execute("INSERT OR REPLACE INTO notes VALUES (?, ?, ?)", (owner, name, value))

    def _change(self, id: int, **columns: Any) -> bool:
        assignments = ", ".join(f"{name} = ?" for name in columns)
        query = f"UPDATE runs SET {assignments} WHERE id = ? AND state IN ('queued', 'running')"
        return self._db.execute(query, (*columns.values(), id)).rowcount == 1

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield


def _json(value: Any) -> str:
    # Unlike msgspec, the json module can encode file names that are not valid UTF-8.
    return json.dumps(msgspec.to_builtins(value, enc_hook=str))


def _entry(row: tuple[Any, ...]) -> Entry:
    columns = dict(zip(Entry.__struct_fields__, row, strict=True))
    columns["request"] = msgspec.convert(json.loads(columns["request"]), Request)
    columns["summary"] = Summary(**json.loads(columns["summary"]))
    return Entry(**columns)
