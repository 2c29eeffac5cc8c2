"""The `embed` job: sentence-transformers' vectors, without the cost of importing it."""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.core.errors import CannotFinish
from pipeline.jobs.text import TextJob, importing_for_good

_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Embed(TextJob):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"

    def load_model(self, device: str) -> None:
        self._load_network(device)
        self._pooling = ["mean"]
        self._finishes: list[Callable[[Any], Any]] = []
        for kind, folder in self._modules[1:]:
            if kind == "Pooling":
                self._pooling = self._pooling_modes(_config(folder))
            elif kind == "Normalize":
                self._finishes.append(_normalized)
            elif kind == "Dense":
                self._finishes.append(_dense(folder, device))
            else:
                raise self._unsupported(f"a {kind} module")

    def infer(self, items: list[Any]) -> list[Any]:
        vectors = self._vectors(*self._padded(items))
        return [
            {**item["fields"], "embedding": vector}
            for item, vector in zip(items, vectors, strict=True)
        ]

    def _load_network(self, device: str) -> None:
        with importing_for_good():
            from pipeline.jobs.bert import load_bert

        config = self._json("config.json")
        if bert := load_bert(self._network_files, config, device, self._dtype(device)):
            self._device, self._network = device, bert
            return
        has_decoder = config.get("model_type") in ("t5", "mt5")
        missing = self._load("AutoModelForTextEncoding" if has_decoder else "AutoModel", device)
        if needed := [name for name in missing if not name.startswith("pooler.")]:
            raise CannotFinish(
                f"The model {self.model!r} lacks weights ({min(needed)} is missing), so its "
                "vectors would be random. Choose a sentence-transformers model."
            )

    def _vectors(self, ids: Any, mask: Any) -> Any:
        import torch

        states = self._network(input_ids=ids, attention_mask=mask)[0]
        vectors = torch.cat([_pooled(mode, states, mask) for mode in self._pooling], dim=1)
        for finish in self._finishes:
            vectors = finish(vectors)
        return vectors

    @cached_property
    def _modules(self) -> list[tuple[str, Path]]:
        file = self._files / "modules.json"
        listed = json.loads(file.read_bytes()) if file.exists() else []
        modules = [(each["type"].rpartition(".")[2], self._files / each["path"]) for each in listed]
        if modules and modules[0][0] != "Transformer":
            raise self._unsupported(f"a {modules[0][0]} module")
        return modules

    @property
    def _network_files(self) -> Path:
        return self._modules[0][1] if self._modules else self._files

    @cached_property
    def _prompt(self) -> str:
        config = self._json("config_sentence_transformers.json")
        return str(config.get("prompts", {}).get(config.get("default_prompt_name"), ""))

    @cached_property
    def _settings(self) -> Any:
        return self._json("sentence_bert_config.json")

    def _is_whole(self, folder: Path) -> bool:
        # Without these, a model that plain transformers cached would be pooled the wrong way.
        needed = ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json")
        return super()._is_whole(folder) and all((folder / name).exists() for name in needed)

    def _most_tokens(self) -> int:
        return int(self._settings.get("max_seq_length") or super()._most_tokens())

    def _text_of(self, record: dict[str, Any]) -> str:
        text = self._prompt + super()._text_of(record)
        return text.lower() if self._settings.get("do_lower_case") else text

    def _pooling_modes(self, config: dict[str, Any]) -> list[str]:
        if self._prompt and not config.get("include_prompt", True):
            raise self._unsupported("a prompt that is left out of the pooling")
        named = config.get("pooling_mode")
        flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
        return [named] if isinstance(named, str) else named or flagged

    def _unsupported(self, what: str) -> CannotFinish:
        return CannotFinish(
            f"The model {self.model!r} uses {what}, which the embed job cannot run. "
            "Write a job that calls sentence-transformers in infer."
        )


def _config(folder: Path) -> Any:
    return json.loads((folder / "config.json").read_bytes())


def _pooled(mode: str, states: Any, mask: Any) -> Any:
    import torch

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


def _normalized(vectors: Any) -> Any:
    import torch

    return torch.nn.functional.normalize(vectors, dim=1)


def _dense(folder: Path, device: str) -> Callable[[Any], Any]:
    import torch
    from safetensors.torch import load_file

    file = folder / "model.safetensors"
    weights = load_file(file) if file.exists() else torch.load(folder / "pytorch_model.bin", "cpu")
    weights = {name: tensor.float().to(device) for name, tensor in weights.items()}
    activation = getattr(torch.nn, _config(folder)["activation_function"].rpartition(".")[2])()
    return lambda vectors: activation(
        torch.nn.functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias"))
    )
