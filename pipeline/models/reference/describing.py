"""Makes a model's card, by asking its reference and by trying what our own shortcuts assume."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy
import torch
from tokenizers import Tokenizer

from pipeline.models import probes
from pipeline.models.card import Card, Framing, HubModel
from pipeline.models.hub import read_json
from pipeline.models.outputs import MOST_FLOAT32_ERROR, relative_error
from pipeline.models.reference.loading import load_reference

_LONG_PROBE_TOKENS = 300
# Beyond a length that one of these sets, a model may compute in another way.
_TURNING_POINTS = (
    "sliding_window",
    "local_attention",
    "attention_chunk_size",
    "original_max_position_embeddings",
)
_IMAGE_SIZES = (96, 64), (61, 333), (500, 375), (7, 5)
_MOST_LEVELS_OFF = 0.1  # The most that a framed pixel may differ, on a scale of 0 to 255.


@torch.inference_mode()
def save_card(model: HubModel, folder: Path) -> None:
    card = Card()
    if model.takes_images:
        reference = load_reference(model, torch.float32)
        _describe_images(model, card, reference)
    else:
        reference = load_reference(model, "auto")
        _describe_texts(model, card, reference, folder)
    if reference.network is not None:
        config = reference.network.config
        saved = read_json(Path(config.name_or_path, "config.json"))
        card.is_saved_in_bfloat16 = "bfloat16" in (saved.get("dtype"), saved.get("torch_dtype"))
        if model.classifies:
            card.labels = [config.id2label[number] for number in range(config.num_labels)]
            card.problem_type = config.problem_type
        if getattr(config, "auto_map", None):
            card.warnings.append(
                f"The model {model.name!r} comes with code of its own, which is not run. Its "
                f"results are those of transformers' {type(reference.network).__name__}."
            )
    (folder / "card.json").write_bytes(msgspec.json.encode(card))


def _describe_texts(model: HubModel, card: Card, reference: Any, folder: Path) -> None:
    if hasattr(reference, "refuse_lacking_weights"):
        reference.refuse_lacking_weights(model)
    reference.rows(
        reference.features(probes.TEXTS[:1], "", False)
    )  # This raises if it has no rows.
    card.prompts, card.default_prompt = reference.prompts, reference.default_prompt
    card.most_tokens, card.long_probe_tokens = reference.most_tokens, _long_probe_tokens(reference)
    if (tokenizer := _own_tokenizer(reference)) is None:
        return
    tokenizer.save(str(folder / "tokenizer.json"))
    too_long = probes.long_text((reference.most_tokens or 2**14) + 1)
    card.takes_tokens = all(
        _gives_the_features(reference, tokenizer.encode(prompt + text).ids, text, prompt, is_query)
        for text in (*probes.TEXTS, " Tea \n", too_long)
        for prompt, is_query in (("", False), ("Query: ", True))
    )
    [length] = reference.lengths(["a"], "", False)
    card.added_tokens = 0 if card.takes_tokens else max(0, int(length) - len(tokenizer.encode("a")))


def _long_probe_tokens(reference: Any) -> int:
    most = reference.most_tokens or 2**14
    config = reference.network.config.get_text_config() if reference.network else None
    points = (getattr(config, name, None) for name in _TURNING_POINTS)
    beyond = [point + 16 for point in points if isinstance(point, int) and point < most]
    return min(most, max([_LONG_PROBE_TOKENS, *beyond]))


def _own_tokenizer(reference: Any) -> Any:
    """A copy of the tokenizer as the library has set it up, which may differ from its file."""
    theirs = reference.tokenizer
    if isinstance(theirs, Tokenizer):  # A static embedding reads no special tokens.
        tokenizer = Tokenizer.from_str(theirs.to_str())
        tokenizer.post_processor = None
        return tokenizer
    if not hasattr(theirs, "backend_tokenizer"):
        return None
    tokenizer = Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if reference.most_tokens:
        tokenizer.enable_truncation(reference.most_tokens, direction=theirs.truncation_side)
    return tokenizer


def _gives_the_features(
    reference: Any, tokens: list[int], text: str, prompt: str, is_query: bool
) -> bool:
    ids = torch.tensor([tokens], dtype=torch.int64)
    ours = reference.features_of(ids, torch.ones_like(ids))
    theirs = reference.features([text], prompt, is_query)
    return bool(ours.keys() == theirs.keys()) and all(
        numpy.array_equal(ours[name], theirs[name]) for name in ours
    )


def _describe_images(model: HubModel, card: Card, reference: Any) -> None:
    from pipeline.models.framing import framed, processed
    from pipeline.models.probe_images import probe_images
    from pipeline.models.reference.images import load_processor

    processor, busiest = load_processor(model), probe_images()[-1]
    images = [busiest.resize(size) for size in _IMAGE_SIZES]
    features = [processed(processor, image) for image in images]
    first = {name: torch.from_numpy(each) for name, each in features[0].items()}
    once, again = (reference.rows(first).numpy() for _ in range(2))
    if MOST_FLOAT32_ERROR < relative_error(once, again) < numpy.inf:
        raise model.refusal("it gives the same image different results. Choose another model.")
    shapes = {each["pixel_values"].shape for each in features}
    if first.keys() != {"pixel_values"} or len(shapes) > 1 or min(shapes)[:-2] != (1, 3):
        return

    def levels_off(framing: Framing) -> Iterator[float]:
        for image, each in zip(images, features, strict=True):
            levels = (each["pixel_values"][0].transpose(1, 2, 0) - framing.shift) / framing.scale
            yield numpy.abs(framed(framing, image) - levels).max()

    for framing in _likely_framings(processor):
        if max(levels_off(framing)) <= _MOST_LEVELS_OFF:
            card.framing = framing
            return


def _likely_framings(processor: Any) -> Iterator[Framing]:
    from PIL import Image

    from pipeline.models.framing import processed

    # If the processor scales pixels linearly, a black and a white image give its scale and shift.
    black, white = (
        processed(processor, Image.new("RGB", (64, 64), colour))["pixel_values"][0]
        for colour in ("black", "white")
    )
    _, height, width = black.shape
    shift, brightest = (each[:, height // 2, width // 2] for each in (black, white))
    size = dict(getattr(processor, "size", None) or {})
    sizes: list[tuple[int, int] | int] = [(width, height)]
    if size.get("width") and size.get("height"):
        sizes.append((size["width"], size["height"]))
    if short := size.get("shortest_edge"):
        sizes += [short, int(short / (getattr(processor, "crop_pct", None) or 1))]
    resample = int(getattr(processor, "resample", Image.Resampling.BICUBIC))
    scale = ((brightest - shift) / 255).tolist()
    for resized in sizes:
        least = (resized, resized) if isinstance(resized, int) else resized
        if least[0] >= width and least[1] >= height:
            yield Framing((width, height), resized, resample, scale, shift.tolist())
