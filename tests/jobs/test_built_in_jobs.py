"""`embed` and `classify` on real models, against the libraries that they stand in for."""

import numpy as np
import pytest

from pipeline.core.errors import BadRecord, CannotFinish
from pipeline.jobs.classify import Classify
from pipeline.jobs.embed import Embed

TEXTS = [
    "The kettle boils quickly and looks lovely.",
    "It leaked on the first day. Dreadful.",
    "",
    "  Größe, café, 東京 and 🙂\n\twith odd   spacing ",
    "[SEP] is only text here",
    "Far longer than the model can read. " * 200,
    *("word " * count + "end" for count in range(1, 120, 7)),
]


@pytest.fixture(scope="module")
def encoder():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(Embed.model, device="cpu")


def test_embed_gives_sentence_transformers_vectors_and_fails_records_without_text(project, encoder):
    records = [{"id": n, "post": {"body": text}} for n, text in enumerate(TEXTS)]
    project.records([*records, {"id": 100, "post": {}}, {"id": 101, "post": {"body": 7}}])
    run = project.run("--job", "embed", "--key", "id", "--option", "text=post.body", status=1)
    assert run.counts == {"stored": len(TEXTS), "failed": 2}
    assert "The model runs on: cpu" in run.stderr
    stored = project.stored("embed")
    vectors = np.array([each.pop("embedding").as_vector().data for each in stored])
    assert np.abs(vectors - encoder.encode(TEXTS)).max() < 1e-4
    assert stored == [{"_id": each["id"], **each} for each in records]
    errors = {each["key"]: each["error"] for each in project.failures()}
    assert "--option text=FIELD" in errors[100] and "not text" in errors[101]


@pytest.mark.slow
def test_classify_gives_transformers_labels_and_merges_nothing_else(project):
    import transformers

    project.db.posts.insert_many({"_id": n, "mine": True} for n in range(len(TEXTS)))
    project.records({"id": n, "text": text} for n, text in enumerate(TEXTS))
    flags = "--job", "classify", "--key", "id", "--collection", "posts", "--set", "job.merge=true"
    assert project.run(*flags).counts == {"stored": len(TEXTS)}
    reference = transformers.pipeline("text-classification", Classify.model, device="cpu")
    assert project.stored("posts") == [
        {"_id": n, "mine": True, **each, "score": pytest.approx(each["score"], abs=1e-4)}
        for n, each in enumerate(reference(TEXTS, truncation=True))
    ]


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ([], {}),
        (["id", "absent"], {"id": 1}),
        (["meta.lang", "a.b"], {"meta": {"lang": "en"}, "a.b": 2}),
        (["meta", "meta.lang"], {"meta": {"lang": "en", "size": 3}}),
    ],
)
def test_keep_names_the_fields_to_store(keep, kept):
    record = {"id": 1, "text": "x", "meta": {"lang": "en", "size": 3}, "a.b": 2}
    assert Embed(keep=keep).preprocess(record)["fields"] == kept


def test_a_model_without_a_trained_classifier_is_refused():
    with pytest.raises(CannotFinish, match="labels would be random"):
        Classify(model=Embed.model).load_model("cpu")


@pytest.mark.parametrize("model", ["nobody/no-such-model", "./no/such/folder", "."])
def test_a_model_that_does_not_exist_gets_one_message(project, model):
    project.environment["HF_HUB_OFFLINE"] = "1"
    project.records({"text": text} for text in TEXTS)
    said = project.run("--job", "embed", "--option", f"model={model}", status=3).stderr
    assert said.count(f"Cannot load the model {model!r}") == 1
    assert "--option model=NAME" in said and "Traceback" not in said


def test_a_wrong_precision_is_refused(project):
    project.records([{"text": "x"}])
    assert "'fp8'" in project.run("--job", "embed", "--option", "precision=fp8", status=2).stderr


def test_text_cut_in_the_middle_of_an_emoji_is_named_as_that():
    with pytest.raises(BadRecord, match=r"'text' holds half of a surrogate pair, '\\ud83d'"):
        Embed().__built_in__.text_of({"text": "so good \ud83d"})
