"""Real tensors, and torch's modes, which belong to the thread that the records share."""

import contextlib

import pytest

from pipeline import batched
from tests.definition.batched.hook import Hook, as_in_a_loop


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.mark.parametrize("in_infer", [True, False])
def test_each_record_keeps_its_modes_and_the_model_runs_under_them(torch, in_infer):
    layer = torch.nn.Linear(2, 2)

    def state(tensor):
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return *modes, torch.is_autocast_enabled("cpu"), tensor.dtype, tensor.requires_grad

    @batched
    def predict(rows):
        return layer(rows), [state(layer(rows))] * len(rows)

    def plain():
        before = state(layer(torch.ones(1, 2)))
        rows, inside = predict(torch.ones(1, 2))
        rows += 1
        return before, inside, state(rows), state(layer(torch.ones(1, 2)))

    def under_no_grad():
        with torch.no_grad():
            return plain()

    def under_autocast(dtype):
        with torch.inference_mode(), torch.autocast("cpu", dtype):
            return plain()

    ways = [
        plain,
        under_no_grad,
        torch.inference_mode()(plain),
        torch.autocast("cpu")(lambda: plain()),
        lambda: under_autocast(torch.bfloat16),
        lambda: under_autocast(torch.float16),
    ]
    with torch.inference_mode() if in_infer else contextlib.nullcontext():
        before = state(layer(torch.ones(1, 2)))
        hook = as_in_a_loop(lambda n: (ways[n % 6](), plain()))
        assert state(layer(torch.ones(1, 2))) == before
    assert hook.joined and not hook.warnings


def test_gradients_of_the_input_are_each_records_own(torch):
    square = batched(lambda rows: rows**2)

    def saliency(n):
        rows = torch.tensor([float(n)], requires_grad=True)
        square(rows).sum().backward()
        return rows.grad.item()

    as_in_a_loop(saliency)


@pytest.mark.parametrize("in_inference_mode", [True, False])
def test_a_shared_tensor(torch, in_inference_mode):
    double = batched(lambda rows: rows * 2)
    with torch.inference_mode(in_inference_mode):
        buffer = torch.zeros(1)
        hook = as_in_a_loop(lambda n: (double(buffer.fill_(n)) + buffer).item())
    assert "buffer" in hook.warnings[0]


def test_a_transformers_model_with_its_own_kinds_of_input_and_output(torch):
    from transformers import BatchEncoding, BertConfig, BertModel

    config = BertConfig(vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    model = batched(BertModel(config).eval())

    @torch.no_grad()
    def infer(n):
        tokens = BatchEncoding({"input_ids": torch.tensor([[n] * (2 + n % 2)])})
        return model(**tokens).pooler_output[0, model.config.hidden_size - 1].item()

    hook = Hook(infer)
    assert hook(range(34)) == pytest.approx(list(map(infer, range(34))), abs=1e-5)
    assert hook.joined
