import contextlib
import os
import sys

import pytest
from hypothesis import settings

from pipeline.core import config
from pipeline.host import threads
from pipeline.models import cache
from tests.service.manager import Manager
from tests.support.cluster import Cluster
from tests.support.project import Project
from tests.support.servers import Mongod, ReplicaSet

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, print_blob=True)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def model_cache(tmp_path_factory, worker_id):
    """The test processes share one, and leave the developer's own alone."""
    own = tmp_path_factory.getbasetemp()
    os.environ[cache.ROOT_VARIABLE] = str((own if worker_id == "master" else own.parent) / "models")


@pytest.fixture(scope="session", autouse=True)
def no_thread_variables():
    """The developer's own would win over the limits that tests expect."""
    for name in threads.users_variables():
        del os.environ[name]


@pytest.fixture(scope="session")
def mongod():
    """Shared by the tests that leave their server in peace."""
    with Mongod() as server:
        yield server


@pytest.fixture
def project(tmp_path, mongod):
    with contextlib.closing(Project(tmp_path, mongod)) as project:
        yield project
    mongod.client.drop_database(project.db.name)


@pytest.fixture
def own_server(project):
    """A server for `project` alone, which the test may harm."""
    with Mongod() as server:
        project.use_server(server)
        yield server
        project.close()


@pytest.fixture(scope="session")
def replica_set():
    with ReplicaSet(1) as server:
        yield server


@pytest.fixture(scope="session")
def one_node():
    with Cluster(2) as cluster:
        yield cluster


@pytest.fixture(params=["local", pytest.param("ray", marks=pytest.mark.slow)])
def engine(request, project):
    """Runs the test on each engine. One that lists the engines itself is not marked slow."""
    if request.param == "ray":
        request.getfixturevalue("one_node").serve(project)
    return request.param


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty working folder, with no settings from outside and no imports left behind."""
    for name in os.environ:
        if name.startswith(("PIPELINE_", "XDG_", "CREDENTIALS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(config, "SYSTEM_CONFIG", tmp_path / "etc/config.toml")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(
            str(tmp_path)
        ):
            del sys.modules[name]


@pytest.fixture
def save(home):
    def write(name, text):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text, encoding="utf-8")
        return home / name

    return write


@pytest.fixture
def service(project):
    with contextlib.closing(Manager(project)) as manager:
        yield manager
