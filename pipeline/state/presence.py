"""Who is working in a state folder: one command per job and collection, and its live figures."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline.core.errors import CannotFinish
from pipeline.core.settings import JobSettings, Settings
from pipeline.definition.spec import JobInfo
from pipeline.host.locks import Lock, is_held
from pipeline.state.folder import StateFolder
from pipeline.state.ledger import KILLED, KILLED_ERROR, Entry

_FOLDER = "running"


def target_of(settings: Settings, collection: str, job: str) -> str:
    """Names a job on a collection. It stays the same when a password or an option changes."""
    address = (settings.mongo.uri or "private").rpartition("@")[2].rpartition("://")[2]
    hosts = re.split("[/?]", address)[0].lower().replace("localhost", "127.0.0.1").split(",")
    server = sorted(host.removesuffix(":27017") for host in hosts)
    named = json.dumps([server, settings.results.database, collection, job])
    return hashlib.sha256(named.encode()).hexdigest()[:24]


def tuning_of(job: JobSettings) -> str:
    """A hash of the options and the key, to compare two commands without showing either's."""
    given = sorted((name, str(value)) for name, value in job.options.items()), job.key
    return hashlib.sha256(json.dumps(given).encode()).hexdigest()[:24]


class Presence:
    """A command's lock on its target, and the file in which it publishes its figures."""

    def __init__(self, state: StateFolder, settings: Settings, info: JobInfo, kind: str) -> None:
        self.target, self.kind = target_of(settings, info.collection, info.name), kind
        self._state, self._published = state, ""
        self._file = state.folder(_FOLDER) / f"{self.target}.json"
        self._lock = Lock(state.file(self._file.with_suffix(".lock")))
        if not self._lock.acquire():
            self._lock.close()
            time.sleep(0.1)  # The holder may not have written its file yet.
            holder = _read(self._file)
            since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(holder.get("since", 0)))
            advice = "Use `pipeline submit`" if holder.get("kind") == "daemon" else "Wait for it"
            raise CannotFinish(
                f"The job {info.name!r} is already at work on {info.collection}: "
                f"`pipeline {holder.get('kind', 'run')}`, process {holder.get('pid')}, "
                f"since {since}. {advice}, or stop it."
            )
        self._who = {"kind": kind, "pid": os.getpid(), "since": time.time(), "target": self.target}
        self.describe(settings, info)
        self.scratch = state.folder("scratch") / self.target
        shutil.rmtree(self.scratch, ignore_errors=True)

    def describe(self, settings: Settings, info: JobInfo) -> None:
        self._who |= {"job": info.name, "use": settings.job.use, "collection": info.collection}
        self._who["tuning"] = tuning_of(settings.job)
        self.publish({})

    def note(self, **facts: Any) -> None:
        """Publish these facts now, and again with all later figures."""
        self._who |= facts
        self.publish(self._figures)

    def serves(self, job: JobSettings) -> bool:
        return serves(self._who, job)

    def publish(self, figures: dict[str, Any]) -> None:
        self._figures: dict[str, Any] = figures
        if (text := json.dumps(self._who | figures)) != self._published:
            draft = self._file.with_suffix(".new")
            with contextlib.suppress(OSError):  # The work matters more than the report on it.
                self._state.file(draft).write_text(text)
                draft.replace(self._file)
                self._published = text

    def close(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._file.unlink(missing_ok=True)
        self._lock.close()


def present(state: StateFolder) -> list[dict[str, Any]]:
    """What each live run and daemon last published."""
    files = sorted(state.folder(_FOLDER).glob("*.json"))
    published = (_read(file) for file in files if is_held(file.with_suffix(".lock")))
    return [who for who in published if who]


def with_true_state(entry: Entry, everyone: list[dict[str, Any]]) -> Entry:
    """Correct an entry that is marked as running, though the process that ran it has died."""
    if entry.state != "running":
        return entry
    holders = {who["kind"] for who in everyone if who["target"] == entry.target}
    if entry.kind == "submission":
        return entry if holders & {"daemon", "sync"} else replace(entry, state="queued")
    if holders & {"run", "sync"}:
        return entry
    return replace(entry, state="failed", exit_status=KILLED, error=KILLED_ERROR)


def serves(who: dict[str, Any], job: JobSettings) -> bool:
    """Whether `who` is a daemon for this job. A setting that `job` leaves out matches any."""
    wanted = {"use": job.use, "job": job.name, "collection": job.collection}
    return who["kind"] == "daemon" and all(
        value in (None, who[name]) for name, value in wanted.items()
    )


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text()))
    except (OSError, ValueError):
        return {}
