"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from pipeline.core import log
from pipeline.core.errors import CannotFinish
from pipeline.host.locks import Lock

_FILES = ["*.json", "*.txt", "*.model", "*.safetensors", "*_Dense/*"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]


def model_folder(model: str, is_whole: Callable[[Path], bool]) -> Path:
    """`is_whole` says whether a cached copy has all that the job reads."""
    try:
        if os.path.isdir(model):
            folder = Path(model)
        elif model.startswith(("/", ".", "~")) or model.count("/") > 1:
            raise FileNotFoundError("There is no such folder.")
        else:
            folder = _cached(model, is_whole) or _downloaded(model)
        if not any((folder / name).exists() for name in ("config.json", "modules.json")):
            raise FileNotFoundError("It has no config.json.")
        return folder
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise CannotFinish(
            f"Cannot load the model {model!r}: {cause}\nGive a Hugging Face name or a folder "
            "with --option model=NAME. A model's first use needs the network."
        ) from None


def _cached(model: str, is_whole: Callable[[Path], bool]) -> Path | None:
    """A model that is here is used as it is, so that a worker needs no network to start."""
    from huggingface_hub import constants, try_to_load_from_cache

    for name in ("model.safetensors", "pytorch_model.bin"):
        if isinstance(weights := try_to_load_from_cache(model, name), str):
            folder = Path(weights).parent
            return folder if constants.HF_HUB_OFFLINE or is_whole(folder) else None
    return None


def _downloaded(model: str) -> Path:
    from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()  # Each worker's bars would be drawn over the run's own.
    with contextlib.ExitStack() as stack:
        # The whole pool comes here at once. Those who wait find the files there.
        with contextlib.suppress(OSError):  # The cache may be read-only, or another user's.
            os.makedirs(constants.HF_HUB_CACHE, exist_ok=True)
            lock = Lock(Path(constants.HF_HUB_CACHE).with_name("pipeline-download.lock"))
            stack.callback(lock.close)
            if not lock.acquire():
                lock.acquire(shared=True, wait=True)
            elif not (constants.HF_HUB_OFFLINE or try_to_load_from_cache(model, "config.json")):
                log.say(f"Downloading the model {model}.")
        folder = Path(
            snapshot_download(model, allow_patterns=_FILES, ignore_patterns=_OTHER_RUNTIMES)
        )
        if not any(folder.glob("*.safetensors")):
            snapshot_download(model, allow_patterns=["*pytorch_model*.bin"])
    return folder
