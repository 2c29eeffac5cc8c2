"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.core import log
from pipeline.core.errors import CannotFinish, UsageError
from pipeline.host.locks import Lock

_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors", "*_Dense/*"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]
_WEIGHTS = "model.safetensors", "pytorch_model.bin"


def read_json(file: Path) -> Any:
    """An absent file counts as an empty one."""
    return json.loads(file.read_bytes()) if file.exists() else {}


def model_folder(name: str, revision: str, task: str, may_have_moved: bool = False) -> Path:
    """A model that is wholly cached is used as it is, so that a worker needs no network.

    With `may_have_moved`, the hub is asked where a branch or a tag points now, if it is in reach.
    """
    if revision and os.path.isdir(name):
        raise UsageError(f"The model {name!r} is a folder, so it has no revision {revision!r}.")
    try:
        if os.path.isdir(name):
            folder = Path(name).absolute()
        elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise FileNotFoundError("There is no such folder.")
        else:
            cached = _cached(name, revision or "main", task)
            if cached and (cached.name == revision or not may_have_moved):
                folder = cached
            else:
                folder = _downloaded(name, revision, task)
        if not any((folder / file).exists() for file in ("config.json", "modules.json")):
            raise FileNotFoundError("It has no config.json.")
        return folder
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise CannotFinish(f"Cannot load the model {name!r}: {cause}\n{_remedy(error)}") from None


def _remedy(error: BaseException) -> str:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    if any(getattr(each, "status_code", None) in (401, 403) for each in responses):
        return (
            "If the model is gated or private, accept its terms on its page, and set HF_TOKEN to "
            "a token of yours or run `hf auth login`. Otherwise check --option model=NAME."
        )
    return (
        "Give a Hugging Face name or a folder with --option model=NAME. A model's first use "
        "needs the network."
    )


def cached_commit(name: str, revision: str) -> str:
    """The commit that the cache has for a revision, or ""."""
    reference = _repository(name) / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return commit if (_repository(name) / "snapshots" / commit).is_dir() else ""


def _repository(name: str) -> Path:
    """The model's folder in the cache. The library's own lookup would import an HTTP client."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))


def _cached(name: str, revision: str, task: str) -> Path | None:
    commit = cached_commit(name, revision)
    snapshot = _repository(name) / "snapshots" / commit
    return snapshot if commit and not _lacking(name, snapshot, task) else None


def _downloaded(name: str, revision: str, task: str) -> Path:
    from huggingface_hub import constants, hf_hub_download, snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()  # Each worker's bars would be drawn over the run's own.
    with contextlib.ExitStack() as stack:
        # Every worker comes here at once. One downloads, and the others wait for its files.
        with contextlib.suppress(OSError):  # The cache may be read-only, or another user's.
            os.makedirs(constants.HF_HUB_CACHE, exist_ok=True)
            lock = Lock(Path(constants.HF_HUB_CACHE).with_name("pipeline-download.lock"))
            stack.callback(lock.close)
            if not lock.acquire():
                lock.acquire(shared=True, wait=True)
            elif not (constants.HF_HUB_OFFLINE or _cached(name, revision or "main", task)):
                log.say(f"Downloading the model {name}.")
        snapshot = Path(
            snapshot_download(
                name,
                revision=revision or None,
                allow_patterns=_FILES,
                ignore_patterns=_OTHER_RUNTIMES,
            )
        )
        if not _has_weights(_network_folder(snapshot)):
            snapshot_download(name, revision=snapshot.name, allow_patterns=["*pytorch_model*.bin"])
        with contextlib.suppress(LocalEntryNotFoundError):  # The hub is out of reach.
            for file in _lacking(name, snapshot, task):
                with contextlib.suppress(RemoteEntryNotFoundError):  # The cache notes its absence.
                    hf_hub_download(name, file, revision=snapshot.name)
    if lacking := _lacking(name, snapshot, task):
        raise FileNotFoundError(
            f"Its cached copy lacks {lacking[0]}, and the hub does not provide that. Without it "
            "the results could be wrong."
        )
    return snapshot


def _lacking(name: str, snapshot: Path, task: str) -> list[str]:
    """The files that shape the results, are not here, and are not known to be absent from the hub.

    Another program may have cached only the files that it reads itself.
    """
    absent = snapshot.parent.parent / ".no_exist" / snapshot.name
    files = (str(file.relative_to(snapshot)) for file in _shaping_files(snapshot, task))
    unknown = [
        file for file in files if not ((snapshot / file).exists() or (absent / file).exists())
    ]
    if unknown and (listed := _listed_files(name, snapshot.name)):
        unknown = [file for file in unknown if file in listed]
    return unknown if _has_weights(_network_folder(snapshot)) else [*unknown, _WEIGHTS[0]]


def _shaping_files(snapshot: Path, task: str) -> Iterator[Path]:
    """The files that affect results. If one is absent, the libraries silently use defaults."""
    folder = _network_folder(snapshot)
    yield folder / "config.json"
    if task.endswith("-images"):
        yield folder / "preprocessor_config.json"
        return
    yield folder / "tokenizer_config.json"
    if not (folder / "tokenizer.json").exists() and not (folder / "vocab.txt").exists():
        yield from (folder / file for file in ("tokenizer.json", "vocab.json", "merges.txt"))
    if task != "embed":
        return
    yield snapshot / "modules.json"
    modules = read_json(snapshot / "modules.json")
    if not modules or "message" in str(read_json(folder / "sentence_bert_config.json")):
        yield folder / "chat_template.jinja"
    if modules:
        yield snapshot / "config_sentence_transformers.json"
        yield folder / "sentence_bert_config.json"
    for module in list(modules)[1:]:
        if not module["type"].endswith("Normalize"):
            yield snapshot / module["path"] / "config.json"


def _listed_files(name: str, commit: str) -> set[str]:
    """The repository's files, if the cache has their list. Older caches have none."""
    try:
        from huggingface_hub import get_cached_repo_tree

        return {file.path for file in get_cached_repo_tree(name, revision=commit)}
    except Exception:
        return set()


def _network_folder(folder: Path) -> Path:
    modules = read_json(folder / "modules.json")
    return folder / str(modules[0]["path"]) if modules else folder


def _has_weights(folder: Path) -> bool:
    for name in _WEIGHTS:
        shards = read_json(folder / f"{name}.index.json").get("weight_map", {}).values()
        if all((folder / file).exists() for file in set(shards) or [name]):
            return True
    # An adapter has no weights of its own name, and a router keeps its own in inner folders.
    others = "adapter_model.safetensors", "router_config.json"
    return any((folder / file).exists() for file in others)
