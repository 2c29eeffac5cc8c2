"""Compares our own encoder with the reference, once for each model, on the CPU."""

from pathlib import Path

import torch

from pipeline.models.card import HubModel
from pipeline.models.gpu.choice import PASSED
from pipeline.models.gpu.encoder import own_encoder
from pipeline.models.library import LibraryNetwork
from pipeline.models.outputs import MOST_FLOAT32_ERROR, relative_error
from pipeline.models.probes import probes_for


def save_verdict(model: HubModel, folder: Path) -> None:
    encoder, probes = own_encoder(model, "cpu", torch.float32), probes_for(model)
    expected = LibraryNetwork(model, "cpu", torch.float32).one_by_one(probes)
    if encoder and relative_error(encoder(probes).numpy(), expected) <= MOST_FLOAT32_ERROR:
        (folder / PASSED).touch()
