"""Runs as much of an encoder in 8-bit integers as its results allow."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy
import torch
from torch import Tensor

from pipeline.jobs.networks.attention import by_length
from pipeline.jobs.networks.encoder import Encoder
from pipeline.jobs.networks.linears import Int8, Linear, Prepacked

# Rounding errors average out over a text's tokens. In a shorter text they are several times as
# large, so it stays in float32.
_FEWEST_TOKENS = 12


class _Watched(Linear):
    def __init__(self, linear: Linear) -> None:
        super().__init__(linear.weight, linear.bias)
        self.inputs: list[Tensor] = []

    def __call__(self, rows: Tensor) -> Tensor:
        self.inputs.append(rows)
        return super().__call__(rows)


def int8_networks(
    exact: Encoder, probes: list[bytes]
) -> Iterator[tuple[str, Callable[[list[bytes]], Tensor]]]:
    """With ever more of the layers that round worst left in float32. Below half, little is won."""
    watched = [_Watched(each) for each in exact.linears]
    exact.using(by_length, watched)(probes)
    seen = [torch.cat(each.inputs) for each in watched]
    rounded: list[Linear] = [
        Int8(each.weight, each.bias, rows) for each, rows in zip(exact.linears, seen, strict=True)
    ]
    floats = exact.using(by_length, [Prepacked(each.weight, each.bias) for each in exact.linears])
    yield "int8", partial(_by_size, exact.using(by_length, rounded), floats)

    errors = list(map(_rounding_error, rounded, floats.linears, seen))
    worst_first = sorted(range(len(errors)), key=errors.__getitem__, reverse=True)
    for eighths in (1, 2, 4):
        spared = worst_first[: len(errors) * eighths // 8]
        mixed = [floats.linears[at] if at in spared else each for at, each in enumerate(rounded)]
        name = f"int8 for {len(mixed) - len(spared)} of {len(mixed)} linear layers"
        yield name, partial(_by_size, exact.using(by_length, mixed), floats)


def _rounding_error(rounded: Linear, exact: Linear, rows: Tensor) -> float:
    expected = exact(rows)
    return float(((rounded(rows) - expected).norm(dim=1) / expected.norm(dim=1)).mean())


@torch.inference_mode()
def _by_size(for_long: Encoder, for_short: Encoder, tokens: list[bytes]) -> Tensor:
    short = numpy.fromiter(map(len, tokens), numpy.int64, len(tokens)) < 4 * _FEWEST_TOKENS
    places = numpy.flatnonzero(~short), numpy.flatnonzero(short)
    rows = [
        encoder(list(map(tokens.__getitem__, each.tolist())))
        for encoder, each in zip((for_long, for_short), places, strict=True)
        if len(each)
    ]
    return torch.cat(rows)[numpy.concatenate(places).argsort()]
