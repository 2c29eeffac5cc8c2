"""The CUDA path without a GPU: its values with graphs imitated on the CPU, and its devices, types
and waits with torch's fake tensors."""

import contextlib
import copy
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
from msgspec.structs import replace
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pipeline.jobs.classify import Classify
from pipeline.jobs.embed import Embed
from pipeline.models.gpu import attention, choice, graphs
from pipeline.models.gpu.checkpoint import read_checkpoint
from pipeline.models.gpu.encoder import Encoder, classifying, own_encoder
from pipeline.models.gpu.packing import pieces
from pipeline.models.hub import read_json
from pipeline.models.library import LibraryNetwork
from pipeline.models.plain import PlainSettings
from pipeline.models.pooling import pooled
from tests.jobs import tiny

POOLING = partial(pooled, PlainSettings(["mean", "cls", "max", "lasttoken", "weightedmean"], True))


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same operations on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert operation not in (torch.ops.aten.item.default, torch.ops.aten.is_nonzero.default)
        result = operation(*arguments, **keywords or {})
        self.steps.append((operation, arguments, keywords or {}, result))
        return result

    def replay(self):
        for operation, arguments, keywords, result in self.steps:
            again = operation(*arguments, **keywords)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and not old.is_set_to(new):
                    old.copy_(new)


class WithoutDriver(TorchFunctionMode):
    """A few methods select the device before a fake tensor sees them, which needs a CUDA build.
    They run on fake CPU tensors instead."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in ("__getitem__", "copy_", "contiguous") and arguments[0].is_cuda:
            assert all(each.is_cuda for each in tree_leaves(arguments) if torch.is_tensor(each))
            moved = tree_map_only(torch.Tensor, lambda each: each.to("cpu"), arguments)
            return function(*moved).to("cuda:0")
        return function(*arguments, **keywords or {})


@pytest.fixture
def turns(monkeypatch):
    """Stands in for torch.cuda, with its signatures. Lists the events recorded and waited for."""
    turns, numbers = [], itertools.count()

    class Stream:
        def record_event(self):
            turns.append(("record", event := next(numbers)))
            return event

        def wait_event(self, event):
            turns.append(("wait", event))

    functions = {
        "graph": lambda recording, **_: recording,
        "graph_pool_handle": object,
        "stream": contextlib.nullcontext,
        "current_stream": Stream,
        "synchronize": lambda: turns.append(("synchronize", None)),
    }
    checked = {
        name: create_autospec(getattr(torch.cuda, name), side_effect=function)
        for name, function in functions.items()
    }
    cuda = SimpleNamespace(Stream=Stream, CUDAGraph=Recording, **checked)
    monkeypatch.setattr(graphs, "cuda", cuda)
    monkeypatch.setattr(graphs, "ROWS", (64, 256))
    return turns


@pytest.fixture
def kernel():
    """CUDA's attention kernel for the CPU. What that leaves unwritten is NaN here."""

    def attend(query, key, value, bias, bounds, key_bounds, width, *_):
        assert bias is None and bounds.dtype is torch.int32 and bounds.diff().max() <= width
        result = torch.full(query.shape, torch.nan)
        for start, end in itertools.pairwise(bounds.tolist()):
            text = (each[0, start:end].transpose(0, 1) for each in (query, key, value))
            result[0, start:end] = attention.scaled_dot_product_attention(*text).transpose(0, 1)
        return result, *(torch.empty(0) for _ in range(3)), width, width

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_efficient_attention_forward", attend, "CPU")
        yield


def setup(folder, family):
    tiny.save_model(folder, family, labels=2, num_hidden_layers=1)
    job = Embed(model=str(folder))
    return job, read_checkpoint(folder, read_json(folder / "config.json"))


def on_graphs(job, checkpoint):
    plain = Encoder(checkpoint, POOLING, "cpu", torch.float32)
    model = copy.copy(job.__built_in__.hub_model)
    model.card = replace(model.card, most_tokens=50)
    return plain, choice.on_graphs(plain, torch.float32, model)


