import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pymongo.errors import BulkWriteError, PyMongoError

from pipeline.core.settings import MongoSettings
from pipeline.mongo.client import brief, connect, durable, is_outage
from tests.support.servers import ReplicaSet
from tests.support.waiting import wait_for

GATED = """
    class Results(Job):
        key = "id"

        def preprocess(self, record):
            if record["id"] == 2:
                raise ValueError("planted")
            if record["id"] >= 500:
                wait_for_file("go")
            return record

        def lookup(self, db, items):
            return join(db.products, items, on="id", into="product")
"""


def start_and_store_some(project, *flags):
    project.job(GATED)
    project.records(1000)
    run = project.start_run(*flags)
    run.wait_until(lambda: project.db.results.find_one(), "the first write")
    return run


def check_the_end(project, run):
    assert run.finish(1).counts == {"stored": 999, "failed": 1}
    assert [each["_id"] for each in project.stored()] == [n for n in range(1000) if n != 2]


def test_a_killed_server_is_waited_for_and_failures_are_readable_meanwhile(
    project, own_server, engine
):
    run = start_and_store_some(project)
    run.wait_to_say("planted")
    own_server.kill()
    project.write("go", "")
    run.wait_to_say("Waiting for MongoDB")
    assert [each["key"] for each in project.failures()] == [2]
    own_server.start()
    check_the_end(project, run)


def test_no_acknowledged_write_is_lost_when_a_standalone_server_is_killed(own_server):
    acknowledged = []

    def write(db, stopping):
        with contextlib.suppress(PyMongoError):
            while not stopping.is_set():
                acknowledged.append(db.results.insert_one({}).inserted_id)

    for _ in range(4):
        db = durable(connect(MongoSettings(uri=own_server.uri)))
        enough, stopping = len(acknowledged) + 200, threading.Event()
        with db.client, ThreadPoolExecutor() as threads:
            for _ in range(6):
                threads.submit(write, db, stopping)
            wait_for(lambda: len(acknowledged) > enough)  # noqa: B023
            own_server.kill()
            stopping.set()
            own_server.start()
    assert set(acknowledged) <= set(own_server.client.pipeline.results.distinct("_id"))


def test_a_frozen_server_is_not_taken_for_a_hanging_record(project, own_server):
    run = start_and_store_some(project, "--set", "limits.call_seconds=4")
    with own_server.frozen():
        project.write("go", "")
        run.wait_to_say("Waiting for MongoDB")
    check_the_end(project, run)


def test_a_primary_that_steps_down_loses_nothing(project):
    with ReplicaSet(2) as server:
        client, own_db = server.client, project.db
        project.use_server(server)
        project.db.products.insert_one({})
        run = start_and_store_some(project)
        before = client.primary

        def stepped_down():
            with contextlib.suppress(PyMongoError):
                if client.primary == before:
                    client.admin.command("replSetStepDown", 30, secondaryCatchUpPeriodSecs=5)
            return client.primary not in (None, before)

        wait_for(stepped_down, "a new primary")
        project.write("go", "")
        check_the_end(project, run)
        project.db = own_db


def test_an_outage_past_the_limit_ends_the_run_and_blames_nobody(project, own_server):
    run = start_and_store_some(project, "--set", "mongo.outage_seconds=1")
    own_server.kill()
    project.write("go", "")
    assert "mongo.outage_seconds" in run.finish(3).stderr
    assert {each["key"] for each in project.failures()} <= {2}
    own_server.start()
    assert project.run(status=1).counts["failed"] == 1
    assert len(project.stored()) == 999


@pytest.mark.parametrize("problem", ["refused us", "unreachable"])
def test_a_wrong_uri_exits_3_and_never_shows_the_password(project, mongod, problem):
    project.job(GATED)
    project.records(3)
    host = mongod.host if problem == "refused us" else mongod.host.replace("m.sock", "none.sock")
    run = project.run("--uri", f"mongodb://user:hunter2@{host}", status=3)
    assert problem in run.stderr and project.failures() == []
    kept = b"".join(file.read_bytes() for file in project.state.rglob("*") if file.is_file())
    assert "hunter2" not in run.stderr + project.cli("status", "--json").stdout
    assert b"hunter2" not in kept


def test_a_long_hook_call_after_a_short_outage_is_no_outage(project, own_server):
    project.job("""
        class Results(Job):
            def lookup(self, db, items):
                note("calls")
                wait_for_file("killed")
                db.products.find_one()
                time.sleep(7)  # Longer than the limit.
                return items
    """)
    project.records(1)
    run = project.start_run("--set", "mongo.outage_seconds=6")
    run.wait_until(lambda: project.notes("calls"))
    own_server.kill()
    project.write("killed", "")
    run.wait_to_say("Waiting for MongoDB")
    own_server.start()
    assert run.finish().counts == {"stored": 1}


def test_the_uris_timeout_is_for_the_hooks_queries_alone(project, mongod):
    project.job("""
        class Results(Job):
            def lookup(self, db, items):
                if {"id": 1} in items:
                    db.products.find_one({"$where": "sleep(3000) || true"})
                return items
    """)
    project.db.products.insert_one({})
    project.records(2)
    run = project.run("--uri", f"{mongod.uri}/?timeoutMS=400", status=1)
    assert run.counts == {"stored": 1, "failed": 1}
    assert len(project.cli("export", "--uri", f"{mongod.uri}/?timeoutMS=1").lines) == 1


def test_a_write_without_a_majority_says_so_and_not_that_its_key_is_taken():
    taken = {"index": 0, "code": 11000, "errmsg": "E11000 duplicate key"}
    unconfirmed = {"code": 64, "errmsg": "waiting for replication timed out"}
    error = BulkWriteError({"writeErrors": [taken], "writeConcernErrors": [unconfirmed]})
    assert is_outage(error) and "no majority" in brief(error)
