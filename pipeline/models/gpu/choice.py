"""Chooses the arithmetic on a GPU, and the network that computes it."""

import gc
from collections.abc import Callable

import numpy
import torch
from torch import Tensor

from pipeline.core import log
from pipeline.core.errors import describe
from pipeline.models.card import Array, HubModel, Network
from pipeline.models.gpu import attention
from pipeline.models.gpu.copying import to_array
from pipeline.models.gpu.encoder import Encoder, own_encoder
from pipeline.models.gpu.graphs import Graphs
from pipeline.models.outputs import Execution, closeness, relative_error
from pipeline.models.probes import probes_for

PASSED = "passed"  # The file by which the cache says that our own encoder gives the same rows.


def choose_on_gpu(model: HubModel, device: str, precision: str) -> Execution:
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would plan anew for each shape.
    with torch.cuda.device(device):
        return _chosen(model, device, precision)


def _chosen(model: HubModel, device: str, precision: str) -> Execution:
    if precision == "fastest":
        return _fastest(model, device)
    if precision not in ("auto", "int8"):
        return _choice(model, device, precision)
    # A model that was trained in bfloat16 may give numbers beyond the range of float16.
    widths = _widths()[1:] if model.card.is_saved_in_bfloat16 else _widths()
    choice = _first_that_passes(model, device, widths, lambda rows: numpy.isfinite(rows).all())
    arithmetic = choice.arithmetic
    if precision == "int8":
        return choice._replace(note=f"On a GPU precision=int8 is auto, which chose {arithmetic}.")
    if arithmetic != "float16":
        return choice._replace(note=f"precision=auto chose {arithmetic}, as float16 may overflow.")
    return choice


def _widths() -> list[str]:
    """The floating-point types that this card has, from the narrowest range to the widest."""
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return ["float16", "bfloat16", "float32"]
    return ["float16", "float32"]


def _fastest(model: HubModel, device: str) -> Execution:
    expected = _choice(model, device, "float32", with_graphs=False).network(probes_for(model))
    choice = _first_that_passes(
        model, device, _widths(), lambda rows: closeness(model, rows, expected).is_alike
    )
    return choice._replace(note=f"precision=fastest chose {choice.arithmetic}.")


def _first_that_passes(
    model: HubModel, device: str, widths: list[str], passes: Callable[[Array], object]
) -> Execution:
    """The last type is not checked. A network that fails is freed before the next is loaded."""
    for arithmetic in widths[:-1]:
        choice = _choice(model, device, arithmetic)
        if passes(choice.network(probes_for(model))):
            return choice
        del choice
        gc.collect()
    return _choice(model, device, widths[-1])


def _choice(model: HubModel, device: str, arithmetic: str, with_graphs: bool = True) -> Execution:
    network = _network(model, device, getattr(torch, arithmetic), with_graphs)
    torch.cuda.synchronize()  # Another stream would not wait for the weights.
    if arithmetic == "float32":
        return Execution(arithmetic, network)
    wider = _widths()[1] if arithmetic == "float16" else "float32"

    def widened() -> Execution:
        # Any thread may call this, and each has a current device of its own. There are no graphs,
        # as they can be recorded only while no other thread uses CUDA.
        with torch.cuda.device(device):
            return _choice(model, device, wider, with_graphs=False)

    return Execution(arithmetic, network, widened)


def _network(model: HubModel, device: str, dtype: torch.dtype, with_graphs: bool) -> Network:
    encoder = own_encoder(model, device, dtype)
    if encoder and (model.prepared("encoder") / PASSED).exists():
        rows_of = on_graphs(encoder, dtype, model) if with_graphs else encoder
        return lambda tokens: to_array(rows_of(tokens))
    del encoder
    from pipeline.models.library import LibraryNetwork

    return LibraryNetwork(model, device, dtype)


def on_graphs(
    plain: Encoder, dtype: torch.dtype, model: HubModel
) -> Callable[[list[bytes]], Tensor]:
    """The encoder as CUDA graphs, if they work on this card and each gives the same rows."""
    try:
        most_tokens = model.card.most_tokens or plain.most_tokens
        graphs = Graphs(plain.using(attention.by_bounds), most_tokens)
        error = max(
            relative_error(to_array(graphs(batch)), to_array(plain(batch)))
            for batch in graphs.trials(probes_for(model)[:-1])
        )
        if error <= max(1e-3, 16 * torch.finfo(dtype).eps):
            return graphs
        reason = f"its results are {error:.1%} off the plain path's"
    except Exception as failure:
        reason = describe(failure)
    log.warn(f"The model runs more slowly, as its fast path failed a check: {reason}")
    return plain
