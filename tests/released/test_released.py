"""An upgrade loses nothing, recomputes nothing and takes no name away."""

import contextlib
import sqlite3

import pytest

from pipeline.mongo.documents import CATALOG
from pipeline.state import schema
from tests.released import recording, steps

RECORDINGS = sorted((steps.HERE / "recordings").iterdir())
# Unset, it now stands for this very quote, with a check for stray ones.
SPELT_OTHERWISE = {"setting input.quote = '\"'"}
pytestmark = pytest.mark.parametrize("release", RECORDINGS, ids=lambda folder: folder.name)


@pytest.fixture
def upgraded(project, release):
    steps.furnish(project)
    recording.restore_results(project, release)
    return project


@pytest.fixture
def whole(project, release):
    """With the release's state folder too."""
    steps.furnish(project)
    recording.restore_state(project, release)
    with steps.private_server(project):
        recording.restore_results(project, release)
        yield project


def test_every_name_flag_setting_json_field_and_metric_is_still_there(project, release):
    steps.furnish(project)
    before = set(recording.read(project, release / "offered.txt").splitlines())
    now = steps.offered(project)
    assert before - now <= SPELT_OTHERWISE
    # A user's job may already have an option or a method of any new name.
    assert {line for line in now - before if line.startswith("Job.")} == set()


def test_results_of_every_kind_rerun_as_unchanged(upgraded, release):
    for name, words in steps.RUNS.items():
        counts = upgraded.cli("run", *words, "--json").counts
        assert counts.keys() - {"dropped"} == {"unchanged"}, name
    _assert_same_documents(upgraded, release)


def test_they_are_unchanged_on_either_engine(upgraded, engine):
    assert upgraded.cli("run", *steps.RUNS["own write"], "--json").counts == {"unchanged": 3}


def test_recomputing_them_stores_the_same_documents(upgraded, release):
    for name, words in steps.WITHOUT_MODELS.items():
        assert "stored" in upgraded.cli("run", *words, "--force", "--json").counts, name
    _assert_same_documents(upgraded, release)


def test_the_ledger_opens_whole_and_is_migrated(upgraded, release):
    recording.restore_state(upgraded, release)
    history = recording.read(upgraded, release / "history.json")
    status = upgraded.cli("status", "--json").json
    found = status | {"failures": {id: upgraded.failures(id) for id in history["failures"]}}
    assert _as_in(history, found) == history
    with contextlib.closing(sqlite3.connect(upgraded.state / "ledger.sqlite")) as ledger:
        assert ledger.execute("PRAGMA user_version").fetchone() == (schema.FORMAT,)
    upgraded.cli("report", history["runs"][-1]["id"])
    assert "not yet" in (upgraded.folder / "report.html").read_text()


def test_what_waited_in_the_spool_and_what_had_failed_is_run_without_its_files(whole, release):
    for name in ("input.jsonl", "table.csv"):
        (whole.folder / name).unlink()
    whole.write("mended", "")
    of_run, of_submission = recording.read(whole, release / "history.json")["failures"]
    assert whole.cli("retry", of_run, "--json").counts == {"stored": 1}
    daemon, _ = steps.serve(whole)
    assert whole.cli("retry", of_submission, "--wait", "--json").counts == {"stored": 1}
    steps.stop(daemon)

    status = whole.cli("status", "--json").json
    assert [each["state"] for each in status["submissions"]] == [
        "done",
        "done",
        "cancelled",
        "done",
    ]
    assert status["open_failures"] == 0
    assert [each["_id"] for each in whole.stored("retried")] == [1, 2, "three"]
    stored = {each["_id"]: each for each in whole.stored("fragile")}
    assert list(stored) == [1, 2, 10, 11, "three"]
    assert (stored[2]["seen"].year, str(stored[10]["price"].to_decimal())) == (2024, "1.50")


def _assert_same_documents(project, release):
    """The bookkeeping may gain fields, and a fingerprint takes in an option that is an object."""
    before, now = recording.read(project, release / "documents.json"), steps.documents(project.db)
    assert now.keys() - {CATALOG} == before.keys() - {CATALOG}
    before.pop(CATALOG, None)
    for name, documents in before.items():
        for old, new in zip(documents, now[name], strict=True):
            old_marks, new_marks = old.pop("_pipeline", {}), new.pop("_pipeline", {})
            assert new == old
            old_marks.get("keyless", {}).pop("fp", None)
            assert _as_in(old_marks, new_marks) == old_marks


def _as_in(model, value):
    """Without the fields that have been added since."""
    if isinstance(model, dict):
        return {name: _as_in(inner, value[name]) for name, inner in model.items()}
    if isinstance(model, list):
        return [_as_in(*pair) for pair in zip(model, value, strict=True)]
    return value
