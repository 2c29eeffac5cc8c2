"""A sync that goes on, on a replica set and on a standalone."""

import signal

import pytest

from tests.support.servers import ReplicaSet
from tests.support.waiting import wait_for
from tests.sync.conftest import IN_PLACE, JOB, loud, texts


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


@pytest.fixture
def streaming(project, replica_set):
    project.use_server(replica_set)
    project.db.articles.insert_many(texts("a", "b"))
    return project.db.articles


def test_an_applications_second_save_is_not_taken_for_our_own_write(project, streaming, follow):
    sync = follow(*IN_PLACE)
    sync.wait_to_say("2 stored")
    for text in "cd":  # The second time, the sync knows which fields are its own.
        copy = streaming.find_one({"_id": 0}) | {"text": text}
        for _ in range(2):
            streaming.update_one({"_id": 0}, {"$set": copy})
            sync.wait_until(lambda text=text: loud(project, "articles")["0"] == text.upper())
    assert project.notes("inferred")[2:] == [*"ccdd"]


def test_it_notices_what_no_event_tells_of(project, service, streaming, follow):
    sync = follow()
    sync.wait_to_say("2 stored")
    project.cli("recompute", "--where", '{"loud": "B"}')
    sync.wait_until(lambda: sorted(project.notes("inferred")) == [*"abb"])
    project.db.results.drop()
    sync.wait_until(lambda: loud(project) == {"0": "A", "1": "B"})
    assert "a collection was dropped" in sync.stderr


def test_a_bookmark_does_not_outlive_another_run_or_an_emptied_source(
    project, service, streaming, follow
):
    def stop(sync):
        sync.process.terminate()
        sync.finish()

    project.job(JOB.format(attributes="times: int = 1").replace("upper()", "upper() * self.times"))
    (sync := follow()).wait_to_say("2 stored")
    stop(sync)
    project.cli("run", "--from", "articles", "--option", "times=2")
    (sync := follow()).wait_until(lambda: loud(project) == {"0": "A", "1": "B"})
    assert "where the last sync stopped" not in sync.stderr
    sync.wait_until(lambda: service.status()["sync"]["lag_seconds"] == 0)
    with streaming.database.client.start_session() as session:
        session.with_transaction(lambda _: streaming.delete_many({}, session=session))
    sync.wait_to_say("Nothing was removed. The source has no records")
    assert service.status()["sync"]["lag_seconds"] > 0
    stop(sync)
    sync = follow()
    sync.wait_to_say("Nothing was removed")
    streaming.insert_one({"_id": 5, "text": "c"})
    sync.wait_until(lambda: loud(project) == {"5": "C"})


def test_a_refused_pass_is_made_again_once_a_slow_import_has_ended(project, streaming, follow):
    streaming.insert_many(documents := [{"_id": n, "text": "a"} for n in range(2, 300)])
    (sync := follow()).wait_to_say("300 stored")
    project.db.loading.insert_many(documents[:10])
    project.db.loading.rename("articles", dropTarget=True)
    sync.wait_to_say("290 of 300 results would go")
    streaming.insert_many(documents[10:])
    sync.wait_until(lambda: len(project.stored()) == 298)


def test_a_stream_makes_a_pass_now_and_then(project, streaming, follow):
    streaming.update_many({}, [{"$set": {"due": {"$add": ["$$NOW", 3000]}}}])
    where = "--where", '{"$expr": {"$lt": ["$due", "$$NOW"]}}'
    sync = follow("--from", "articles", *where, "--set", "sync.rescan_seconds=1")
    sync.wait_until(lambda: loud(project) == {"0": "A", "1": "B"})


def test_a_reload_that_stops_early_holds_no_document_back(project, service, streaming, follow):
    streaming.insert_many({"_id": n, "text": "a"} for n in range(2, 1500))
    (sync := follow()).wait_to_say("1,500 stored")
    failing = JOB.replace('record["text"] == "fail"', 'record["_id"] < 150')
    project.job(failing.format(attributes="version = 2").replace("upper()", "upper() * 2"))
    service.signal(signal.SIGHUP, "READY=1")
    sync.wait_to_say("Stopped early")
    sync.wait_until(lambda: project.db.results.count_documents({"loud": "AA"}) == 1350)
    streaming.update_many({"_id": {"$gte": 150}}, {"$set": {"text": "b"}})
    sync.wait_until(lambda: project.db.results.count_documents({"loud": "BB"}) == 1350)


def test_a_dropped_record_is_not_run_again_in_every_rescan(project, follow):
    noting = '            note("seen", record["text"])\n            if "|" in'
    project.job(JOB.format(attributes="").replace('            if "|" in', noting))
    project.db.articles.insert_many(texts("drop", "a"))
    sync = follow("--from", "articles", "--set", "sync.rescan_seconds=0.1")
    for count, text in enumerate("bcd", 2):
        project.db.articles.insert_one({"_id": count, "text": text})
        sync.wait_until(lambda count=count: len(loud(project)) == count)
    assert project.notes("seen").count("drop") == 1
