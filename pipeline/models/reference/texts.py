"""The references for texts."""

import threading
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from torch import Tensor

from pipeline.models.card import Array, HubModel
from pipeline.models.hub import read_json
from pipeline.models.plain import PlainSettings
from pipeline.models.pooling import pooled
from pipeline.models.reference.pretrained import loading, pretrained

Features = dict[str, Any]

_NO_LIMIT = 2**30  # A tokenizer that has no limit gives a huge number as its limit.


class TextReference(torch.nn.Module):
    """`rows(features(texts))` is what the library computes.

    Calling the module computes the same from padded tokens, provided that `features_of` can make
    the same features from them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.network: Any = None  # The transformers model in it, if there is one.
        self.tokenizer: Any = None  # As transformers or tokenizers has it.
        self.most_tokens: int | None = None
        self.prompts: dict[str, str] = {}
        self.default_prompt = ""
        self._pad_token, self._has_token_types = 0, False
        self._tokenizing = threading.Lock()  # A call changes the tokenizer's settings.

    def features(self, texts: list[str], prompt: str, is_query: bool) -> Features:
        with self._tokenizing:
            prompted = [prompt + text for text in texts]
            return dict(
                self.tokenizer(prompted, padding=True, truncation=True, return_tensors="pt")
            )

    def lengths(self, texts: list[str], prompt: str, is_query: bool) -> Array:
        mask = self.features(texts, prompt, is_query).get("attention_mask")
        return numpy.ones(len(texts), int) if mask is None else mask.sum(1).numpy()

    def features_of(self, ids: Tensor, mask: Tensor) -> Features:
        features = {"input_ids": ids + (1 - mask) * self._pad_token, "attention_mask": mask}
        if self._has_token_types:
            features["token_type_ids"] = torch.zeros_like(ids)
        return features

    def rows(self, features: Features) -> Tensor:
        raise NotImplementedError

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.rows(self.features_of(ids, mask))

    def _adopt(self, network: Any, tokenizer: Any, is_limit_set: bool = False) -> None:
        """Take a transformers model with its tokenizer, and cut texts to what it can read."""
        self.network, self.tokenizer = network, tokenizer
        limits = [tokenizer.model_max_length]
        if not is_limit_set:
            limits.append(getattr(network.config.get_text_config(), "max_position_embeddings", 0))
        for name, table in network.named_modules():
            # RoBERTa's positions start after its padding's, so it reads fewer than it says.
            if name.endswith("position_embeddings") and getattr(table, "padding_idx", None):
                limits.append(len(table.weight) - table.padding_idx - 1)
        self.most_tokens = min((x for x in limits if x and 0 < x < _NO_LIMIT), default=None)
        tokenizer.model_max_length = self.most_tokens or tokenizer.model_max_length
        # A text's result must be what it gets alone, and padding on the left shifts its positions.
        tokenizer.padding_side = "right"
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        self._pad_token = tokenizer.pad_token_id
        self._has_token_types = "token_type_ids" in tokenizer("a")


def _tokenizer_of(model: HubModel, **settings: Any) -> Any:
    with loading(model):
        return transformers.AutoTokenizer.from_pretrained(
            model.folder, trust_remote_code=False, **settings
        )


class Classifier(TextReference):
    def __init__(self, model: HubModel, dtype: torch.dtype | str) -> None:
        super().__init__()
        network, _ = pretrained(model, transformers.AutoModelForSequenceClassification, dtype)
        self._adopt(network, _tokenizer_of(model))
        # A decoder reads the last token that is not padding, and refuses batches with no pad token.
        config = network.config.get_text_config()
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = -1
        elif config.pad_token_id >= 0:
            self._pad_token = config.pad_token_id

    def rows(self, features: Features) -> Tensor:
        logits: Tensor = self.network(**features).logits
        return logits.float()


class PlainEmbedder(TextReference):
    def __init__(self, model: HubModel, dtype: torch.dtype | str, settings: PlainSettings) -> None:
        super().__init__()
        self._settings = settings
        limit = {"model_max_length": settings.most_tokens} if settings.most_tokens else {}
        network, _ = pretrained(model, transformers.AutoModel, dtype)
        self._adopt(network, _tokenizer_of(model, **limit), bool(limit))
        if (model.folder / "modules.json").exists():
            config = read_json(model.folder / "config_sentence_transformers.json")
            self.prompts = {name: text or "" for name, text in config.get("prompts", {}).items()}
            self.default_prompt = self.prompts.get(config.get("default_prompt_name"), "")

    def rows(self, features: Features) -> Tensor:
        states = self.network(**features).last_hidden_state
        return pooled(self._settings, states, features["attention_mask"])


class SentenceEmbedder(TextReference):
    def __init__(self, model: HubModel, dtype: torch.dtype | str) -> None:
        super().__init__()
        import sentence_transformers

        with loading(model):
            self._whole = whole = sentence_transformers.SentenceTransformer(
                str(model.folder),
                device="cpu",
                local_files_only=True,
                trust_remote_code=False,
                model_kwargs={"dtype": dtype},
            )
        self.prompts = {name: text or "" for name, text in whole.prompts.items()}
        self.default_prompt = self.prompts.get(whole.default_prompt_name or "", "")
        first: Any = whole[0]
        self._is_static = type(first).__name__ == "StaticEmbedding"
        self._pools_prompts = all(getattr(x, "include_prompt", True) for x in whole.modules())
        if type(first).__name__ == "Transformer" and first.tokenizer is not None:
            limit_before = first.tokenizer.model_max_length
            self._adopt(first.model, first.tokenizer, is_limit_set=limit_before < _NO_LIMIT)
            if first.transformer_task != "feature-extraction":  # It reads the last position.
                first.tokenizer.padding_side = "left"
        elif self._is_static:
            self.tokenizer = first.tokenizer
            whole.float()

    def refuse_lacking_weights(self, model: HubModel) -> None:
        """sentence-transformers fills missing weights in at random, without saying so."""
        if self.network is None or (model.folder / "adapter_config.json").exists():
            return
        modules = read_json(model.folder / "modules.json")
        folder = Path(model.folder, modules[0]["path"] if modules else "")
        kind, config = type(self.network), self.network.config
        _, lacks_pooler = pretrained(model, kind, "auto", folder, config=config)
        if lacks_pooler and "pooler_output" in str(self._whole[0].modality_config):
            raise model.refusal("it lacks its pooler's weights, so its vectors would be random.")

    def features(self, texts: list[str], prompt: str, is_query: bool) -> Features:
        role: dict[str, Any] = {"task": "query"} if is_query else {}
        with self._tokenizing:
            features = dict(self._whole.preprocess(texts, prompt=prompt or None, **role))
        if self._pools_prompts:
            features.pop("prompt_length", None)
        return features

    def features_of(self, ids: Tensor, mask: Tensor) -> Features:
        if self._is_static:
            lengths = mask.sum(1)
            return {"input_ids": ids[mask > 0], "offsets": lengths.cumsum(0) - lengths}
        return super().features_of(ids, mask) | {"modality": "text"}

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        if not self._is_static:
            return super().forward(ids, mask)
        # OpenVINO fails if the last text has no tokens, so one that has some is added.
        ids, mask = torch.cat([ids, ids[:1]]), torch.cat([mask, torch.ones_like(mask[:1])])
        return super().forward(ids, mask)[:-1]

    def rows(self, features: Features) -> Tensor:
        outputs = self._whole(features)
        if "sentence_embedding" not in outputs:
            raise ValueError("it has no Pooling module, so it gives no single vector for a text.")
        vectors: Tensor = outputs["sentence_embedding"][:, : self._whole.truncate_dim]
        return vectors.float()
