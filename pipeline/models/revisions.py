"""Which weights a model has: a hub model's commit, or a digest of a folder's files."""

import contextlib
import hashlib
import importlib.util
import os
from pathlib import Path
from typing import cast

import xxhash

from pipeline.core.errors import CannotFinish
from pipeline.models import cache
from pipeline.models.card import HubModel, Task
from pipeline.models.hub import cached_commit, model_folder
from pipeline.models.preparing import open_model
from pipeline.protocol.orders import Revisions

_SIDE_FILES = "trainer_state.json", "training_args.bin", "all_results.json", "eval_results.json"


def model_at(name: str, revision: str, pinned: str, task: Task) -> HubModel:
    """The model at the `pinned` revision, or if that is empty, at the user's `revision`."""
    if not os.path.isdir(name):
        return open_model(name, model_folder(name, pinned or revision, task), task)
    model = open_model(name, model_folder(name, revision, task), task)
    if pinned and revision_of(model) != pinned:
        raise CannotFinish(
            f"The files of the model {name!r} have changed while the job was running. Start it "
            "again, which recomputes its results."
        )
    return model


def revisions_of(name: str, asked: str, stored: str, task: str) -> Revisions:
    """`stored` is the revision of the job's stored results.

    A model that cannot be found is no error here: a worker reports it, if there is any work.
    """
    if importlib.util.find_spec("huggingface_hub") is None:
        return Revisions()
    if os.path.isdir(name):
        with contextlib.suppress(CannotFinish, OSError):
            own = revision_of(model_at(name, "", "", cast(Task, task)))
            return Revisions(own, own, own)
        return Revisions()
    unpinned, of_main = cached_commit(name, asked or "main"), cached_commit(name, "main")
    if stored and asked in ("", stored):
        return Revisions(stored, unpinned, of_main or stored)
    if unpinned and not asked:
        return Revisions(unpinned, unpinned, of_main)
    with contextlib.suppress(CannotFinish):
        chosen = model_folder(name, asked, task, may_have_moved=bool(asked)).name
        return Revisions(chosen, unpinned or chosen, of_main or cached_commit(name, "main"))
    return Revisions()


def revision_of(model: HubModel) -> str:
    if not os.path.isdir(model.name):
        return model.folder.name

    def save(draft: Path) -> None:
        whole = xxhash.xxh3_128()
        for file in cache.model_files(model.folder):
            if file.name not in _SIDE_FILES:
                with file.open("rb") as content:
                    digest = hashlib.file_digest(content, xxhash.xxh3_128).digest()
                whole.update(os.fsencode(file.relative_to(model.folder)) + digest)
        (draft / "digest").write_text(whole.hexdigest())

    return (cache.built(model, "revision", save) / "digest").read_text()
