"""Chooses how to compute a network on this hardware, and checks the choice before it is used."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.core import log
from pipeline.core.errors import describe
from pipeline.jobs.networks import attention
from pipeline.jobs.networks.encoder import Encoder
from pipeline.jobs.networks.graphs import Graphs
from pipeline.jobs.networks.int8 import int8_networks
from pipeline.jobs.networks.linears import Prepacked
from pipeline.jobs.networks.tiles import by_tiles

Network = Callable[[list[bytes]], Tensor]  # From each text's tokens to a float32 row.

_MARGIN = 0.7  # Of what `fastest` allows, since some of a user's texts fare worse than any probe.
_WIDEST_TILED = 512  # In a wider model attention is a small part, and tiles gain nothing.


class Recipe(NamedTuple):
    plain: Callable[[torch.dtype], Network]
    device: str
    most_tokens: int
    probes: list[bytes]
    # How far rows are from float32's at worst, as a share of what `fastest` allows.
    loss: Callable[[Tensor, Tensor], float]


def load_network(recipe: Recipe, precision: str) -> tuple[str, Network]:
    """With the name of its arithmetic."""
    if recipe.device != "cpu":  # cuDNN would plan anew for each shape that is checked.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if precision == "fastest":
        return _fastest(recipe)
    automatic = "float32" if recipe.device == "cpu" else "float16"
    name = automatic if precision == "auto" else precision
    dtype = getattr(torch, name)
    return name, _sped_up(recipe.plain(dtype), dtype, recipe)


def cpu_has_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())  # Every CPU with AMX has it too.


def cpu_has_int8() -> bool:
    """Without VNNI, sums of 8-bit products overflow, and are little quicker."""
    return bool(torch.cpu._is_vnni_supported())


def _fastest(recipe: Recipe) -> tuple[str, Network]:
    exact = recipe.plain(torch.float32)
    expected = exact(recipe.probes)
    for arithmetic, network in _candidates(recipe, exact):
        if recipe.loss(network(recipe.probes), expected) <= _MARGIN:
            return arithmetic, network
    return "float32", _sped_up(exact, torch.float32, recipe)


def _candidates(recipe: Recipe, exact: Network) -> Iterator[tuple[str, Network]]:
    """The quickest first. They are not timed, so that a host always makes the same choice."""
    if recipe.device == "cpu":
        halves = ["bfloat16"] if cpu_has_bfloat16() else []
    else:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        halves = ["float16", "bfloat16"] if native else ["float16"]
    for name in halves:
        dtype = getattr(torch, name)
        yield name, _sped_up(recipe.plain(dtype), dtype, recipe)
    if recipe.device == "cpu" and isinstance(exact, Encoder) and cpu_has_int8():
        try:
            yield from int8_networks(exact, recipe.probes)
        except RuntimeError as error:
            log.warn(f"int8 is off, as this build of torch cannot run it: {describe(error)}")


def _sped_up(plain: Network, dtype: torch.dtype, recipe: Recipe) -> Network:
    if not isinstance(plain, Encoder):
        return plain
    return quicker_route(plain, dtype, partial(_fast_path, plain, dtype, recipe))


def quicker_route(
    plain: Network, dtype: torch.dtype, build: Callable[[], tuple[Network, list[list[Any]]]]
) -> Network:
    """What `build` makes, if that works here and gives the same rows for its trial batches."""
    try:
        fast, trials = build()
        error = float(torch.stack([_error(fast(each), plain(each)) for each in trials]).max())
        if error <= max(1e-3, 16 * torch.finfo(dtype).eps):
            return fast
        reason = f"its results are {error:.1%} off the plain path's"
    except Exception as failure:
        reason = describe(failure)
    log.warn(f"The model runs more slowly, as its fast path failed a check: {reason}")
    return plain


def _fast_path(
    plain: Encoder, dtype: torch.dtype, recipe: Recipe
) -> tuple[Network, list[list[bytes]]]:
    """With the batches to check it on."""
    if recipe.device != "cpu":
        graphs = Graphs(plain.using(attention.by_bounds, plain.linears), recipe.most_tokens)
        return graphs, list(graphs.trials(recipe.probes))
    linears = plain.linears
    if Prepacked.supports(dtype):
        linears = [Prepacked(each.weight, each.bias) for each in linears]
    is_narrow = plain.linears[0].weight.shape[1] <= _WIDEST_TILED
    tiled = is_narrow and dtype is torch.bfloat16 and cpu_has_bfloat16()
    tiled = tiled and not torch.cpu._is_amx_tile_supported()
    return plain.using(by_tiles if tiled else attention.by_length, linears), [recipe.probes[:5]]


def _error(rows: Tensor, expected: Tensor) -> Tensor:
    error: Tensor = (rows - expected).norm(dim=1).max() / expected.norm(dim=1).max()
    return error
