"""One pass over a collection: `run --from` and `sync --once`."""

import datetime as dt
import uuid

import bson
import pytest
from bson.raw_bson import RawBSONDocument

from tests.sync.conftest import IN_PLACE, JOB, loud, once, texts


def test_ids_of_every_type_are_read_across_pages_and_settle(project, engine):
    odd = ["a", "$b", None, 1.5, True, b"x", {"a": 1}, bson.ObjectId(), uuid.uuid4(), bson.MinKey()]
    ids = [*range(2, 9000), *odd, dt.datetime(2020, 1, 1), bson.Decimal128("0.1"), bson.MaxKey()]
    project.db.articles.insert_many({"_id": each, "text": f"t{n}"} for n, each in enumerate(ids))
    assert once(project).counts == {"stored": len(ids)}
    assert loud(project) == {repr(d["_id"]): d["text"].upper() for d in project.stored("articles")}
    assert once(project, *IN_PLACE).counts == {"stored": len(ids)}
    assert loud(project, "articles") == loud(project)
    assert once(project, *IN_PLACE, command="sync").counts == {"unchanged": len(ids)}


def test_only_a_change_to_the_fields_that_are_read_recomputes(project):
    articles, flags = project.db.articles, (*IN_PLACE, "--fields", "text")
    articles.insert_many(texts("a", "b", "c"))
    assert once(project, *flags, "--limit", "2").counts == {"stored": 2}
    articles.update_one({"_id": 0}, {"$set": {"views": 1}})
    articles.update_one({"_id": 1}, {"$set": {"text": "drop"}})
    project.db.command("profile", 2)
    assert once(project, *flags).counts == {"stored": 1, "unchanged": 1, "dropped": 1}
    assert project.stored("articles") == [
        {"_id": 0, "text": "a", "loud": "A", "views": 1},
        {"_id": 1, "text": "drop"},
        {"_id": 2, "text": "c", "loud": "C"},
    ]
    pages = project.db.system.profile.find({"command.projection.text": 1}).to_list()
    assert pages and all("_id" in each["planSummary"] for each in pages)


def test_in_place_the_applications_writes_win(project):
    articles = project.db.articles
    articles.insert_many(texts("gate", "deleted", "edited", "claimed"))
    run = project.start("run", "--json", *IN_PLACE)
    run.wait_until(lambda: project.notes("gate"))
    articles.delete_one({"_id": 1})
    articles.update_one({"_id": 2}, {"$set": {"text": "new", "views": 1}})
    articles.update_one({"_id": 3}, {"$set": {"loud": "mine"}})
    project.write("go", "")
    assert run.finish(1).counts == {"stored": 2, "dropped": 1, "failed": 1}
    [failure] = project.failures()
    assert (failure["file"], failure["line"], failure["key"]) == ("articles", None, 3)
    assert "would overwrite 'loud'" in failure["error"]
    articles.update_one({"_id": 3}, {"$unset": {"loud": 1}, "$set": {"text": "freed"}})
    assert project.cli("retry", "--json").counts == {"stored": 1}
    assert once(project, *IN_PLACE).counts == {"stored": 1, "unchanged": 2}
    assert loud(project, "articles") == {"0": "GATE", "2": "NEW", "3": "FREED"}
    assert articles.find_one({"_id": 2})["views"] == 1


def test_sync_removes_what_has_gone_and_run_does_not(project, engine):
    articles, flags = project.db.articles, ("--from", "articles", "--where", '{"hidden": null}')
    articles.insert_many(texts("a", "b|c", "d", "e"))
    project.db.results.insert_one({"_id": "theirs"})
    assert once(project, *flags).counts == {"stored": 4}
    articles.delete_one({"_id": 1})
    articles.update_one({"_id": 2}, {"$set": {"hidden": True}})
    assert once(project, *flags).json["removed"] == 0
    synced = once(project, *flags, command="sync")
    assert (synced.counts, synced.json["removed"]) == ({"unchanged": 2}, 2)
    assert loud(project) == {"0": "A", "3": "E", "'theirs'": None}


