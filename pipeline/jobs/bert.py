"""BERT's encoder in plain torch. Most small embedding models are BERTs, and importing transformers
takes longer than embedding a thousand texts."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

_USUAL = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_Pair = tuple[Tensor, Tensor]  # A weight and its bias.


def load_bert(folder: Path, config: dict[str, Any], device: str, dtype: Any) -> "Bert | None":
    """None for anything but a plain BERT in one safetensors file, which transformers must load."""
    file = folder / "model.safetensors"
    unusual = any(config.get(name, usual) != usual for name, usual in _USUAL.items())
    special = "auto_map" in config or "quantization_config" in config
    if config.get("model_type") != "bert" or unusual or special or not file.exists():
        return None
    weights = {name.removeprefix("bert."): each for name, each in load_file(file).items()}
    try:
        return Bert({name: each.to(device, dtype) for name, each in weights.items()}, config)
    except KeyError:
        return None


class Bert:
    """Called as transformers' BertModel is."""

    def __init__(self, weights: dict[str, Tensor], config: dict[str, Any]) -> None:
        def pair(*names: str) -> _Pair:
            weight, bias = (
                torch.cat([weights[f"{name}.{kind}"] for name in names])
                for kind in ("weight", "bias")
            )
            return weight, bias

        self.config = SimpleNamespace(pad_token_id=config.get("pad_token_id"))
        self._heads, self._epsilon = config["num_attention_heads"], config["layer_norm_eps"]
        self._words = weights["embeddings.word_embeddings.weight"]
        self._positions = weights["embeddings.position_embeddings.weight"]
        self._first_segment = weights["embeddings.token_type_embeddings.weight"][0]
        self._first_norm = pair("embeddings.LayerNorm")
        self._layers = [
            (
                pair(*(f"{layer}.attention.self.{name}" for name in ("query", "key", "value"))),
                pair(f"{layer}.attention.output.dense"),
                pair(f"{layer}.attention.output.LayerNorm"),
                pair(f"{layer}.intermediate.dense"),
                pair(f"{layer}.output.dense"),
                pair(f"{layer}.output.LayerNorm"),
            )
            for layer in (f"encoder.layer.{n}" for n in range(config["num_hidden_layers"]))
        ]

    def __call__(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor]:
        count, width = input_ids.shape
        states = functional.embedding(input_ids, self._words) + self._first_segment
        states = self._normed(states + self._positions[:width], self._first_norm)
        visible = attention_mask[:, None, None, :].bool()
        for projections, mixing, attention_norm, widening, narrowing, last_norm in self._layers:
            heads = functional.linear(states, *projections).view(count, width, 3, self._heads, -1)
            query, key, value = heads.permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(query, key, value, visible)
            mixed = functional.linear(attended.transpose(1, 2).reshape(states.shape), *mixing)
            states = self._normed(mixed.add_(states), attention_norm)
            wide = functional.gelu(functional.linear(states, *widening))
            states = self._normed(functional.linear(wide, *narrowing).add_(states), last_norm)
        return (states,)

    def _normed(self, states: Tensor, norm: _Pair) -> Tensor:
        return functional.layer_norm(states, states.shape[-1:], *norm, self._epsilon)
