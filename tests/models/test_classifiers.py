"""`classify` against transformers' pipeline."""

import pytest
import transformers

from pipeline.core.errors import CannotFinish, UsageError
from pipeline.jobs.classify import Classify
from tests.jobs import test_options, tiny

TEXTS = [*tiny.texts(12), "", "tea " * 500, "a b", "c d"]


def results(job):
    return job.infer(job.preprocess_batch([{"text": text} for text in TEXTS]))


@pytest.mark.parametrize(
    ("family", "labels", "settings"),
    [
        *((family, 3, {}) for family in ("bert", "roberta", "modernbert", "qwen3")),
        ("gpt2", 3, {"pad_token_id": None}),
        ("bert", 3, {"problem_type": "multi_label_classification"}),
        ("bert", 1, {}),
        ("bert", 3, {"problem_type": "regression"}),
    ],
)
def test_scores_are_the_pipelines(tmp_path, family, labels, settings):
    tiny.save_model(tmp_path, family, labels, **settings)
    library = transformers.pipeline("text-classification", str(tmp_path), device="cpu")
    expected = [
        [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in scores]
        for scores in library(TEXTS, truncation=True, top_k=None)
    ]
    job = tiny.loaded(Classify, tmp_path, keep=[])
    assert results(job) == [scores[0] for scores in expected]
    assert ("scores=true stores them all" in job.__built_in__.advice()) == (
        "problem_type" in settings
    )
    job = tiny.loaded(Classify, tmp_path, keep=[], into="tone", scores=True)
    assert results(job) == [{"tone": {**scores[0], "scores": scores}} for scores in expected]


def test_a_model_that_labels_tokens_is_refused(tmp_path):
    tiny.save_model(tmp_path, labels=9, kind="AutoModelForTokenClassification")
    with pytest.raises(CannotFinish, match="BertForTokenClassification, which does not label"):
        tiny.loaded(Classify, tmp_path)


def test_the_real_reranker_is_refused():
    with pytest.raises(CannotFinish, match="cross-encoder, which scores pairs"):
        tiny.loaded(Classify, "cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.mark.parametrize("into", ["a.b", "_id", "text"])
def test_labels_cannot_go_into_a_field_in_use(into):
    with pytest.raises(UsageError, match="into cannot be"):
        test_options.load("classify", into=into)


def test_a_run_merges_labels_under_one_field(project, tmp_path_factory):
    tiny.save_model(model := tmp_path_factory.mktemp("bert"), labels=2)
    expected = results(tiny.loaded(Classify, model, keep=[], into="tone", scores=True))[0]["tone"]
    project.db.posts.insert_one({"_id": 1, "text": TEXTS[0], "label": "mine"})
    options = f"model={model}", "into=tone", "scores=true"
    flags = "--from", "posts", "--in-place", "--job", "classify", "--set", "device.use=cpu"
    project.cli("run", *flags, *(f"--option={each}" for each in options))
    [stored] = project.stored("posts")
    assert stored["label"] == "mine" and stored["tone"]["label"] == expected["label"]
    assert [each["label"] for each in stored["tone"]["scores"]] == [
        each["label"] for each in expected["scores"]
    ]