def test_in_place_a_document_that_stops_matching_loses_only_our_fields(project):
    flags = *IN_PLACE, "--where", '{"lang": "en"}'
    project.db.articles.insert_many({**each, "lang": "en"} for each in texts("a", "b"))
    once(project, *flags, command="sync")
    project.db.articles.update_one({"_id": 1}, {"$set": {"lang": "de"}})
    assert once(project, *flags, command="sync").json["removed"] == 1
    assert project.db.articles.find_one({"_id": 1}) == {"_id": 1, "text": "b", "lang": "de"}


def test_a_source_that_looks_damaged_removes_nothing(project):
    articles = project.db.articles
    articles.insert_many(texts(*"a" * 300))
    once(project)
    articles.delete_many({"_id": {"$gte": 100}})
    assert "sync.max_removed_fraction" in once(project, command="sync", status=3).stderr
    for where, named in [("{lang: en", "{lang: en"), ('{"a": {"$nope": 1}}', "$nope")]:
        flags = "--from", "articles", "--where", where
        assert named in once(project, *flags, command="sync", status=2).stderr
    assert "'articles'" in once(project, "--from", "article", command="sync", status=2).stderr
    articles.delete_many({})
    assert "Nothing was removed" in once(project, command="sync").stderr
    assert len(project.stored()) == 300
    articles.insert_many(texts("a"))
    flags = "--from", "articles", "--set", "sync.max_removed_fraction=1"
    assert once(project, *flags, command="sync").json["removed"] == 299


def test_a_bad_document_fails_alone_and_waits_for_a_change(project):
    undecodable = bson.encode({"_id": 3, "text": "zz"}).replace(b"zz", b"\xff\xfe")
    project.db.articles.insert_many([*texts("a", "fail", "fail"), RawBSONDocument(undecodable)])
    assert once(project, command="sync", status=1).counts == {"stored": 1, "failed": 3}
    assert "cannot be decoded" in project.failures()[-1]["error"]
    project.write("mended", "")
    project.db.articles.update_one({"_id": 2}, {"$set": {"more": 1}})
    project.db.articles.delete_one({"_id": 3})
    counts = once(project, command="sync", status=1).counts
    assert counts == {"stored": 1, "unchanged": 1, "failed": 1}
    assert [each["key"] for each in project.failures()] == [1]
    assert project.cli("retry", "--json").counts == {"stored": 1}


def test_with_another_key_the_last_document_of_each_wins(project):
    project.job(JOB.format(attributes='key = "sku"'))
    project.db.articles.insert_many({**d, "sku": d["_id"] % 2} for d in texts("a", "b", "c"))
    assert once(project).counts == {"stored": 2, "duplicate": 1}
    project.db.articles.delete_many({"_id": {"$in": [1, 2]}})
    assert once(project, command="sync").json["removed"] == 1
    assert loud(project) == {"0": "A"}


def test_a_custom_write_is_told_of_nothing_that_has_gone(project):
    write = "def write(self, db, documents): note('written', len(documents))"
    project.job(JOB.format(attributes=write))
    project.db.articles.insert_many(texts("a", "b"))
    assert once(project).counts == {"stored": 2}
    project.db.articles.delete_one({"_id": 1})
    assert "own write" in once(project, command="sync").stderr
    assert sum(map(int, project.notes("written"))) == 2


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--from", "results"), "--in-place"),
        (("--from", "articles", "job.py"), "INPUT"),
        (("job.py", "--in-place"), "--from"),
        (("job.py", "--where", "{}"), "--from"),
    ],
)
def test_flags_that_cannot_go_together_are_refused(project, flags, said):
    assert said in once(project, *flags, status=2).stderr


def test_try_submit_and_python_read_a_collection(project, service):
    project.job(JOB.format(attributes=""))
    project.db.articles.insert_many(texts("a", "b", "c"))
    tried = project.cli("try", "--from", "articles", "--limit", "2", "--json").lines
    assert [(each["file"], each["line"]) for each in tried] == [("articles", None)] * 2
    daemon = service.start()
    flags = "--from", "articles", "--where", '{"_id": 0}', "--wait"
    assert once(project, *flags, command="submit").counts == {"stored": 1}
    daemon.process.terminate()
    daemon.finish()
    script = """
        import pipeline
        print(pipeline.run("job.py", from_="articles").stored)
        print(pipeline.sync("job.py", from_="articles", where={"_id": {"$gt": 0}}).removed)
    """
    assert project.python(script).stdout.split() == ["2", "1"]
