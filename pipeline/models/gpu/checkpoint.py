"""Reads the weights of BERT and its relatives, which differ in little but their names."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

Pair = tuple[Tensor, Tensor]  # A weight and its bias.


class Layer(NamedTuple):
    matrices: list[Pair]  # Query, key and value as one; then mixing, widening and narrowing.
    norms: list[Pair]


class Head(NamedTuple):
    """A classifier of the first token's state."""

    hidden: Pair
    activation: Callable[[Tensor], Tensor]
    output: Pair


class Checkpoint(NamedTuple):
    words: Tensor
    positions: Tensor
    first_norm: Pair
    layers: list[Layer]
    heads: int
    epsilon: float
    pad: int | None  # Where set, positions count on from this token's id, and skip that token.
    attention_bias: Tensor | None  # For each head and distance, from the most negative.
    classifier: Head | None


class _Family(NamedTuple):
    prefix: str
    layer: str = "encoder.layer"
    projections: str = "attention.self.query attention.self.key attention.self.value"
    matrices: str = "attention.output.dense intermediate.dense output.dense"
    norms: str = "attention.output.LayerNorm output.LayerNorm"
    classifier: str = "classifier.dense classifier.out_proj"
    activation: Callable[[Tensor], Tensor] = torch.tanh


_FAMILIES = {
    "bert": _Family("bert.", classifier="pooler.dense classifier"),
    "roberta": _Family("roberta."),
    "xlm-roberta": _Family("roberta."),
    "mpnet": _Family(
        "mpnet.",
        projections="attention.attn.q attention.attn.k attention.attn.v",
        matrices="attention.attn.o intermediate.dense output.dense",
        norms="attention.LayerNorm output.LayerNorm",
    ),
    "distilbert": _Family(
        "distilbert.",
        layer="transformer.layer",
        projections="attention.q_lin attention.k_lin attention.v_lin",
        matrices="attention.out_lin ffn.lin1 ffn.lin2",
        norms="sa_layer_norm output_layer_norm",
        classifier="pre_classifier classifier",
        activation=torch.relu,
    ),
}
_USUAL = {
    "hidden_act": "gelu",
    "activation": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "is_causal": False,
    "auto_map": None,
    "quantization_config": None,
}


def read_checkpoint(folder: Path, config: dict[str, Any]) -> Checkpoint | None:
    """None for any other model, and for weights in another form: transformers must load those."""
    file, family = folder / "model.safetensors", _FAMILIES.get(config.get("model_type", ""))
    unusual = any(config.get(name, usual) != usual for name, usual in _USUAL.items())
    if family is None or unusual or not file.exists():
        return None
    weights = {name.removeprefix(family.prefix): each for name, each in load_file(file).items()}
    try:
        return _checkpoint(weights, config, family)
    except KeyError:
        return None


def _checkpoint(weights: dict[str, Tensor], config: dict[str, Any], family: _Family) -> Checkpoint:
    def pairs(names: str, within: str = "") -> list[Pair]:
        return [
            (weights[f"{within}{name}.weight"].float(), weights[f"{within}{name}.bias"].float())
            for name in names.split()
        ]

    def layer(within: str) -> Layer:
        weight, bias = map(torch.cat, zip(*pairs(family.projections, within), strict=True))
        return Layer([(weight, bias), *pairs(family.matrices, within)], pairs(family.norms, within))

    kind = config["model_type"]
    if kind == "distilbert":
        depth, heads, epsilon = config["n_layers"], config["n_heads"], 1e-12
    else:
        depth, heads = config["num_hidden_layers"], config["num_attention_heads"]
        epsilon = config["layer_norm_eps"]
    positions = weights["embeddings.position_embeddings.weight"].float()
    pad = bias = classifier = None
    if kind == "mpnet":
        pad, bias = 1, _by_distance(weights["encoder.relative_attention_bias.weight"], positions)
    elif kind != "distilbert":  # Every token is in the first segment.
        positions = positions + weights["embeddings.token_type_embeddings.weight"][0]
        pad = None if kind == "bert" else config["pad_token_id"]
    if all(f"{name}.weight" in weights for name in family.classifier.split()):
        hidden, output = pairs(family.classifier)
        classifier = Head(hidden, family.activation, output)
    return Checkpoint(
        weights["embeddings.word_embeddings.weight"],
        positions,
        pairs("embeddings.LayerNorm")[0],
        [layer(f"{family.layer}.{number}.") for number in range(depth)],
        heads,
        epsilon,
        pad,
        bias,
        classifier,
    )


def _by_distance(buckets: Tensor, positions: Tensor) -> Tensor:
    """MPNet has 16 buckets each way: 8 exact distances, then 8 ever wider ones up to 128."""
    distances = torch.arange(-len(positions), len(positions) + 1)
    sizes = distances.abs()
    far = 8 + (torch.log(sizes.clamp(min=8) / 8) / math.log(128 / 8) * 8).long()
    return buckets[16 * (distances > 0) + torch.where(sizes < 8, sizes, far.clamp(max=15))].T
