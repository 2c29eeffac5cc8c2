"""The built-in jobs: pinned models, several fields, and a search with no flags."""

import shutil

import numpy as np
import pytest
from bson.binary import Binary, BinaryVectorDtype

import pipeline
from pipeline.jobs.embed import Embed
from pipeline.mongo.documents import CATALOG
from tests.jobs import tiny
from tests.sync.conftest import IN_PLACE, once, synced

TEXTS = ["the tea", "the kettle boils", "water"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Of different widths, so that a vector shows which made it."""
    folders = [tmp_path_factory.mktemp("bert") for _ in range(2)]
    for folder, width in zip(folders, (64, 32), strict=True):
        tiny.save_embedder(folder, hidden_size=width)
    return folders


@pytest.fixture
def project(project):
    project.environment["PIPELINE_DEVICE__USE"] = "cpu"
    project.db.articles.insert_many(
        {"_id": n, "text": x, "title": "a"} for n, x in enumerate(TEXTS)
    )
    return project


def embedding(model, *options):
    return "--job", "embed", *(f"--option={each}" for each in (f"model={model}", *options))


def search(project, **flags):
    uri = project.environment["PIPELINE_MONGO__URI"]
    found = pipeline.search(None, TEXTS[1], uri=uri, database=project.db.name, **flags)
    return [each["document"] for each in found], found[0]["score"]


def test_a_change_of_model_never_takes_search_down(project, models, home):
    def searched_field():
        (best, *rest), score = search(project)
        assert (best["_id"], len(rest), score) == (1, 2, pytest.approx(1))
        return "embedding" if "embedding" not in best else "second"

    once(project, *IN_PLACE, *embedding(models[0]))
    assert "1.000  1\n" in project.cli("search", TEXTS[1], "--job-name", "embed").stdout
    second = *IN_PLACE, *embedding(models[1], "into=second")
    once(project, *second, "--limit", 2)
    assert searched_field() == "embedding"
    filling, seen = project.start("run", *second), []
    while filling.running:
        seen.append(searched_field())
    assert [*seen, searched_field()] == sorted([*seen, "second"])
    assert [each["name"] for each in project.cli("jobs", "--json").lines] == [
        "embed",
        "embed:second",
    ]
    explicit = "search", TEXTS[1], "--collection", "articles", *embedding(models[1], "into=second")
    assert "1.000  1\n" in project.cli(*explicit).stdout
    project.cli("remove", "--job-name", "embed", "--yes")
    assert {*project.stored("articles")[0]} == {"_id", "text", "title", "second"}
    assert search(project)[1] == pytest.approx(1)


def test_while_one_field_is_recomputed_each_search_is_by_one_model(project, models, home, caplog):
    once(project, "--from", "articles", *embedding(models[0]))
    for limit, left in (1, [1, 2]), (2, [0, 1]):
        once(project, "--from", "articles", *embedding(models[1]), "--limit", limit)
        assert sorted(each["_id"] for each in search(project)[0]) == left
    assert "left out 1 result that another model" in caplog.text


def test_several_collections_are_listed_unless_one_succeeds_the_other(project, models, home):
    once(project, "--from", "articles", *embedding(models[0]))
    once(project, "--from", "articles", *embedding(models[1]), "--collection", "next")
    project.db["next"].update_many({}, {"$set": {"is_next": True}})
    assert search(project)[0][0]["is_next"]
    project.records([{"text": "tea"}])
    project.run(*embedding(models[0]), "--collection", "other")
    with pytest.raises(pipeline.UsageError, match="--collection next --job-name embed"):
        search(project)
    assert search(project, collection="embed")[0][0]["_id"] == 1


def as_stored_before_the_catalog(project, collection, name="embed"):
    unset = {f"_pipeline.{name}.{each}": "" for each in ("src", "rev")}
    project.db[collection].update_many({}, {"$unset": unset})
    project.db.drop_collection(CATALOG)


def test_changed_weights_recompute_also_what_an_older_release_stored(project, models):
    shutil.copytree(models[0], folder := project.folder / "model")
    flags = "--from", "articles", *embedding(folder)
    tiny.loaded(Embed, folder)
    once(project, *flags)
    as_stored_before_the_catalog(project, "embed")
    broken = Binary.from_vector(np.full(64, np.nan, np.float32), BinaryVectorDtype.FLOAT32)
    project.db.embed.update_one({"_id": 0}, {"$set": {"embedding": broken}})
    run = once(project, *flags)
    assert run.counts == {"stored": 1, "unchanged": 2} and "are not finite" in run.stderr
    shutil.copytree(models[1], folder, dirs_exist_ok=True)
    tiny.loaded(Embed, folder)
    assert "another model" in project.cli("search", "tea", status=2).stderr
    assert once(project, *flags).counts == {"stored": 3}
    assert {len(each["embedding"].as_vector().data) for each in project.stored("embed")} == {32}


def test_a_field_that_an_older_release_merged_keeps_its_vectors(project, models):
    titles = *IN_PLACE, *embedding(models[0], "text=title", "into=of_title")
    once(project, *titles, "--job-name", "embed")
    as_stored_before_the_catalog(project, "articles")
    assert once(project, *IN_PLACE, *embedding(models[0])).counts == {"stored": 3}
    assert once(project, *titles).counts == {"unchanged": 3}
    assert all({"of_title", "embedding"} < each.keys() for each in project.stored("articles"))


@pytest.mark.slow
def test_a_hub_model_stays_at_its_revision_until_told_otherwise(project, models, service):
    repository, commits = project.folder / "hub/models--own--model", ["a" * 40, "b" * 40]
    for model, commit in zip(models, commits, strict=True):
        shutil.copytree(model, repository / "snapshots" / commit)
        tiny.loaded(Embed, repository / "snapshots" / commit)
        for absent in "modules.json", "chat_template.jinja":
            project.write(repository / ".no_exist" / commit / absent, "")
    project.environment |= {"HF_HUB_CACHE": str(repository.parent), "HF_HUB_OFFLINE": "1"}
    flags = "--from", "articles", *embedding("own/model")

    def widths():
        return [len(each["embedding"].as_vector().data) for each in project.stored("embed")]

    project.write(repository / "refs/main", commits[0])
    once(project, *flags, "--limit", 1)
    project.write(repository / "refs/main", commits[1])  # Another program has updated the cache.
    once(project, *flags, "--limit", 2)
    sync = project.start("sync", *flags)  # Its workers start before it has read the catalog.
    sync.wait_to_say("1 stored, 2 unchanged")
    sync.process.terminate()
    sync.finish()
    assert (
        widths() == [64] * 3
        and "1.000  1\n" in project.cli("search", TEXTS[1], "--job-name", "embed").stdout
    )
    assert once(project, *flags, f"--option=revision={commits[0]}").counts == {"unchanged": 3}
    once(project, *flags, "--option=revision=main")
    assert widths() == [32] * 3 and once(project, *flags).counts == {"unchanged": 3}
    assert project.cli("jobs", "--json").json["revision"] == commits[1]


def test_a_document_with_no_text_is_dropped_and_leaves_the_search(project, models):
    flags = *IN_PLACE, *embedding(models[0])
    once(project, *flags)
    project.db.articles.update_one({"_id": 0}, {"$set": {"text": " \n"}})
    project.db.articles.update_one({"_id": 1}, {"$unset": {"text": ""}})
    project.db.articles.insert_one({"_id": 3, "text": None})
    run = synced(project, *flags)
    assert run.counts == {"unchanged": 1, "dropped": 3} and "Dropped 3 documents" in run.stderr
    assert project.db.articles.distinct("_id", {"embedding": {"$exists": True}}) == [2]
    said = once(project, *flags, "--option=text=body", status=2).stderr
    assert "No document in articles has the field 'body'. They have: _id, text, title" in said