@pytest.mark.parametrize("kind", [Embed, Classify])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_our_encoder_gives_the_references_rows(tmp_path, family, kind):
    tiny.save_model(tmp_path, family, labels=3)
    job = kind(model=str(tmp_path))
    batch = tiny.tokens_of(job, [*tiny.texts(30), "", "tea " * 500])
    expected = LibraryNetwork(job.__built_in__.hub_model, "cpu", torch.float32).one_by_one(batch)
    rows = own_encoder(job.__built_in__.hub_model, "cpu", torch.float32)(batch).numpy()
    assert abs(rows - expected).max() < 1e-5


def test_one_long_text_does_not_pad_many_short_ones_to_its_length(tmp_path):
    plain = Encoder(setup(tmp_path, "bert")[1], POOLING, "cpu", torch.float32)
    cut = pieces([bytes(4 * 8192), *[bytes(4 * 40)] * 600], plain._shape_for, plain.device)
    assert max(piece.shape.slots * piece.shape.width for piece in cut) <= 2**16


@pytest.mark.parametrize("family", ["bert", "roberta", "mpnet"])
def test_replays_give_the_plain_paths_rows_and_take_turns(tmp_path, turns, kernel, family):
    job, checkpoint = setup(tmp_path, family)
    plain, network = on_graphs(job, checkpoint)
    assert isinstance(network, graphs.Graphs)
    batches = [job.__built_in__.tokens_of(tiny.texts(count, 48)) for count in (1, 5, 40)]
    batches += [
        job.__built_in__.tokens_of([""] * 70),
        job.__built_in__.tokens_of(["tea " * 99, "tea"]),
    ]
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(network, batches))
    for batch, rows in zip(batches, results, strict=True):
        assert (rows - plain(batch)).abs().max() < 1e-5
    chained = [(kind, n) for n in range(len(turns) // 2) for kind in ("record", "wait")]
    assert turns == [("synchronize", None), *chained[:-1]]


def test_a_large_batch_of_mixed_lengths_leaves_few_rows_over(tmp_path, turns, kernel):
    job, checkpoint = setup(tmp_path, "bert")
    _, network = on_graphs(job, checkpoint)
    batch = job.__built_in__.tokens_of(tiny.texts(500, 48))
    cut = pieces(batch, network._shape_for, torch.device("cpu"))
    assert sum(piece.shape.rows for piece in cut) < 1.1 * sum(map(len, batch)) / 4


def test_the_check_at_load_tries_every_graph(tmp_path, turns, kernel, monkeypatch):
    replayed = set()
    monkeypatch.setattr(Recording, "replay", lambda recording: replayed.add(recording))
    job, checkpoint = setup(tmp_path, "bert")
    plain, network = on_graphs(job, checkpoint)
    assert network is plain and len(replayed) == 2 * 3


def test_a_card_without_the_kernel_runs_the_plain_path(tmp_path, turns, caplog):
    plain, network = on_graphs(*setup(tmp_path, "bert"))
    assert network is plain and "fast path failed a check" in caplog.text


def test_running_out_of_memory_leaves_the_graphs_usable(tmp_path, turns, kernel, monkeypatch):
    job, checkpoint = setup(tmp_path, "bert")
    plain, network = on_graphs(job, checkpoint)
    batch = job.__built_in__.tokens_of(tiny.texts(9, 48))
    turns.clear()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(
            Recording, "replay", create_autospec(print, side_effect=torch.OutOfMemoryError)
        )
        network(batch)
    assert [kind for kind, _ in turns] == ["wait", "record"]
    assert (network(batch) - plain(batch)).abs().max() < 1e-5


@pytest.mark.parametrize("family", ["roberta", "mpnet", "distilbert"])
def test_on_fake_cuda_tensors_nothing_mixes_devices_or_waits(tmp_path, turns, monkeypatch, family):
    """A fake tensor has no values, so reading one on the host raises."""
    job, checkpoint = setup(tmp_path, family)
    batch = job.__built_in__.tokens_of(tiny.texts(20, 14))
    monkeypatch.setattr(Recording, "replay", lambda _: None)
    with FakeTensorMode(allow_non_fake_inputs=True), WithoutDriver():
        finish = POOLING
        if family == "distilbert":
            finish = classifying(checkpoint.classifier, "cuda:0")
        plain = Encoder(checkpoint, finish, "cuda:0", torch.float16)
        fast = graphs.Graphs(plain.using(attention.by_bounds), 16)
        for rows in (plain(batch), fast(batch)):
            assert (rows.device.type, rows.dtype, len(rows)) == ("cuda", torch.float32, 20)
