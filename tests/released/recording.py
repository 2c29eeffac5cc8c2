"""A database and a state folder as text, which can be put back in another place."""

import contextlib
import shutil
import sqlite3

from bson import json_util
from bson.binary import Binary, UuidRepresentation

from tests.released.steps import documents

_EXACT = json_util.CANONICAL_JSON_OPTIONS.with_options(
    uuid_representation=UuidRepresentation.STANDARD
)


def _places(project):
    """What differs from one project to the next, and what stands for it. SQL has bytes in hex."""
    folder = str(project.folder)
    return {folder: "<folder>", folder.encode().hex().upper(): "<folder in hex>"}


def write(project, file, value):
    text = (
        value if isinstance(value, str) else json_util.dumps(value, json_options=_EXACT, indent=1)
    )
    for place, mark in _places(project).items():
        text = text.replace(place, mark)
    file.write_text(text + "\n", encoding="utf-8")


def read(project, file):
    text = file.read_text(encoding="utf-8")
    for place, mark in _places(project).items():
        text = text.replace(mark, place)
    return json_util.loads(text, json_options=_EXACT) if file.suffix == ".json" else text


def save(project, folder):
    uuids = {each["name"]: each["info"]["uuid"] for each in project.db.list_collections()}
    write(project, folder / "uuids.json", uuids)
    write(project, folder / "documents.json", documents(project.db))
    with contextlib.closing(sqlite3.connect(project.state / "ledger.sqlite")) as ledger:
        [version] = ledger.execute("PRAGMA user_version").fetchone()
        lines = [*ledger.iterdump(), f"PRAGMA user_version = {version};"]
    write(project, folder / "ledger.sql", "\n".join(["PRAGMA journal_mode = WAL;", *lines]))
    for spool in project.state.glob("spool-*"):
        shutil.copytree(spool, folder / spool.name)


def restore_results(project, folder):
    db = project.db
    # A custom write's progress counts only for the very collection that it was made for.
    creations = [
        {"op": "c", "ns": f"{db.name}.$cmd", "ui": Binary.from_uuid(uuid), "o": {"create": name}}
        for name, uuid in read(project, folder / "uuids.json").items()
    ]
    db.client.admin.command("applyOps", creations)
    for name, stored in read(project, folder / "documents.json").items():
        if stored:
            db[name].insert_many(stored)


def restore_state(project, folder):
    project.state.mkdir(0o700)
    with contextlib.closing(sqlite3.connect(project.state / "ledger.sqlite")) as ledger:
        ledger.executescript(read(project, folder / "ledger.sql"))
    for spool in folder.glob("spool-*"):
        shutil.copytree(spool, project.state / spool.name)
