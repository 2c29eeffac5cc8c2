"""Snapshots of submitted files. A snapshot counts only once the ledger names it."""

import contextlib
import os
import shutil
import time
from pathlib import Path

from msgspec.structs import replace

from pipeline.core.errors import InputError
from pipeline.core.orders import Source
from pipeline.host.locks import Lock, is_held
from pipeline.inputs.sources import copy, is_stream
from pipeline.state.folder import StateFolder, sync
from pipeline.state.ledger import Ledger, Request

SPOOL = "spool-1"  # The format's version is in the name.
_LOCK = "writing.lock"


def submit(ledger: Ledger, request: Request) -> int:
    state = ledger.state
    spool = state.folder(SPOOL)
    name = f"{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(6).hex()}"
    folder = state.folder(f"{SPOOL}/{name}")
    try:
        with contextlib.closing(Lock(state.file(folder / _LOCK))) as lock:
            lock.acquire()
            sources = [
                _snapshot(state, source, folder / f"{number}-{Path(source.name).name[-50:]}")
                for number, source in enumerate(request.sources)
            ]
            for path in (folder, spool, state.path):
                sync(path)
            return ledger.add("submission", replace(request, sources=sources, snapshot=name))
    except Exception:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def snapshot_folder(state: StateFolder, request: Request) -> Path:
    return state.path / SPOOL / request.snapshot


def sources_of(state: StateFolder, request: Request) -> list[Source]:
    if not request.snapshot:
        return request.sources
    folder = snapshot_folder(state, request)
    return [replace(source, path=str(folder / source.path)) for source in request.sources]


def sweep(ledger: Ledger, keep_days: float) -> None:
    """Delete the snapshots that nothing can need any more, and old history."""
    horizon = time.time() - keep_days * 86400
    spool = ledger.state.folder(SPOOL)
    # In this order: a submission that completes meanwhile is then seen in the ledger.
    settled = [folder for folder in spool.iterdir() if not is_held(folder / _LOCK)]
    needed = ledger.entries("finished IS NULL OR (state = 'failed' AND finished >= ?)", horizon)
    names = {entry.request.snapshot for entry in needed}
    for folder in settled:
        with contextlib.suppress(FileNotFoundError):
            # An empty one may belong to a submit that has yet to take its lock.
            young = len(os.listdir(folder)) < 2 and time.time() - folder.stat().st_mtime < 3600
            if folder.name not in names and not young and not _became_needed(ledger, folder):
                shutil.rmtree(folder, ignore_errors=True)
    ledger.forget_before(horizon)


def _became_needed(ledger: Ledger, folder: Path) -> bool:
    return is_held(folder / _LOCK) or any(
        entry.request.snapshot == folder.name for entry in ledger.unfinished()
    )


def _snapshot(state: StateFolder, source: Source, target: Path) -> Source:
    before = None if is_stream(source) else _stamp(source.path)
    copy(source, state.file(target))
    if before and before != _stamp(source.path) and not _starts_with(source.path, target):
        raise InputError(
            f"{source.name} was rewritten while it was being copied, so nothing was submitted. "
            "Submit after the producer has finished, or have it rename a finished file into place."
        )
    sync(target)
    return replace(source, path=target.name)


def _stamp(path: str) -> tuple[int, int, int]:
    found = os.stat(path)
    return found.st_ino, found.st_size, found.st_mtime_ns


def _starts_with(path: str, start: Path) -> bool:
    """A file that only grew meanwhile has still given a true snapshot."""
    with open(path, "rb") as whole, start.open("rb") as copied:
        while piece := copied.read(2**20):
            if whole.read(len(piece)) != piece:
                return False
    return True
