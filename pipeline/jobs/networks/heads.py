"""What turns the states of a text's tokens into its vector, or into its labels' logits."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from pipeline.jobs.networks.checkpoint import Head
from pipeline.jobs.networks.encoder import Finish

Step = Callable[[Tensor], Tensor]


def embedder(modes: list[str], steps: list[Step]) -> Finish:
    def finish(states: Tensor, mask: Tensor) -> Tensor:
        vectors = torch.cat([_pooled(mode, states, mask) for mode in modes], dim=1)
        for step in steps:
            vectors = step(vectors)
        return vectors

    return finish


def classifier(head: Head, device: str) -> Finish:
    hidden, output = ([each.to(device) for each in pair] for pair in (head.hidden, head.output))
    return lambda states, _: functional.linear(
        head.activation(functional.linear(states[:, 0].float(), *hidden)), *output
    )


def normalized(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, dim=1)


def dense(folder: Path, device: str) -> Step:
    file = folder / "model.safetensors"
    weights = load_file(file) if file.exists() else torch.load(folder / "pytorch_model.bin", "cpu")
    weights = {name: tensor.float().to(device) for name, tensor in weights.items()}
    named = json.loads((folder / "config.json").read_bytes())["activation_function"]
    activation = getattr(torch.nn, named.rpartition(".")[2])().to(device)
    return lambda vectors: activation(
        functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias"))
    )


def _pooled(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    if mode == "cls":
        return states[:, 0].float()
    if mode == "lasttoken":
        return states[torch.arange(len(states), device=states.device), mask.sum(1) - 1].float()
    if mode == "max":
        return states.masked_fill(mask[:, :, None] == 0, float("-inf")).amax(1).float()
    weights = mask.cumsum(1) * mask if mode == "weightedmean" else mask
    total = weights.sum(1, keepdim=True).clamp(min=1)
    sums = (states * weights[:, :, None].to(states.dtype)).sum(1, dtype=torch.float32)
    return sums / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
