"""A sync that goes on, on a replica set and on a standalone."""

import signal

import pytest

from tests.support.servers import ReplicaSet
from tests.support.waiting import wait_for
from tests.sync.conftest import JOB, loud, texts

IN_PLACE = "--from", "articles", "--in-place"


@pytest.fixture
def follow(project, service):
    project.job(JOB.format(attributes=""))
    return lambda *flags: service.start(*(flags or ("--from", "articles")), command="sync")


def test_it_follows_inserts_edits_and_deletes_and_never_itself(project, service, mode, follow):
    articles = project.db.articles
    articles.insert_many(texts("a", "b", "fail"))
    sync = follow(*IN_PLACE, "--fields", "text")

    def becomes(*values):
        sync.wait_until(lambda: list(loud(project, "articles").values()) == list(values))

    becomes("A", "B", None)
    articles.update_one({"_id": 0}, {"$set": {"views": 1}})
    articles.replace_one({"_id": 1}, {"text": "c"})
    articles.insert_one({"_id": 3, "text": "d"})
    becomes("A", "C", None, "D")
    assert [each["key"] for each in project.failures()] == [2]
    project.write("mended", "")
    assert project.cli("retry", "--wait", "--json").counts == {"stored": 1}
    articles.update_one({"_id": 3}, {"$set": {"text": "drop"}})
    becomes("A", "C", "FAIL", None)
    assert sorted(project.notes("inferred")) == ["a", "b", "c", "d", "fail"]
    shown = sync.wait_until(lambda: service.status()["sync"])
    assert (shown["source"], shown["mode"]) == ("articles", mode)

    project.job(JOB.format(attributes="version = 2").replace("upper()", "upper() * 2"))
    service.signal(signal.SIGHUP, "READY=1")
    becomes("AA", "CC", "FAILFAIL", None)
    sync.process.terminate()
    sync.finish()


def test_an_older_version_never_lands_last(project, mode, follow):
    project.job(JOB.format(attributes="thread_safe = True"))
    project.db.articles.insert_many(texts("a"))
    sync = follow("--from", "articles", "--set", "device.streams=2")
    sync.wait_until(lambda: loud(project))
    project.db.articles.update_one({"_id": 0}, {"$set": {"text": "gate"}})
    sync.wait_until(lambda: project.notes("gate"))
    project.db.articles.update_one({"_id": 0}, {"$set": {"text": "new"}})
    project.db.articles.insert_one({"_id": 1, "text": "b"})
    if mode == "stream":
        sync.wait_until(lambda: loud(project) == {"0": "A", "1": "B"}, "a later change")
    project.write("go", "")
    sync.wait_until(lambda: loud(project) == {"0": "NEW", "1": "B"})


def test_it_resumes_from_its_place_and_rescans_after_a_drop(project, replica_set, follow):
    project.use_server(replica_set)
    articles = project.db.articles
    articles.insert_many(texts("a", "b"))
    sync = follow()
    sync.wait_to_say("2 stored")
    sync.process.terminate()
    sync.finish()
    articles.delete_one({"_id": 0})
    sync = follow()
    sync.wait_until(lambda: loud(project) == {"1": "B"})
    assert "from where the last sync stopped" in sync.stderr
    articles.rename("away")
    sync.wait_to_say("the collection was renamed")
    sync.wait_to_say("Nothing was removed")
    assert loud(project) == {"1": "B"}
    articles.insert_many(texts("c"))
    sync.wait_until(lambda: loud(project) == {"0": "C"})


def test_it_rescans_when_the_oplog_has_moved_past_it(project, follow):
    with ReplicaSet(1, "--oplogSize", "1", "--syncdelay", "1") as server:
        project.use_server(server)
        project.db.articles.insert_many(texts("a"))
        sync = follow()
        sync.wait_to_say("1 stored")
        sync.process.terminate()
        sync.finish()
        project.db.articles.update_one({"_id": 0}, {"$set": {"text": "b"}})
        edited = server.client.admin.command("hello")["operationTime"]

        def has_moved_past():
            project.db.filler.insert_one({"bytes": bytes(2**18)})
            return server.client.local["oplog.rs"].find_one()["ts"] > edited

        wait_for(has_moved_past)
        sync = follow()
        sync.wait_until(lambda: loud(project) == {"0": "B"})
        assert "the oplog has moved past" in sync.stderr
        project.close()


def test_it_goes_on_under_ray(project, one_node):
    one_node.serve(project)
    project.db.articles.insert_many(texts("a", "b"))
    sync = project.start("sync", "--from", "articles")
    sync.wait_until(lambda: len(loud(project)) == 2)
    project.db.articles.delete_one({"_id": 0})
    sync.wait_until(lambda: loud(project) == {"1": "B"})
