"""The choice of arithmetic, and rows that are not finite."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from benchmarks.texts import real_texts
from pipeline.core.errors import BadRecord
from pipeline.jobs.classify import Classify
from pipeline.jobs.embed import Embed
from pipeline.models import loading
from pipeline.models.cpu import choice, features, int8
from pipeline.models.gpu import choice as gpu_choice
from pipeline.models.gpu.encoder import Encoder
from tests.jobs import tiny

TEXTS = ["the water boils", "the kettle boils", "tea", "tea " * 70]
needs_bfloat16 = pytest.mark.skipif("bfloat16" not in features.cpu_features(), reason="no bfloat16")


def cosines(rows, others):
    return torch.cosine_similarity(torch.from_numpy(rows), torch.from_numpy(others)).numpy()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    tiny.save_model(folder := tmp_path_factory.mktemp("bert"), labels=3)
    return folder


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    tiny.save_overflowing(folder := tmp_path_factory.mktemp("gemma"), labels=2)
    return folder


@pytest.fixture
def gpu(monkeypatch):
    """Makes a GPU's choices, and computes them on the CPU."""
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(gpu_choice, "on_graphs", lambda encoder, *_: encoder)

    def load(kind, folder, precision="auto", has_bfloat16=True):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
        job = kind(model=str(folder))
        chosen = gpu_choice.choose_on_gpu(job.__built_in__.hub_model, "cpu", precision)
        job.__built_in__.network = loading.FiniteNetwork(chosen)
        return job

    return load


@pytest.mark.parametrize("kind", [Embed, Classify])
@pytest.mark.parametrize(("has_bfloat16", "wider"), [(True, "bfloat16"), (False, "float32")])
def test_a_row_that_overflows_is_computed_again(
    overflowing, gpu, caplog, kind, has_bfloat16, wider
):
    job = gpu(kind, overflowing, "float16", has_bfloat16)
    halves = job.__built_in__.network.choice.network(tiny.tokens_of(job, TEXTS))
    assert np.isfinite(halves).all(axis=1).tolist() == [True, False, True, True]
    rows = tiny.vectors(job, TEXTS)
    assert cosines(rows, tiny.vectors(tiny.loaded(kind, overflowing), TEXTS)).min() > 0.99
    assert np.array_equal(rows[0], halves[0])
    assert f"so those are computed again in {wider}" in caplog.text


def test_auto_avoids_float16_where_it_would_break(bert, overflowing, gpu, tmp_path):
    def chosen(*arguments, **more):
        return gpu(Embed, *arguments, **more).__built_in__.network.choice

    tiny.save_model(tmp_path, "qwen3").bfloat16().save_pretrained(tmp_path)
    assert chosen(bert).arithmetic == "float16"
    assert chosen(overflowing).arithmetic == chosen(tmp_path).arithmetic == "bfloat16"
    assert chosen(overflowing, has_bfloat16=False).arithmetic == "float32"
    assert chosen(bert, "int8").note == "On a GPU precision=int8 is auto, which chose float16."
    assert chosen(overflowing, "fastest").arithmetic != "float16"


def test_our_encoder_is_used_on_a_gpu_only_if_it_agrees_with_the_reference(
    tmp_path, bert, gpu, monkeypatch
):
    calls = []
    run = Encoder.run
    monkeypatch.setattr(Encoder, "run", lambda *given: calls.append(1) or run(*given))
    job = gpu(Embed, bert, "float32")
    calls.clear()
    expected = tiny.vectors(job, TEXTS)
    assert calls
    tiny.save_model(tmp_path, labels=3)
    monkeypatch.setattr(Encoder, "run", lambda *given: run(*given) + 0.01)
    assert np.abs(tiny.vectors(gpu(Embed, tmp_path, "float32"), TEXTS) - expected).max() < 1e-5


