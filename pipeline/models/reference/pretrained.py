"""Loads a network with transformers, which runs no code from the model's repository."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from pipeline.models.card import HubModel


@contextlib.contextmanager
def loading(model: HubModel) -> Iterator[None]:
    """Keeps transformers quiet, and rewords its advice to pass an option that the jobs lack."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise model.refusal(
            "it needs code from its own repository, which the built-in jobs never run. Choose "
            "another model, or write a job of your own that loads this one."
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def pretrained(
    model: HubModel, kind: Any, dtype: torch.dtype | str, folder: Path | None = None, **more: Any
) -> tuple[Any, bool]:
    """The network, and whether its files lack a pooler. Any other lacking weight is refused."""
    with loading(model):
        network, report = kind.from_pretrained(
            folder or model.folder,
            dtype=dtype,
            output_loading_info=True,
            trust_remote_code=False,
            **more,
        )
    missing = sorted(report["missing_keys"])
    if needed := [name for name in missing if model.classifies or not name.startswith("pooler.")]:
        results = "labels" if model.classifies else "vectors"
        raise model.refusal(
            f"it lacks weights ({needed[0]} is missing), so its {results} would be random. "
            "Choose a model that was trained for this task."
        )
    network.config.get_text_config().use_cache = False
    return network, bool(missing)
