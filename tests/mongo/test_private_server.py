import json

import psutil
import pytest
from pymongo import MongoClient

from tests.support.project import wait_until_gone


@pytest.fixture
def private(project):
    project.use_server(None)
    project.job("""
        class Results(Job):
            key = "id"

            def preprocess(self, record):
                note("started")
                wait_for_file("go")
                return record
    """)
    project.records(3)
    return project


def server_of(command):
    return command.wait_until(
        lambda: next((each for each in command.descendants() if is_mongod(each)), None), "mongod"
    )


def is_mongod(process):
    try:
        return process.name() == "mongod" and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_it_lives_as_long_as_its_last_user_and_keeps_its_data(private):
    run = private.start_run()
    run.wait_until(lambda: private.notes("started"))
    server = server_of(run)
    assert not server.net_connections("inet")
    holder = private.start("mongo")
    holder.wait_until(lambda: holder.stdout.endswith("\n"))
    private.write("go", "")
    assert "private MongoDB" in run.finish().stderr
    with MongoClient(holder.stdout.strip()) as client:
        assert client[private.db.name].results.count_documents({}) == 3
    holder.process.kill()
    wait_until_gone([server])
    assert private.cli("export").lines == [{"_id": n, "id": n} for n in range(3)]


def test_it_is_restarted_when_it_dies(private):
    private.environment["PIPELINE_STATE_DIR"] = str(private.folder / ("a long, 100% name " * 8))
    run = private.start_run()
    run.wait_until(lambda: private.notes("started"))
    server_of(run).kill()
    private.write("go", "")
    assert run.finish().counts == {"stored": 3}


def test_a_newer_folder_is_refused(private):
    private.write("state/mongo/format.json", json.dumps({"format": 2, "series": "9.0"}))
    assert "Upgrade pipeline" in private.run(status=3).stderr
