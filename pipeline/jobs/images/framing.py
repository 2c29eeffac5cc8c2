"""Resizes and crops an image as the model's processor does, but leaves its pixels as bytes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

Pixels = np.ndarray[Any, np.dtype[np.uint8]]  # Height, width, and red, green and blue.
Size = tuple[int, int]  # Width and height.

_STEPS = "do_resize", "do_rescale", "do_normalize"
_MOST_ELONGATED = 200  # A processor enlarges the short side, and the long one with it.


class Framing(NamedTuple):
    """The network takes `frame(image) * scale + shift`."""

    frame: Callable[[Image.Image], Pixels]
    scale: list[float]
    shift: list[float]


def framing_for(folder: Path, processor: dict[str, Any], model_type: str) -> Framing:
    """`processor` is preprocessor_config.json. Importing transformers would cost each process of
    the pool seconds and 400 MB, so the usual kinds are done here."""
    try:
        frame = _usual_frame(processor, model_type)
        mean, spread = np.full(3, processor["image_mean"]), np.full(3, processor["image_std"])
    except (KeyError, TypeError):
        frame = None
    if frame is None:
        return _from_library(folder)
    scale = processor.get("rescale_factor", 1 / 255) / spread
    return Framing(frame, scale.tolist(), (-mean / spread).tolist())


def _usual_frame(
    processor: dict[str, Any], model_type: str
) -> Callable[[Image.Image], Pixels] | None:
    named = processor.get("image_processor_type") or processor.get("feature_extractor_type")
    kind = (named or model_type).lower().removesuffix("fast")
    kind = kind.removesuffix("imageprocessor").removesuffix("featureextractor")
    if not all(processor.get(step, True) for step in _STEPS) or processor.get("do_pad"):
        return None
    size, resample = processor["size"], processor.get("resample", 2 if kind == "vit" else 3)
    crops = processor.get("do_center_crop", kind in ("bit", "clip"))
    if kind == "vit" and not crops:
        return partial(_framed, resample, _size(size), None)
    if not isinstance(size, int) and size.keys() != {"shortest_edge"}:
        return None
    short = size if isinstance(size, int) else size["shortest_edge"]
    if kind == "convnext" and not crops:
        enlarged = int(short / processor.get("crop_pct", 0.875)) if short < 384 else None
        return partial(_framed, resample, (short, short), enlarged)
    if kind in ("bit", "clip") and crops and max(crop := _size(processor["crop_size"])) <= short:
        return partial(_framed, resample, crop, short)
    return None


def _size(given: Any) -> Size:
    return (given, given) if isinstance(given, int) else (given["width"], given["height"])


def _framed(resample: int, size: Size, short_side: int | None, image: Image.Image) -> Pixels:
    """The middle of the image at that short side, or else all of it. What is cut off is never
    resized."""
    box = None
    if short_side:
        full = [int(short_side * side / min(image.size)) for side in image.size]
        left, top = (full[0] - size[0]) // 2, (full[1] - size[1]) // 2
        across, down = image.width / full[0], image.height / full[1]
        right, bottom = (left + size[0]) * across, (top + size[1]) * down
        box = left * across, top * down, min(right, image.width), min(bottom, image.height)
    return np.asarray(image.resize(size, resample, box))


def _from_library(folder: Path) -> Framing:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(folder)

    def processed(image: Image.Image, **steps: bool) -> Any:
        return np.asarray(processor(image, **steps)["pixel_values"][0]).transpose(1, 2, 0)

    def frame(image: Image.Image) -> Pixels:
        if max(image.size) > _MOST_ELONGATED * min(image.size):
            raise ValueError(f"The image is too narrow for this model, at {image.size} pixels.")
        return np.ascontiguousarray(processed(image, do_rescale=False, do_normalize=False), "B")

    # The rest of its work is linear, so black and white tell all of it.
    black, white = (processed(Image.new("RGB", (64, 64), each)) for each in ("black", "white"))
    if processed(Image.new("RGB", (96, 32))).shape != black.shape:
        raise ValueError("its processor does not give all images one size")
    middle = len(black) // 2, black.shape[1] // 2
    return Framing(frame, ((white - black)[middle] / 255).tolist(), black[middle].tolist())