def test_a_row_that_is_never_finite_fails_alone_and_is_not_stored(project):
    model = tiny.save_model(folder := project.folder / "model")
    model.get_input_embeddings().weight.data[tiny.wordpiece().token_to_id("kettle")] = torch.nan
    model.save_pretrained(folder)
    with pytest.raises(BadRecord, match="not finite"):
        tiny.vectors(tiny.loaded(Embed, folder), TEXTS)
    project.records({"id": n, "text": text} for n, text in enumerate(TEXTS))
    flags = "--job", "embed", "--key", "id", "--option", f"model={folder}"
    assert project.run(*flags, status=1).counts == {"stored": 3, "failed": 1}
    [failure] = project.failures()
    assert failure["key"] == 1 and "not finite, even in float32" in failure["error"]


@pytest.mark.parametrize(
    ("cpu", "chosen"),
    [((), "float32"), pytest.param(("bfloat16", "vnni"), "bfloat16", marks=needs_bfloat16)],
)
def test_fastest_chooses_by_the_hardware_and_says_so(bert, monkeypatch, cpu, chosen):
    monkeypatch.setattr(choice, "cpu_features", lambda: cpu)
    exact, fastest = tiny.loaded(Embed, bert), tiny.loaded(Embed, bert, precision="fastest")
    assert fastest.__built_in__.advice() == f"precision=fastest chose {chosen}."
    rows, expected = tiny.vectors(fastest, TEXTS), tiny.vectors(exact, TEXTS)
    assert cosines(rows, expected).min() > 0.999
    assert np.array_equal(rows, expected) == (chosen == "float32")
    assert ("precision=fastest" in exact.__built_in__.advice()) == bool(cpu)
    assert tiny.loaded(Embed, bert, precision="float32").__built_in__.advice() == ""


@needs_bfloat16
@pytest.mark.parametrize(("sharpness", "chosen"), [(1, "bfloat16"), (300, "float32")])
def test_fastest_rounds_a_classifier_only_if_its_scores_hold(tmp_path, sharpness, chosen):
    model = tiny.save_model(tmp_path, labels=2)
    model.classifier.weight.data *= sharpness
    model.classifier.bias.data[0] += 2 * sharpness  # Every probe gets a sure label.
    model.save_pretrained(tmp_path)
    assert (
        f"chose {chosen}."
        in tiny.loaded(Classify, tmp_path, precision="fastest").__built_in__.advice()
    )


@pytest.mark.parametrize("form", [int8.quickest(), int8.CALIBRATED], ids=["here", "on AVX2"])
@pytest.mark.slow
def test_int8_stays_close_on_texts_that_it_was_not_checked_on(monkeypatch, form):
    monkeypatch.setattr(int8, "quickest", lambda: form)
    texts = [" ".join(text.split()[: 1 + n]) for n, text in enumerate(real_texts(60))]
    exact, rounded = (tiny.loaded(Embed, Embed.model, precision=x) for x in ("auto", "int8"))
    assert "precision=int8 had a mean cosine of 0.99" in rounded.__built_in__.advice()
    rows = tiny.vectors(rounded, texts)
    found = cosines(rows, tiny.vectors(exact, texts))
    assert 0.99 < found.mean() < 0.9999 and found.min() > 0.98


def test_int8_gives_way_where_it_breaks_the_model(tmp_path, monkeypatch, caplog):
    tiny.save_model(tmp_path)
    rounded = int8._rounded
    monkeypatch.setattr(int8, "_rounded", lambda weights, most: rounded(-9 * weights, most))
    assert (
        tiny.loaded(Embed, tmp_path, precision="int8").__built_in__.network.choice.arithmetic
        == "float32"
    )
    assert "The model runs in float32. On its probes" in caplog.text


def test_threads_get_their_own_vectors(bert):
    job, texts = tiny.loaded(Embed, bert), tiny.texts(60)
    expected = tiny.vectors(job, texts)
    with ThreadPoolExecutor(4) as threads:
        together = threads.map(lambda start: tiny.vectors(job, texts[start:]), range(12))
    for start, rows in enumerate(together):
        assert np.abs(rows - expected[start:]).max() < 1e-5
