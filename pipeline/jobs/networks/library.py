"""Runs any other model through transformers, on padded batches."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers.modeling_utils
from torch import Tensor

from pipeline.jobs.networks.packing import Array, Layout, Shape, pieces


def pretrained(kind: str, folder: Path, device: str, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """A model of the transformers class of that name, and the weights that its files lack."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, report = getattr(transformers, kind).from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    return model.to(device).eval(), sorted(report["missing_keys"])


class LibraryNetwork:
    """`kind` names a transformers class. `finish` takes the model's first output and the mask."""

    def __init__(
        self,
        kind: str,
        folder: Path,
        finish: Callable[[Tensor, Tensor], Tensor],
        device: str,
        dtype: torch.dtype,
    ) -> None:
        self._model, self.missing_weights = pretrained(kind, folder, device, dtype)
        self._finish, self._device = finish, torch.device(device)
        self.config = self._model.config

    @torch.inference_mode()
    def __call__(self, tokens: list[bytes]) -> Tensor:
        [piece] = pieces(tokens, _whole, self._device)
        layout = Layout(piece.shape, piece.numbers)
        pad, mask = self.config.pad_token_id or 0, layout.mask.long()
        ids = torch.where(layout.mask, layout.padded(layout.ids), pad).long()
        rows = self._finish(self._model(input_ids=ids, attention_mask=mask)[0], mask)
        return torch.empty_like(rows).index_copy_(0, piece.places, rows)


def _whole(lengths: Array) -> Shape:
    return Shape(max(1, int(lengths.sum())), len(lengths), max(1, int(lengths[0])))
