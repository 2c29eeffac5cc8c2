"""Turns images into a network's inputs.

The inputs are usually uint8 arrays of one size. These take a quarter of the room that floats would,
and making them needs no import of transformers. If the model's processor does more than resize and
crop, the inputs are the processor's own output.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
from PIL import Image

from pipeline.core.errors import BadRecord
from pipeline.models.card import Array, Framing, HubModel

# A processor enlarges an image's short side, and the long one with it. These limit their ratio.
_MOST_RESIZED_WHOLE, _MOST_ELONGATED = 20, 200


def image_inputs(model: HubModel) -> Callable[[Image.Image], Any]:
    if model.card.framing:
        return partial(framed, model.card.framing)
    from pipeline.models.reference.images import load_processor

    return partial(processed, load_processor(model))


def framed(framing: Framing, image: Image.Image) -> Array:
    """The resized and cropped pixels, as an array of height by width by red, green and blue."""
    size, resized = framing.size, framing.resized
    if isinstance(resized, int):
        width, height = (int(resized * side / min(image.size)) for side in image.size)
    else:
        width, height = resized
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    if max(image.size) <= _MOST_RESIZED_WHOLE * min(image.size):
        whole = image.resize((width, height), framing.resample)
        return numpy.asarray(whole.crop((left, top, left + size[0], top + size[1])))
    # Resizing only what is kept rounds a little differently, but bounds the memory.
    across, down = image.width / width, image.height / height
    right, bottom = (left + size[0]) * across, (top + size[1]) * down
    box = left * across, top * down, min(right, image.width), min(bottom, image.height)
    return numpy.asarray(image.resize(size, framing.resample, box))


def processed(processor: Any, image: Image.Image) -> dict[str, Array]:
    if max(image.size) > _MOST_ELONGATED * min(image.size):
        raise BadRecord(f"The image is too narrow for this model, at {image.size} pixels.")
    features = processor(image, return_tensors="pt")
    return {name: each.numpy() for name, each in features.items() if hasattr(each, "numpy")}
