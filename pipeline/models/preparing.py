"""Builds the cache's entries that need the libraries, usually as a child process."""

import os
import sys
import warnings
from pathlib import Path
from typing import cast

from pipeline.core import log
from pipeline.core.errors import PipelineError, describe
from pipeline.models import cache
from pipeline.models.card import HubModel, Task
from pipeline.models.cpu.features import has_runtime


def prepare(model: HubModel, step: cache.Step) -> Path:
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
    """An error's message goes to standard output, and nothing else does."""
    step, name, folder, task = sys.argv[1:]
    model = HubModel(name, Path(folder), cast(Task, task))
    with open(os.dup(1), "w", encoding="utf-8") as errors:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        try:
            prepare(model, cast(cache.Step, step))
            # With no GPU the export is needed next, and would import the libraries again.
            is_for_a_cpu = has_runtime() and not os.path.exists("/dev/nvidiactl")
            if step == "card" and is_for_a_cpu and model.card.takes_arrays:
                prepare(model, "export")
        except Exception as error:
            errors.write(describe(error))
    os._exit(0)  # Tearing the libraries down would take another second.
