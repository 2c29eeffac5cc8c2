"""Snapshots of submitted files. A snapshot counts only once the ledger names it."""

import contextlib
import os
import shutil
import time
from pathlib import Path

from msgspec.structs import replace

from pipeline.core.errors import InputError
from pipeline.host.locks import Lock, is_held
from pipeline.inputs.sources import copy, is_stream
from pipeline.inputs.steady import steady
from pipeline.protocol.orders import Source
from pipeline.state.folder import StateFolder, flush_to_disk, refuse_newer_format
from pipeline.state.ledger import Ledger, Request

FORMAT = 1
SPOOL = f"spool-{FORMAT}"
_LOCK = ".lock"  # It is hidden, so that a snapshot's folder can itself be submitted.
_PIECE_BYTES = 2**20
SHORTEST_KEEP_SECONDS = 5  # This gives `submit --wait` time to see the outcome.


def open_spool(state: StateFolder) -> Path:
    for found in state.path.glob("spool-*"):
        if (number := found.name.removeprefix("spool-")).isdecimal():
            refuse_newer_format(found, int(number), FORMAT)
    return state.folder(SPOOL)


def submit(ledger: Ledger, request: Request) -> int:
    if request.is_live:
        return ledger.add("submission", request)
    state = ledger.state
    spool = open_spool(state)
    name = f"{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(6).hex()}"
    folder = state.folder(f"{SPOOL}/{name}")
    with contextlib.ExitStack() as held, contextlib.ExitStack() as undo:
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        lock = Lock(state.file(folder / _LOCK))
        held.callback(lock.close)
        lock.acquire(wait=True)
        digits = len(str(len(request.sources)))
        sources = [
            _snapshot(state, source, folder, f"{number:0{digits}}-{Path(source.name).name[-50:]}")
            for number, source in enumerate(request.sources)
        ]
        for path in (folder, spool, state.path):
            flush_to_disk(path)
        # After a Ctrl-C from here on, the ledger may name the snapshot, so leave it to `sweep`.
        undo.pop_all()
        try:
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
    horizon = time.time() - max(keep_days * 86400, SHORTEST_KEEP_SECONDS)
    spool = open_spool(ledger.state)
    unnamed = set(os.listdir(spool)) - ledger.needed_snapshots(horizon)
    abandoned = {name for name in unnamed if _is_abandoned(spool / name)}
    if abandoned:  # Ask again, as a submit may have finished since its folder was listed.
        abandoned -= ledger.needed_snapshots(horizon)
    for name in abandoned:
        shutil.rmtree(spool / name, ignore_errors=True)
    ledger.forget_before(horizon)


def _is_abandoned(folder: Path) -> bool:
    try:
        # An empty folder may belong to a submit that has yet to take its lock.
        young = len(os.listdir(folder)) < 2 and time.time() - folder.stat().st_mtime < 3600
        return not young and not is_held(folder / _LOCK)
    except OSError:  # It is gone, or is not a snapshot.
        return False


def _snapshot(state: StateFolder, source: Source, folder: Path, name: str) -> Source:
    # Keep the partition's folders, so that submitting the snapshot itself gives the same records.
    path = Path(source.partition, name)
    inner = [folder / each for each in reversed(path.parents[:-1])]
    for each in inner:
        state.folder(str(each.relative_to(state.path)))
    target = folder / path
    state.file(target)
    if is_stream(source):
        copy(source, target)
    else:
        try:
            with steady(source.path) as original, target.open("wb") as copied:
                shutil.copyfileobj(original, copied, _PIECE_BYTES)
        except InputError as error:
            raise InputError(f"Cannot submit {source.name}: {error}") from None
    for each in (target, *inner):
        flush_to_disk(each)
    return replace(source, path=str(path))
