"""The reference for images."""

from typing import Any

import torch
import transformers
from torch import Tensor

from pipeline.models.card import Framing, HubModel
from pipeline.models.hub import read_json
from pipeline.models.reference.pretrained import loading, pretrained


def load_processor(model: HubModel) -> Any:
    files = "preprocessor_config.json", "processor_config.json"
    is_of_timm = "pretrained_cfg" in read_json(model.folder / "config.json")
    if not is_of_timm and not any((model.folder / file).exists() for file in files):
        raise model.refusal(f"it has no {files[0]}. Choose a transformers model for images.")
    with loading(model):
        # The slow processor uses Pillow, so results are the same with or without torchvision.
        return transformers.AutoImageProcessor.from_pretrained(
            model.folder, use_fast=False, trust_remote_code=False
        )


class ImageReference(torch.nn.Module):
    def __init__(self, model: HubModel, dtype: torch.dtype | str) -> None:
        super().__init__()
        config = read_json(model.folder / "config.json")
        [saved_as, *_] = config.get("architectures") or [""]
        kind: Any = transformers.AutoModel
        if model.classifies:
            kind = transformers.AutoModelForImageClassification
        elif saved_as.endswith("VisionModelWithProjection"):
            kind = getattr(transformers, saved_as)
        # A masked autoencoder would hide most of each image, at random.
        whole_image: Any = {"mask_ratio": 0.0} if config.get("model_type") == "vit_mae" else {}
        self.network, self._lacks_pooler = pretrained(model, kind, dtype, **whole_image)
        self._classifies = model.classifies

    def use_framing(self, framing: Framing) -> None:
        self.register_buffer("scale", torch.tensor(framing.scale))
        self.register_buffer("shift", torch.tensor(framing.shift))

    def forward(self, pixels: Tensor) -> Tensor:
        values = pixels.float() * self.get_buffer("scale") + self.get_buffer("shift")
        return self.rows({"pixel_values": values.permute(0, 3, 1, 2)})

    def rows(self, features: dict[str, Any]) -> Tensor:
        network = self.network
        features = features | {"pixel_values": features["pixel_values"].to(network.dtype)}
        if self._classifies:
            logits: Tensor = network(**features).logits
            return logits.float()
        # Models of both images and text, such as CLIP, have a method for each.
        output = getattr(network, "get_image_features", network)(**features)
        return self._vectors(output).flatten(1).float()

    def _vectors(self, output: Any) -> Tensor:
        if isinstance(output, Tensor):
            return output
        vectors: Tensor | None = getattr(output, "image_embeds", None)
        if vectors is None and not self._lacks_pooler:
            vectors = getattr(output, "pooler_output", None)
        if vectors is not None:
            return vectors
        states: Tensor = output.last_hidden_state
        return states[:, 0] if states.ndim == 3 else states.mean((2, 3))
