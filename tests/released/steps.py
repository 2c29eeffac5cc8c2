"""What is done alike to a release, to record it, and to today's version, to compare."""

import contextlib
import re
import shutil
import signal
import socket
import sys
import urllib.request
from pathlib import Path

from pymongo import MongoClient

HERE = Path(__file__).parent
TABLE = "table.csv", "--set", "input.types.id=int", "--set", "input.types.price=decimal"
FRAGILE = "--job", "jobs.py:Fragile"
WITHOUT_MODELS = {
    "whole": ("input.jsonl", "--job", "jobs.py:Whole", "--option", "threshold=0.25"),
    "arrays": ("input.jsonl", "--job", "jobs.py:Arrays"),
    "keyless": ("input.jsonl", "--job", "jobs.py:Keyless"),
    "parts": ("input.jsonl", "--job", "jobs.py:Words"),
    "merged": ("input.jsonl", "--job", "jobs.py:Merged"),
    "own write": ("input.jsonl", "--job", "jobs.py:OwnWrite"),
    "functions": ("input.jsonl", "--job", "jobs.py:functions"),
    "table": (*TABLE, "--job", "jobs.py:Keyless", "--collection", "table"),
}
RUNS = WITHOUT_MODELS | {
    "embed": (*TABLE, "--job", "embed", "--key", "id"),
    "classify": (*TABLE, "--job", "classify", "--key", "id", "--option", 'keep=["price"]'),
    "subclass": (*TABLE, "--job", "jobs.py:Titled", "--key", "id"),
}


def furnish(project):
    shutil.copytree(HERE / "project", project.folder, dirs_exist_ok=True)
    project.environment["PIPELINE_DAEMON__KEEP_DAYS"] = "36500"  # A recording only gets older.
    project.environment["PIPELINE_DEVICE__USE"] = "cpu"


@contextlib.contextmanager
def private_server(project):
    """The ledger knows a job by its server's address, and only this one's is always the same."""
    project.environment["PIPELINE_MONGO__URI"] = "private"
    del project.environment["PIPELINE_MONGO__DATABASE"]
    holder = project.start("mongo")
    uri = holder.wait_until(lambda: holder.stdout.strip(), "the server's URI")
    shared = getattr(project, "db", None)
    try:
        with MongoClient(uri, uuidRepresentation="standard") as client:
            project.db = client.pipeline
            yield
    finally:
        project.db = shared
        holder.process.send_signal(signal.SIGINT)
        holder.finish(None)


def documents(db):
    return {name: db[name].find().sort("_id").to_list() for name in db.list_collection_names()}


def serve(project):
    """Starts a daemon, and returns it with its metrics' address once its backlog is done."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = f"127.0.0.1:{placeholder.getsockname()[1]}"
    daemon = project.start("daemon", *FRAGILE, "--set", f"daemon.metrics_address={address}")

    def is_idle():
        status = project.cli("status", "--json").json
        return status["devices"] and not status["backlog"]

    daemon.wait_until(is_idle, "the end of the backlog")
    return daemon, address


def stop(daemon):
    daemon.process.terminate()
    daemon.finish()


def offered(project):
    """A line for each name, flag, setting, JSON field and metric. It leaves a failure of each
    of a run and a submission in the ledger."""
    printed = {
        "try": project.cli("try", "input.jsonl", *FRAGILE, "--json", status=1).lines,
        "plan": project.cli("plan", "--json").json,
        "run": project.run(*FRAGILE, "--collection", "retried", status=1).json,
        "failures": project.failures(),
        "submit": project.cli("submit", "input.jsonl", *FRAGILE, "--json").json,
    }
    daemon, address = serve(project)
    printed["status"] = project.cli("status", "--json").json
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics") as page:
        metrics = re.findall(r"^# TYPE (pipeline_.*)", page.read().decode(), re.MULTILINE)
    stop(daemon)
    return {
        *project.spawn(sys.executable, "offered.py").finish().json,
        *(line for name, value in printed.items() for line in _fields(f"{name} --json ", value)),
        *(f"metric {each}" for each in metrics),
    }


def _fields(path, value):
    if isinstance(value, list):
        for each in value:
            yield from _fields(path, each)
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield f"{path}.{name}"
            yield from _fields(f"{path}.{name}", inner)
