"""Builds the cache's entries that need the libraries, usually as a child process."""

import os
import subprocess
import sys
import warnings
from pathlib import Path
from typing import cast

from pipeline.core import log
from pipeline.core.errors import CannotFinish, PipelineError, describe
from pipeline.host import processes, threads
from pipeline.host.limits import usable_cores
from pipeline.models import cache
from pipeline.models.card import HubModel, PreparingCrashed, Step, Task
from pipeline.models.cpu.features import has_runtime


def open_model(name: str, folder: Path, task: Task) -> HubModel:
    return HubModel(name, folder, task, _prepare)


def _prepare(model: HubModel, step: Step) -> Path:
    if "transformers" in sys.modules:
        return _prepare_here(model, step)
    return cache.found(model, step) or _prepare_in_a_child(model, step)


def _prepare_in_a_child(model: HubModel, step: Step) -> Path:
    """This spares the calling process the import of torch."""
    environment = threads.limited_environment(usable_cores().value)
    environment |= {cache.ROOT_VARIABLE: str(cache.root()), "CUDA_VISIBLE_DEVICES": ""}
    command = processes.python_command(__name__, step, model.name, model.folder, model.task)
    child = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment
    )
    if entry := cache.found(model, step):
        return entry
    if child.stdout:
        raise CannotFinish(child.stdout.decode())
    raise PreparingCrashed(
        f"The process that prepares the model {model.name!r} ended with status "
        f"{child.returncode}. It may have run out of memory, or the model's files have changed."
    )


def _prepare_here(model: HubModel, step: Step) -> Path:
    def build(draft: Path) -> None:
        # These imports take seconds, which a process that only waits for the lock is spared.
        if step == "card":
            log.say(f"Preparing the model {model.name}, which is done once.")
            from pipeline.models.reference.describing import save_card as save
        elif step == "export":
            from pipeline.models.cpu.export import save_export as save
        else:
            from pipeline.models.gpu.checking import save_verdict as save
        try:
            with warnings.catch_warnings(action="ignore"):
                save(model, draft)
        except PipelineError:
            raise
        except Exception as error:
            raise model.refusal(describe(error)) from error

    return cache.built(model, step, build)


def main() -> None:
    """The child process. It writes an error's message to standard output, and nothing else."""
    step, name, folder, task = sys.argv[1:]
    model = open_model(name, Path(folder), cast(Task, task))
    with open(os.dup(1), "w", encoding="utf-8") as errors:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        try:
            _prepare_here(model, cast(Step, step))
            # With no GPU the export is needed next, and would import the libraries again.
            is_for_a_cpu = has_runtime() and not os.path.exists("/dev/nvidiactl")
            if step == "card" and is_for_a_cpu and model.card.takes_arrays:
                _prepare_here(model, "export")
        except Exception as error:
            errors.write(describe(error))
    os._exit(0)  # Tearing the libraries down would take another second.
