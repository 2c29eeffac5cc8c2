"""Keeps what takes seconds to learn about a model, in a folder for each model and step.

An entry is built under a lock in a draft folder, and then renamed. So one that exists is whole,
however many processes start together, and wherever one is killed. Any may be deleted at any time.
"""

import atexit
import contextlib
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import platformdirs

from pipeline.core import log
from pipeline.core.errors import CannotFinish
from pipeline.host import processes
from pipeline.host.limits import usable_cores
from pipeline.host.locks import Lock
from pipeline.models.cpu.features import cpu_features
from pipeline.models.hub import read_json

if TYPE_CHECKING:
    from pipeline.models.card import HubModel

Step = Literal["card", "export", "encoder"]  # These need the libraries.

ROOT_VARIABLE = "_PIPELINE_MODELS"  # Tells a child process where its parent's cache is.
_FORMAT = 1  # Raise it when the same model and libraries would give another entry.
_LIBRARIES = "torch", "transformers", "sentence_transformers", "tokenizers", "openvino", "PIL"
_MODEL_SUFFIXES = ".json", ".txt", ".model", ".jinja", ".safetensors", ".bin"
_UNUSED_SECONDS = 30 * 86400


class Crashed(CannotFinish):
    """The process that was preparing the model died."""


def prepared(model: "HubModel", step: Step) -> Path:
    """The step's entry. A child process builds it, so that this one need not import torch."""
    entry = _entry(model, step)
    if entry.is_dir():
        return _in_use(entry)
    if "transformers" in sys.modules:
        from pipeline.models.preparing import prepare

        return prepare(model, step)
    threads = dict.fromkeys(processes.THREAD_VARIABLES, str(usable_cores().value))
    child = subprocess.run(
        processes.python_command(
            "pipeline.models.preparing", step, model.name, model.folder, model.task
        ),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=os.environ | threads | {ROOT_VARIABLE: str(_root()), "CUDA_VISIBLE_DEVICES": ""},
    )
    if entry.is_dir():
        return entry
    if child.stdout:
        raise CannotFinish(child.stdout.decode())
    raise Crashed(
        f"The process that prepares the model {model.name!r} ended with status "
        f"{child.returncode}. It may have run out of memory, or the model's files have changed."
    )


def built(model: "HubModel", name: str, build: Callable[[Path], None]) -> Path:
    """The entry of that name. If it is absent, `build` fills a folder for it in this process."""
    entry = _entry(model, name)
    if entry.is_dir():
        return _in_use(entry)
    with contextlib.closing(Lock(entry.with_suffix(".lock"))) as lock:
        lock.acquire(wait=True)
        if not entry.is_dir():
            _remove_unused()
            draft = entry.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)  # A builder that was killed has left it.
            draft.mkdir()
            try:
                build(draft)
                for file in draft.iterdir():
                    with file.open("rb") as written:
                        os.fsync(written.fileno())
                draft.rename(entry)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return entry


def model_files(folder: Path) -> Iterator[Path]:
    """Those of the model itself, and not, say, a trainer's checkpoints beside them."""
    inner = {str(module["path"]) for module in read_json(folder / "modules.json")} - {"", "."}
    found = [*folder.iterdir(), *(file for path in inner for file in (folder / path).rglob("*"))]
    return (file for file in sorted(found) if file.suffix in _MODEL_SUFFIXES and file.is_file())


def _entry(model: "HubModel", name: str) -> Path:
    # Finding a library's file is far quicker than asking for its version, and tells as much.
    specs = (importlib.util.find_spec(library) for library in _LIBRARIES)
    files = [Path(spec.origin) for spec in specs if spec and spec.origin]
    facts: list[object] = [_FORMAT, model.task, name, sorted(cpu_features())]
    for file in (*files, *model_files(model.folder)):
        status = file.stat()
        facts.append((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return _root() / f"{name}-{hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]}"


def _root() -> Path:
    root = Path(os.getenv(ROOT_VARIABLE) or platformdirs.user_cache_path("pipeline") / "models")
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    return root if os.access(root, os.W_OK) else _temporary_root(root)


@cache
def _temporary_root(unwritable: Path) -> Path:
    log.warn(
        f"{unwritable} cannot be written, so the model is prepared anew at each start. Set "
        "XDG_CACHE_HOME to a folder that can."
    )
    folder = tempfile.mkdtemp(prefix="pipeline-models-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _in_use(entry: Path) -> Path:
    with contextlib.suppress(OSError):
        os.utime(entry)
    return entry


def _remove_unused() -> None:
    for path in _root().iterdir():
        with contextlib.suppress(OSError):
            if path.is_dir() and time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                # It is renamed first, so that nobody finds half of it.
                shutil.rmtree(path.rename(path.with_suffix(".unused")))
                path.with_suffix(".lock").unlink()
