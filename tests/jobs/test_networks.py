"""Our own networks on the CPU, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pipeline.jobs.classify import Classify
from pipeline.jobs.embed import Embed
from pipeline.jobs.networks import attention, choice, int8
from pipeline.jobs.networks.encoder import Encoder
from pipeline.jobs.networks.linears import Int8, Linear
from tests.jobs import tiny

TEXTS = [*tiny.texts(30), "", "tea " * 500, "a b", "c d"]
needs_vnni = pytest.mark.skipif(not choice.cpu_has_int8(), reason="this CPU has no VNNI")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    tiny.save_model(folder, labels=3)
    return folder


@pytest.fixture
def cpu(monkeypatch):
    def pretend(*features):
        monkeypatch.setattr(choice, "cpu_has_bfloat16", lambda: "bfloat16" in features)
        monkeypatch.setattr(choice, "cpu_has_int8", lambda: "int8" in features)

    return pretend


@torch.inference_mode()
def one_by_one(model, job):
    return [model(torch.tensor([job._tokenizer.encode(text).ids]))[0][0] for text in TEXTS]


def vectors(job, texts=TEXTS):
    return job._columns(tiny.tokens_of(job, texts))["embedding"]


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "electra"])
def test_embed_gives_transformers_vectors(tmp_path, caplog, family):
    model = tiny.save_model(tmp_path, family)
    job = tiny.loaded(Embed, tmp_path)
    assert isinstance(job._network, Encoder) == (family in tiny.FAMILIES)
    expected = torch.stack([states.mean(0) for states in one_by_one(model, job)])
    assert (vectors(job) - expected).abs().max() < 1e-5
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("family", "labels", "problem", "scoring"),
    [
        *((family, 3, None, lambda x: x.softmax(0)) for family in [*tiny.FAMILIES, "electra"]),
        ("bert", 2, "multi_label_classification", torch.sigmoid),
        ("bert", 1, None, torch.sigmoid),
        ("bert", 1, "regression", lambda x: x),
    ],
)
def test_classify_gives_transformers_scores(tmp_path, family, labels, problem, scoring):
    model = tiny.save_model(tmp_path, family, labels, problem_type=problem)
    job = tiny.loaded(Classify, tmp_path, keep=[])
    assert isinstance(job._network, Encoder) == (family in tiny.FAMILIES)
    assert job.infer(job.preprocess_batch([{"text": text} for text in TEXTS])) == [
        {"label": f"LABEL_{scores.argmax()}", "score": pytest.approx(scores.max().item(), abs=1e-5)}
        for scores in map(scoring, one_by_one(model, job))
    ]


def test_an_unusual_bert_is_left_to_transformers(tmp_path):
    tiny.save_model(tmp_path, hidden_act="relu")
    assert not isinstance(tiny.loaded(Embed, tmp_path)._network, Encoder)


def test_no_text_is_padded_and_few_shapes_are_used(bert):
    job, rows = tiny.loaded(Embed, bert), []

    class Counting(Linear):
        def __call__(self, states):
            rows.append(len(states))
            return self.weight(states)

    job._network.linears[0] = Counting(job._network.linears[0], None)
    texts = tiny.texts(200, most_words=150)
    vectors(job, texts)
    assert sum(rows) < 1.02 * sum(map(len, tiny.tokens_of(job, texts))) / 4
    assert all(count % 32 == 0 and count < 2300 for count in rows)


def test_a_text_with_no_tokens_gets_zeros(bert):
    job = tiny.loaded(Embed, bert)
    assert not job._columns([b""])["embedding"].any()
    rows = job._columns([b"", *tiny.tokens_of(job, ["tea"])])["embedding"]
    assert not rows[0].any() and torch.allclose(rows[1], vectors(job, ["tea"]), atol=1e-5)


@pytest.mark.parametrize("precision", ["auto", "fastest"])
def test_threads_get_their_own_vectors(bert, precision):
    job = tiny.loaded(Embed, bert, precision=precision)
    batches = [TEXTS[start:] for start in range(12)]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda batch: vectors(job, batch), batches))
    for batch, rows in zip(batches, together, strict=True):
        assert torch.cosine_similarity(rows, vectors(job, batch)).min() > 0.9999


@pytest.mark.parametrize(
    ("broken", "said"),
    [
        (lambda projected, *_: projected[:, 2], "off the plain path's"),
        (lambda projected, *_: projected[:, 2] * torch.nan, "off the plain path's"),
        (lambda *_: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_fast_path_that_fails_its_check_is_not_used(bert, monkeypatch, caplog, broken, said):
    expected = vectors(tiny.loaded(Embed, bert))
    monkeypatch.setattr(attention, "by_length", broken)
    assert (vectors(tiny.loaded(Embed, bert)) - expected).abs().max() < 1e-5
    assert said in caplog.text


@pytest.mark.parametrize(
    ("features", "chosen"),
    [
        ((), "float32"),
        (("bfloat16", "int8"), "bfloat16"),
        pytest.param(("int8",), "int8", marks=needs_vnni),
    ],
)
def test_fastest_chooses_by_the_hardware_and_says_so(bert, cpu, features, chosen):
    cpu(*features)
    exact, fastest = tiny.loaded(Embed, bert), tiny.loaded(Embed, bert, precision="fastest")
    assert fastest._advice() == f"precision=fastest chose {chosen}."
    assert torch.cosine_similarity(vectors(fastest), vectors(exact)).min() > 0.999
    assert torch.equal(vectors(fastest), vectors(exact)) == (chosen == "float32")
    assert ("precision=fastest" in exact._advice()) == bool(features)
    assert tiny.loaded(Embed, bert, precision="float32")._advice() == ""


@needs_vnni
def test_fastest_leaves_a_layer_that_rounds_badly_in_float32(bert, cpu, monkeypatch):
    cpu("int8")
    made = []

    def spoil_the_fourth(weight, bias, seen):
        made.append(Int8(-weight if len(made) == 3 else weight, bias, seen))
        return made[-1]

    monkeypatch.setattr(int8, "Int8", spoil_the_fourth)
    exact, fastest = tiny.loaded(Embed, bert), tiny.loaded(Embed, bert, precision="fastest")
    assert "chose int8 for 7 of 8 linear layers" in fastest._advice()
    assert torch.cosine_similarity(vectors(fastest), vectors(exact)).min() > 0.999


@pytest.mark.parametrize(("sharpness", "chosen"), [(1, "bfloat16"), (300, "float32")])
def test_fastest_rounds_a_classifier_only_if_its_scores_hold(tmp_path, cpu, sharpness, chosen):
    model = tiny.save_model(tmp_path, labels=2)
    model.classifier.weight.data *= sharpness
    model.classifier.bias.data[0] += 2 * sharpness  # Every probe gets a sure label.
    model.save_pretrained(tmp_path)
    cpu("bfloat16")
    assert f"chose {chosen}." in tiny.loaded(Classify, tmp_path, precision="fastest")._advice()


@needs_vnni
def test_int8_keeps_the_default_models_vectors_on_texts_that_it_was_not_checked_on(cpu):
    from benchmarks.texts import real_texts

    cpu("int8")
    texts = [" ".join(text.split()[: 1 + n % 30]) for n, text in enumerate(real_texts(60))]
    exact, fastest = (tiny.loaded(Embed, Embed.model, precision=x) for x in ("auto", "fastest"))
    assert "chose int8" in fastest._advice()
    assert torch.cosine_similarity(vectors(fastest, texts), vectors(exact, texts)).min() > 0.999
