"""`jobs`, `recompute`, `remove` and `export`, on jobs of users' own."""

import os
import pty
import subprocess

import bson
import pytest
from bson.raw_bson import RawBSONDocument
from pymongo import MongoClient

from pipeline.mongo.documents import CATALOG
from tests.support.project import PIPELINE
from tests.support.servers import Mongod
from tests.sync.conftest import IN_PLACE, JOB, loud, once, synced, texts


@pytest.fixture
def project(project):
    project.job(JOB.format(attributes='secret: str = "hunter2"'))
    project.db.articles.insert_many(texts("a", "b|c", "d"))
    return project


def without_the_job(project):
    del project.environment["PIPELINE_JOB__USE"]


def test_jobs_lists_each_name_and_collection_and_no_secret(project):
    once(project, "--from", "articles", "--where", '{"text": {"$ne": "hunter2"}}')
    once(project, *IN_PLACE, "--job-name", "short", "--limit", 1)
    common = {"job": str(project.folder / "job.py"), "model": None, "revision": None}
    common["sources"] = [f"{project.db.name}.articles"]
    assert project.cli("jobs", "--json").lines == [
        {"name": "short", "collection": "articles", **common, "results": 1, "complete": False},
        {"name": "results", "collection": "results", **common, "results": 4, "complete": True},
    ]
    assert "1 result from" in project.cli("jobs").stdout
    assert "hunter2" not in str(project.db[CATALOG].find().to_list())
    without_the_job(project)
    assert len(project.cli("export", "--job-name", "short").lines) == 1
    assert "--job-name short" in project.cli("recompute", status=2).stderr
    project.db[CATALOG].update_many({}, {"$set": {"v": 2}})
    assert "Upgrade pipeline" in project.cli("jobs", status=3).stderr


def test_recomputed_results_stay_until_the_next_run(project):
    once(project)
    before = loud(project)
    assert "Marked 1 result " in project.cli("recompute", "--where", '{"loud": "C"}').stderr
    assert loud(project) == before and len(project.cli("export").lines) == 4
    assert once(project).counts == {"stored": 1, "unchanged": 2}


def test_remove_asks_first_and_takes_only_the_jobs_results(project):
    once(project)
    project.db.results.insert_one({"_id": "a stranger's"})
    without_the_job(project)
    words = "remove", "--job-name", "results"
    assert "would remove 3 results" in project.cli(*words, status=2).stderr
    terminal, theirs = pty.openpty()
    os.write(terminal, b"n\ny\n")
    for left in 5, 3:
        command = [*PIPELINE, *words, "--where", '{"loud": "B"}']
        subprocess.run(
            command, stdin=theirs, env=project.environment, cwd=project.folder, check=True
        )
        assert len(project.stored()) == left
    project.cli(*words, "--yes")
    assert project.stored() == [{"_id": "a stranger's"}]
    assert "results" not in [each["name"] for each in project.cli("jobs", "--json").lines]


def test_remove_in_place_leaves_the_documents_as_they_were(project):
    project.db.articles.update_one({"_id": 1}, {"$set": {"text": "b", "loud": None}})
    before = project.db.articles.find().to_list()
    once(project, *IN_PLACE)
    project.cli("remove", "--collection", "articles", "--yes")
    assert project.db.articles.find().to_list() == before


def test_a_custom_writes_results_are_recomputed_but_never_removed(project):
    saving = "db.results.replace_one({'_id': x['_id']}, x, True)"
    project.job(JOB.format(attributes=f"def write(self, db, xs): [{saving} for x in xs]"))
    once(project)
    project.cli("recompute", "--where", '{"loud": "C"}')
    assert once(project).counts == {"stored": 1, "unchanged": 2}
    assert "own write made of them stays" in project.cli("remove", "--yes").stderr
    assert len(project.stored()) == 4 and once(project).counts == {"stored": 3}


def test_a_job_that_is_named_after_its_script_says_so_once(project):
    project.job("job = Job.from_functions(preprocess=dict)")
    assert "named 'job', after its script" in once(project).stderr
    assert "after its script" not in once(project).stderr
    assert "after its script" not in once(project, "--from", "articles", "--job-name", "x").stderr


def test_export_gives_every_result_whatever_its_id_or_its_neighbours(project):
    garbled = bson.encode({"_id": "x", "text": "a", "other": "zz"}).replace(b"zz", b"\xff\xfe")
    project.db.articles.delete_many({})
    more = [*texts(*"a" * 600), {"_id": bson.MaxKey(), "text": "a"}, RawBSONDocument(garbled)]
    project.db.articles.insert_many(more)
    once(project, *IN_PLACE, "--fields", "text")
    assert len(project.cli("export", "--collection", "articles").lines) == 602


def test_a_user_needs_no_right_to_the_catalog_nor_to_list_the_source(project):
    with Mongod("--auth", tcp=True) as server:
        server.client.admin.command("createUser", "root", pwd="root", roles=["root"])
        admin = MongoClient(server.uri, username="root", password="root")
        db, reading = admin[project.db.name], ["find"]
        rights = {"articles": reading, "results": [*reading, "insert", "update", "remove"]}
        privileges = [
            {"resource": {"db": db.name, "collection": name}, "actions": actions}
            for name, actions in rights.items()
        ]
        admin.admin.command("createRole", "narrow", privileges=privileges, roles=[])
        admin.admin.command("createUser", "narrow", pwd="narrow", roles=["narrow"])
        project.environment["PIPELINE_MONGO__URI"] = f"mongodb://narrow:narrow@{server.host}"
        db.articles.insert_many(texts("a", "b", "c"))
        assert synced(project).counts == {"stored": 3}
        db.articles.delete_one({"_id": 0})
        assert synced(project).json["removed"] == 1
        assert len(project.cli("export").lines) == 2
        assert sorted(db.list_collection_names()) == ["articles", "results"]
        admin.close()
