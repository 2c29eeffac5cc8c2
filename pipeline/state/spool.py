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
from pipeline.state.folder import StateFolder, refuse_newer_format, sync
from pipeline.state.ledger import Ledger, Request

FORMAT = 1
SPOOL = f"spool-{FORMAT}"
_LOCK = ".lock"  # Hidden, so that a snapshot's folder can itself be submitted.
_PIECE_BYTES = 2**20
SHORTEST_KEEP_SECONDS = 5  # Time for `submit --wait` to see the outcome.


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
        held.enter_context(contextlib.closing(Lock(state.file(folder / _LOCK)))).acquire(wait=True)
        digits = len(str(len(request.sources)))
        sources = [
            _snapshot(state, source, folder, f"{number:0{digits}}-{Path(source.name).name[-50:]}")
            for number, source in enumerate(request.sources)
        ]
        for path in (folder, spool, state.path):
            sync(path)
        # From here an interruption cannot tell whether the ledger names it. The sweep can.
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
    # In this order: a submission that completes meanwhile is then seen in the ledger.
    unnamed = set(os.listdir(spool)) - ledger.needed_snapshots(horizon)
    abandoned = {name for name in unnamed if _is_abandoned(spool / name)}
    for name in abandoned and abandoned - ledger.needed_snapshots(horizon):
        shutil.rmtree(spool / name, ignore_errors=True)
    ledger.forget_before(horizon)


def _is_abandoned(folder: Path) -> bool:
    try:
        # An empty one may belong to a submit that has yet to take its lock.
        young = len(os.listdir(folder)) < 2 and time.time() - folder.stat().st_mtime < 3600
        return not young and not is_held(folder / _LOCK)
    except OSError:  # Gone, or not a snapshot.
        return False


def _snapshot(state: StateFolder, source: Source, folder: Path, name: str) -> Source:
    # In its partition's folders, so that the snapshot submitted as a folder gives the same records.
    path = Path(source.partition, name)
    inner = [
        state.folder(str((folder / each).relative_to(state.path))) for each in path.parents[-2::-1]
    ]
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
        sync(each)
    return replace(source, path=str(path))
