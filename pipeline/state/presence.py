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

from pipeline.core.errors import CannotFinish
from pipeline.core.settings import JobSettings, Settings
from pipeline.definition.spec import JobInfo
from pipeline.host.locks import Lock, is_held
from pipeline.state.folder import StateFolder

_FOLDER = "running"


def target_of(settings: Settings, collection: str, job: str) -> str:
    """Names a job on a collection. It stays the same when a password or an option changes."""
    address = (settings.mongo.uri or "private").rpartition("@")[2].rpartition("://")[2]
    hosts = re.split("[/?]", address)[0].lower().replace("localhost", "127.0.0.1").split(",")
    server = sorted(host.removesuffix(":27017") for host in hosts)
    named = json.dumps([server, settings.results.database, collection, job])
    return hashlib.sha256(named.encode()).hexdigest()[:24]


def tuning_of(job: JobSettings) -> str:
    """Tells whether two commands were given the same options and key, without showing them."""
    given = sorted((name, str(value)) for name, value in job.options.items()), job.key
    return hashlib.sha256(json.dumps(given).encode()).hexdigest()[:24]


class Presence:
    def __init__(self, state: StateFolder, settings: Settings, info: JobInfo, kind: str) -> None:
        self.target, self.kind = target_of(settings, info.collection, info.name), kind
        self._state, self._published = state, ""
        self._file = state.folder(_FOLDER) / f"{self.target}.json"
        self._lock = Lock(state.file(self._file.with_suffix(".lock")))
        if not self._lock.acquire():
            self._lock.close()
            time.sleep(0.1)  # It may be just about to say who it is.
            first = _read(self._file)
            since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(first.get("since", 0)))
            advice = "Use `pipeline submit`" if first.get("kind") == "daemon" else "Wait for it"
            raise CannotFinish(
                f"The job {info.name!r} is already at work on {info.collection}: "
                f"`pipeline {first.get('kind', 'run')}`, process {first.get('pid')}, "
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
        """Publish these now, and with everything from now on."""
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
    return [
        found for file in files if is_held(file.with_suffix(".lock")) and (found := _read(file))
    ]


def serves(who: dict[str, Any], job: JobSettings) -> bool:
    """Whether a submission for this job is that daemon's. What it leaves unsaid fits any."""
    wanted = {"use": job.use, "job": job.name, "collection": job.collection}
    return who["kind"] == "daemon" and all(
        value in (None, who[name]) for name, value in wanted.items()
    )


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text()))
    except (OSError, ValueError):
        return {}
