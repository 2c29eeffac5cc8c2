"""Keeps what takes seconds to learn about a model, in a folder for each model and step.

An entry is built under a lock in a draft folder, and then renamed. So an entry that exists is
whole, even if several processes start together or one is killed. Any entry may be deleted.
"""

import atexit
import contextlib
import hashlib
import importlib.util
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import platformdirs

from pipeline.core import log
from pipeline.host.locks import Lock
from pipeline.models.card import HubModel
from pipeline.models.cpu.features import cpu_features
from pipeline.models.hub import read_json

ROOT_VARIABLE = "_PIPELINE_MODELS"  # Tells a child process where its parent's cache is.
_FORMAT = 1  # Raise it when the same model and libraries would give another entry.
_LIBRARIES = "torch", "transformers", "sentence_transformers", "tokenizers", "openvino", "PIL"
_MODEL_SUFFIXES = ".json", ".txt", ".model", ".jinja", ".safetensors", ".bin"
_UNUSED_SECONDS = 30 * 86400


def found(model: HubModel, name: str) -> Path | None:
    """The entry of that name, if it has been built. This counts as a use of it."""
    entry = _entry(model, name)
    if not entry.is_dir():
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)
    return entry


def built(model: HubModel, name: str, build: Callable[[Path], None]) -> Path:
    """The entry of that name. If it is absent, `build` fills a folder for it in this process."""
    if existing := found(model, name):
        return existing
    entry = _entry(model, name)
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


def model_files(folder: Path) -> list[Path]:
    """The model's own files, without others in its folder such as a trainer's checkpoints."""
    files = list(folder.iterdir())
    for path in {str(module["path"]) for module in read_json(folder / "modules.json")} - {"", "."}:
        files += (folder / path).rglob("*")
    return [file for file in sorted(files) if file.suffix in _MODEL_SUFFIXES and file.is_file()]


def _entry(model: HubModel, name: str) -> Path:
    # A library's file stands for its version, which takes far longer to look up.
    specs = (importlib.util.find_spec(library) for library in _LIBRARIES)
    files = [Path(spec.origin) for spec in specs if spec and spec.origin]
    facts: list[object] = [_FORMAT, model.task, name, sorted(cpu_features())]
    for file in (*files, *model_files(model.folder)):
        status = file.stat()
        facts.append((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return root() / f"{name}-{hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]}"


def root() -> Path:
    folder = Path(os.getenv(ROOT_VARIABLE) or platformdirs.user_cache_path("pipeline") / "models")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else _temporary_root(folder)


@cache
def _temporary_root(unwritable: Path) -> Path:
    log.warn(
        f"{unwritable} cannot be written, so the model is prepared anew at each start. Set "
        "XDG_CACHE_HOME to a folder that can."
    )
    folder = tempfile.mkdtemp(prefix="pipeline-models-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _remove_unused() -> None:
    for path in root().iterdir():
        with contextlib.suppress(OSError):
            if path.is_dir() and time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                # It is renamed first, so that nobody finds half of it.
                shutil.rmtree(path.rename(path.with_suffix(".unused")))
                path.with_suffix(".lock").unlink()
