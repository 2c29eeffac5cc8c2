"""The images on which a fast path is checked: smooth, busy and plain ones."""

import numpy as np
from PIL import Image, ImageDraw

_SIDE = 256


def probe_images() -> list[Image.Image]:
    chance = np.random.default_rng(0)
    return [
        Image.radial_gradient("L").convert("RGB"),
        *(_clouds(chance, cells) for cells in (3, 24)),
        *(_shapes(chance, count) for count in (2, 20, 400)),
    ]


def _clouds(chance: np.random.Generator, cells: int) -> Image.Image:
    coarse = Image.fromarray(chance.integers(256, size=(cells, cells, 3), dtype=np.uint8))
    return coarse.resize((_SIDE, _SIDE))


def _shapes(chance: np.random.Generator, count: int) -> Image.Image:
    """Ever smaller shapes that hide each other, as the things in a photograph do."""
    image = _clouds(chance, 2)
    draw = ImageDraw.Draw(image)
    for number in range(count):
        x, y = chance.integers(_SIDE, size=2).tolist()
        radius = 80 / (1 + number) ** 0.5
        shape = draw.ellipse if number % 3 else draw.rectangle
        colour = tuple(chance.integers(256, size=3).tolist())
        shape((x - radius, y - radius, x + radius, y + radius), colour)
    return image
