"""Chooses the network for an image model, and feeds it batches of bytes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from pipeline.core.errors import CannotFinish
from pipeline.jobs.base import importing_for_good
from pipeline.jobs.images.framing import Framing
from pipeline.jobs.images.probes import probe_images
from pipeline.jobs.images.resnet import ResNet
from pipeline.jobs.images.vit import Transformer
from pipeline.jobs.networks.choice import Network, Recipe, load_network, quicker_route
from pipeline.jobs.networks.linears import Linear, Prepacked
from pipeline.records.stacking import stack

Body = Callable[[Tensor], Tensor]  # From normalised pixels, with the colours last, to float32 rows.

_MOST_ON_A_CPU = 8  # Enough to spread the cost of reading the weights. More would only take memory.
_USUAL = {
    "use_swiglu_ffn": False,
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
    "pooler_act": "tanh",
    "auto_map": None,
    "quantization_config": None,
}


class Model(NamedTuple):
    name: str
    folder: Path
    config: dict[str, Any]
    framing: Framing
    classifies: bool


def load_image_network(
    model: Model, device: str, precision: str, loss: Callable[[Tensor, Tensor], float]
) -> tuple[str, Callable[[list[Any]], Tensor]]:
    """The name of its arithmetic, and the function from items to their rows."""
    images = probe_images() if precision == "fastest" else [Image.radial_gradient("L")]
    probes: list[Any] = [{"pixels": model.framing.frame(each.convert("RGB"))} for each in images]

    def network(dtype: torch.dtype) -> Network:
        own = partial(_own_body, model, probes[0]["pixels"].shape, device, dtype)
        try:
            plain = _Feeder(own(fused=False), model.framing, device)
        except KeyError:
            return _Feeder(_library_body(model, device, dtype), model.framing, device)
        if device != "cpu" or not Prepacked.supports(dtype):
            return plain
        return quicker_route(
            plain, dtype, lambda: (_Feeder(own(fused=True), model.framing, device), [probes[:1]])
        )

    return load_network(Recipe(network, device, 0, probes, loss), precision)


class _Feeder:
    def __init__(self, body: Body, framing: Framing, device: str) -> None:
        self._body, self._device = body, device
        self._scale, self._shift = torch.tensor([framing.scale, framing.shift]).to(device)

    @torch.inference_mode()
    def __call__(self, items: list[Any]) -> Tensor:
        pixels = stack(items, "pixels", device=self._device)
        pieces = pixels.chunk(-(-len(items) // _MOST_ON_A_CPU) if self._device == "cpu" else 1)
        return torch.cat([self._body(self._shift.addcmul(each, self._scale)) for each in pieces])


def _own_body(
    model: Model, shape: tuple[int, ...], device: str, dtype: torch.dtype, fused: bool
) -> Body:
    """Raises KeyError for a model that transformers must run."""
    config, file = model.config, model.folder / "model.safetensors"
    kind = config["model_type"]
    usual = _USUAL | {"hidden_act": {"vit": "gelu", "dinov2": "gelu", "resnet": "relu"}[kind]}
    unusual = any(config.get(name, value) != value for name, value in usual.items())
    # DINOv2's classifier reads every token's last state.
    if unusual or not file.exists() or (kind == "dinov2" and model.classifies):
        raise KeyError(kind)
    weights = {
        name.removeprefix(f"{kind}."): each.to(device, torch.float32)
        for name, each in load_file(file).items()
    }
    trunk: Body
    if kind == "resnet":
        trunk, head = ResNet(weights, config, dtype, fused), "classifier.1"
    else:
        trunk, head = Transformer(weights, config, shape, dtype, fused), "classifier"
    if model.classifies:
        classifier = Linear(weights[f"{head}.weight"], weights[f"{head}.bias"])
        return lambda pixels: classifier(trunk(pixels))
    if "pooler.dense.weight" in weights:
        pooler = Linear(weights["pooler.dense.weight"], weights["pooler.dense.bias"])
        return lambda pixels: pooler(trunk(pixels)).tanh_()
    return trunk


def _library_body(model: Model, device: str, dtype: torch.dtype) -> Body:
    with importing_for_good():
        from pipeline.jobs.networks.library import pretrained

    kind = "AutoModelForImageClassification" if model.classifies else "AutoModel"
    network, missing = pretrained(kind, model.folder, device, dtype)
    if needed := [name for name in missing if not name.startswith("pooler.")]:
        wanted = "an image-classification" if model.classifies else "another"
        raise CannotFinish(
            f"The model {model.name!r} lacks weights ({needed[0]} is missing), so its results "
            f"would be random. Choose {wanted} model."
        )
    # Models of both images and text, such as CLIP, have a method for each.
    forward = network if model.classifies else getattr(network, "get_image_features", network)

    def body(pixels: Tensor) -> Tensor:
        output = forward(pixel_values=pixels.permute(0, 3, 1, 2).to(dtype))
        if model.classifies or isinstance(output, Tensor):
            rows = getattr(output, "logits", output)
        elif missing or (rows := getattr(output, "pooler_output", None)) is None:
            states = output.last_hidden_state
            rows = states[:, 0] if states.ndim == 3 else states.mean((2, 3))
        flat: Tensor = rows.flatten(1).float()
        return flat

    return body
