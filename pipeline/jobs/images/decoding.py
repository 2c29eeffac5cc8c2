"""From a file or its bytes to an upright RGB image."""

import functools
import importlib.util
import io
import re
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pipeline.core.errors import BadRecord, describe
from pipeline.documents import formats

# Pillow knows many more, by their content and whatever the name. For EPS it runs Ghostscript.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"
_MOST_PIXELS = 89_000_000  # Where Pillow suspects a bomb. Decoded, they take 356 MB.


def decoded(source: Path | bytes) -> Image.Image:
    """The first frame, as a viewer shows it on white."""
    name = "The image" if isinstance(source, bytes) else f"The image {source}"
    if isinstance(source, Path) and not source.is_file():  # A pipe would never end.
        raise BadRecord(f"There is no file {source}. A name is relative to the input's folder.")
    # A camera's raw photo may pass for a TIFF, of which only a thumbnail would be read.
    if isinstance(source, Path) and (what := formats.by_ending(source.suffix[1:].lower())):
        raise BadRecord(f"{name} cannot be read. It is {what}")
    try:
        with Image.open(
            io.BytesIO(source) if isinstance(source, bytes) else source, formats=_readable()
        ) as image:
            if image.width * image.height > _MOST_PIXELS:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(image, in_place=True)
            return _in_rgb(image)
    except Image.DecompressionBombError:
        raise BadRecord(
            f"{name} has over {_MOST_PIXELS:,} pixels, as a decompression bomb does. If it is a "
            "real picture, scale it down."
        ) from None
    except UnidentifiedImageError:
        raise BadRecord(f"{name} {_why_unreadable(source)}") from None
    except (OSError, SyntaxError, ValueError) as error:
        # Pillow may quote the file's bytes, and the file may be no image but someone's secret.
        cause = re.sub(r"""b(['"]).*\1""", "its content", describe(error))
        raise BadRecord(f"{name} cannot be read whole: {cause}") from None


@functools.cache
def _readable() -> tuple[str, ...]:
    """HEIC's decoder has a licence and patents of its own, so users install it themselves."""
    if importlib.util.find_spec("pillow_heif") is None:
        return _FORMATS
    importlib.import_module("pillow_heif").register_heif_opener()
    return *_FORMATS, "HEIF"


def _why_unreadable(source: Path | bytes) -> str:
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as stream:
        start = stream.read(formats.SIGNATURE_BYTES)
    if not start:
        return "is empty, as it is when a cloud drive has not downloaded it."
    if what := formats.by_content(start):
        return f"cannot be read. It is {what}"
    return f"is damaged, or in none of these formats: {', '.join(_readable())}."


def leave_size_warnings_to_us() -> None:
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """Pillow would clip at 255, which leaves a 16-bit image white."""
    levels = np.asarray(grey)
    white = 1 if grey.mode == "F" else 65535
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"its grey levels are not all between 0 and {white}")
    scaled = np.rint(levels * np.float32(255 / white)).astype(np.uint8)
    scaled[levels == grey.info.get("transparency", -1)] = 255
    return Image.fromarray(scaled)
