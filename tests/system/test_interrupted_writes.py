"""Writes that stop halfway, and writes that the server carries on with after their sender died."""

import pytest

from tests.support import serial
from tests.support.servers import Mongod
from tests.support.waiting import wait_for

REFUSED_HALFWAY = {"id": 1, "values": {"a": 1}, "parts": 2, "fails": "write"}


@pytest.fixture
def admin(project):
    with Mongod("--setParameter", "enableTestCommands=1") as server:
        project.use_server(server)
        project.job(serial.JOB)
        serial.forbid_planted_results(project.db)
        yield server.client.admin


def hinder(admin, command, mode, **how):
    data = {"failCommands": [command], **how}
    admin.command("configureFailPoint", "failCommand", mode=mode, data=data)


def under_way(admin, command):
    stages = [{"$currentOp": {}}, {"$match": {f"command.{command}": "results"}}]
    return admin.aggregate(stages).to_list()


def start_with_a_late_write(project, admin, command):
    late = {"blockConnection": True, "blockTimeMS": 6000}
    hinder(admin, command, {"times": 1}, namespace=project.db.results.full_name, **late)
    run = project.start_run()
    run.wait_until(lambda: under_way(admin, command), "the write")
    return run


def kill(run):
    run.process.kill()
    run.finish(None)


@pytest.mark.parametrize("earlier", [[], [{"id": 1, "values": {"a": 0}}]])
def test_parts_left_by_a_killed_run_are_not_taken_for_an_earlier_result(project, admin, earlier):
    project.records(earlier)
    project.run()
    before = project.stored()
    hinder(admin, "delete", "alwaysOn", closeConnection=True)
    project.records([REFUSED_HALFWAY])
    run = project.start_run()
    run.wait_to_say("Waiting for MongoDB")
    kill(run)
    assert len(project.stored()) == len(before) + 1
    hinder(admin, "delete", "off")
    assert project.run(status=1).counts == {"failed": 1}
    assert project.stored() == before


def test_a_dead_writers_insert_does_not_bring_back_parts_of_a_failed_record(project, admin):
    project.records([REFUSED_HALFWAY])
    run = start_with_a_late_write(project, admin, "insert")
    (writer,) = project.workers(run, "write")
    writer.kill()
    assert run.finish(1).counts == {"failed": 1}
    wait_for(lambda: not under_way(admin, "insert"))
    assert project.stored() == []


def test_a_dead_runs_write_does_not_overwrite_the_next_runs(project, admin):
    project.records([{"id": 1, "values": {"a": 0}}])
    project.run()
    project.records([{"id": 1, "values": {"a": 1}}])
    kill(start_with_a_late_write(project, admin, "update"))
    project.records([{"id": 1, "values": {"a": 2}}])
    project.run()
    wait_for(lambda: not under_way(admin, "update"))
    assert project.stored() == [{"_id": 1, "a": 2, "n": None}]


def test_a_drop_in_the_middle_of_a_write_is_not_the_records_fault(project, admin):
    project.records([{"id": 1, "values": {"a": 0}}])
    hinder(admin, "insert", {"times": 1}, errorCode=175, namespace=project.db.results.full_name)
    assert project.run().counts == {"stored": 1}
    assert admin.command("configureFailPoint", "failCommand", mode="off")["count"] == 1
