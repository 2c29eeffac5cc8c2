"""The state folder: snapshots, formats, a full disk, and who may use it."""

import contextlib
import os
import random
import select
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from pipeline.core.errors import InputError
from pipeline.inputs.sources import find_sources
from pipeline.service.submissions import claim_next
from pipeline.state import ledger as ledgers
from pipeline.state import spool
from pipeline.state.doorbell import Doorbell
from pipeline.state.folder import StateFolder
from pipeline.state.ledger import FailedRecord, Ledger, Request
from tests.support.project import PIPELINE
from tests.support.waiting import wait_for

SERVICE, FEEDER, OUTSIDER = 61001, 61002, 61003  # Each with a group of that number.
# Other users may be unable to read the interpreter's folder, so the imports come first.
AS_USER = """
import contextlib, encodings.utf_8_sig, io, os, sys
import pipeline.core.config, pipeline.service.status, pipeline.state.doorbell, pipeline.state.spool
from pipeline.cli import app, main
with contextlib.redirect_stdout(io.StringIO()):
    app(["submit", "--help"], standalone_mode=False)
from pipeline.state import folder, ledger, spool
user, *groups = map(int, sys.argv.pop(1).split(","))
code = sys.argv.pop(1)
os.umask(0o077)
os.setgroups(groups)
os.setgid(user)
os.setuid(user)
exec(code)
"""


@pytest.fixture
def ledger(tmp_path):
    with contextlib.closing(Ledger(StateFolder(str(tmp_path / "state")))) as ledger:
        yield ledger


def snapshots(ledger):
    return list(spool.open_spool(ledger.state).iterdir())


@pytest.mark.parametrize("producer", ["appends", "renames", "rewrites"])
def test_a_snapshot_is_of_one_moment_or_is_refused(ledger, tmp_path, monkeypatch, producer):
    file, other, copy = tmp_path / "input.txt", tmp_path / "other.txt", shutil.copyfileobj
    file.write_text("old\n")

    def copy_while_the_producer_writes(*arguments):
        copy(*arguments)
        if producer == "renames":
            other.write_text("newer\n")
            other.replace(file)
        else:
            file.write_text("old\nmore\n" if producer == "appends" else "newer\n")

    monkeypatch.setattr(shutil, "copyfileobj", copy_while_the_producer_writes)
    request = Request(find_sources([file]))
    if producer == "rewrites":
        with pytest.raises(InputError, match="rewritten while"):
            spool.submit(ledger, request)
        assert ledger.entries() == snapshots(ledger) == []
    else:
        [copied] = spool.sources_of(ledger.state, ledger.get(spool.submit(ledger, request)).request)
        assert Path(copied.path).read_text() == "old\n"


def test_a_submit_is_left_alone_while_it_copies_and_swept_if_it_is_killed(ledger, project):
    with subprocess.Popen(
        [*PIPELINE, "submit", "-"],
        stdin=subprocess.PIPE,
        env=project.environment,
        cwd=project.folder,
    ) as submit:
        wait_for(lambda: list(project.state.glob("spool-*/*/0-stdin")), "the copy to start")
        spool.sweep(ledger, keep_days=0)
        assert len(snapshots(ledger)) == 1
        submit.kill()
    spool.sweep(ledger, keep_days=0)
    assert ledger.entries() == snapshots(ledger) == []


def test_a_kept_snapshot_can_be_submitted_as_a_folder_in_its_own_order(ledger, tmp_path):
    files = [tmp_path / f"{name}.txt" for name in "zyxwvutsrqpo"]
    for file in files:
        file.write_text(file.name)
    spool.submit(ledger, Request(find_sources(files)))
    again = find_sources(snapshots(ledger))
    assert [Path(each.path).read_text() for each in again] == [file.name for file in files]


def test_a_submission_is_claimed_once_and_a_resumed_retry_gets_its_records_back(ledger):
    def failure(run, row, key):
        return FailedRecord(run, row, "t", key.encode(), "f", 1, key, "infer", "e", "", b"", b"r")

    first = ledger.add("run", Request())
    ledger.add_failures([failure(first, 0, "a"), failure(first, 1, "b")])
    retry = ledger.get(ledger.add("submission", Request(retry=first)))
    assert ledger.claim(retry, "t")
    assert not ledger.claim(retry, "another")
    ledger.add_failures([failure(retry.id, 0, "b")])
    assert ledger.claim(ledger.get(retry.id), "t")
    assert {each.key for each in ledger.failures(first, "t")} == {"a", "b"}


def test_a_submit_rings_for_the_daemon_and_is_not_held_up_by_one_that_has_gone(ledger, project):
    Doorbell(ledger.state, "gone").close()
    with contextlib.closing(Doorbell(ledger.state, "idle")) as bell:
        project.cli("submit", project.records(1))
        assert select.select([bell.descriptor], [], [], 0)[0]
        bell.after_wait()
        assert bell.has_rung
        assert not select.select([bell.descriptor], [], [], 0)[0]


def test_a_newer_spool_or_ledger_is_refused(service, project):
    service.submit(1)
    (project.state / "spool-2").mkdir()
    for command in (["submit", "input.jsonl"], ["daemon"]):
        assert "spool-2 is in format 2" in project.cli(*command, status=3).stderr
    with contextlib.closing(sqlite3.connect(project.state / "ledger.sqlite")) as database:
        database.execute("PRAGMA user_version = 7")
    refusal = project.cli("status", status=3).stderr
    assert "ledger.sqlite is in format 7" in refusal
    assert "Upgrade" in refusal


def test_a_full_disk_gives_a_clear_error_and_no_half_submission(service, project):
    project.state.mkdir()
    mount = 'mount -t tmpfs -o size=1m,mode=700 none "$0" && echo mounted && exec sleep 1000'
    holder = project.spawn("sh", "-c", 'exec unshare -Urm sh -c "$0" "$1"', mount, project.state)
    wait_for(lambda: holder.stdout or not holder.running)
    if not holder.running:
        pytest.skip(f"no mount namespace here: {holder.stderr}")
    pid = holder.process.pid
    project.prefix = ["nsenter", f"-t{pid}", "-U", "-m", "--preserve-credentials", "--wd"]
    inside = Path(f"/proc/{pid}/root{project.state}")

    def refused(file):
        error = project.cli("submit", file, status=3).stderr
        return "is full" in error and "Traceback" not in error

    def fill_up():
        with contextlib.suppress(OSError):
            (inside / "filler").write_bytes(bytes(2**20))

    small = project.records(3, "small.jsonl")
    fill_up()
    assert refused(small)
    (inside / "filler").unlink()
    assert refused(project.records(200_000))
    fill_up()
    assert refused(small)
    (inside / "filler").unlink()
    assert not list(inside.glob("spool-*/*"))

    # This one fits the spool, but leaves the daemon no room to work on it.
    noise = random.Random(0).randbytes
    assert service.submit([{"id": noise(1000).hex()} for _ in range(300)]) == 1
    assert "is full" in project.cli("daemon", status=3).stderr
    assert project.cli("status", "--json").json["submissions"][0]["state"] == "queued"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_a_member_of_the_group_can_submit_and_an_outsider_can_do_nothing(service, project):
    def act(users, *arguments, code="main()", status=0):
        words = sys.executable, "-c", AS_USER, ",".join(map(str, users)), code, *arguments
        return project.spawn(*words).finish(status)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config, file = folder / "config.toml", folder / "input.jsonl"
        config.write_text("")
        file.write_text('{"id": 1}\n')
        project.state = state = folder / "state"
        state.mkdir()
        os.chown(state, SERVICE, SERVICE)
        for path, mode in {folder: 0o755, config: 0o644, file: 0o644, state: 0o2770}.items():
            path.chmod(mode)
        project.environment |= {"PIPELINE_STATE_DIR": str(state), "PIPELINE_CONFIG": str(config)}

        for _ in range(2):
            act([FEEDER, SERVICE], "submit", file)
        snapshot = next(state.glob("spool-*/*/0-input.jsonl"))
        read = f"print(open({str(snapshot)!r}).read(), end='')"
        assert act([SERVICE], code=read).stdout == file.read_text()
        act([SERVICE], "cancel", 1)
        sweep = f"spool.sweep(ledger.Ledger(folder.StateFolder({str(state)!r})), 0)"
        act([SERVICE], code=sweep)
        assert len(service.snapshots()) == 1

        assert "Join the group" in act([OUTSIDER], "submit", file, status=2).stderr
        assert "PermissionError" in act([OUTSIDER], code=read, status=1).stderr

        service.start()
        waited = act([FEEDER, SERVICE], "submit", file, "--wait", "--json")
        assert waited.counts == {"unchanged": 1}
        assert "warning" not in waited.stderr
        assert act([FEEDER, SERVICE], "status", "--json").json["daemon"]["running"]
        project.close()
        assert not [path for path in state.rglob("*") if path.stat().st_mode & 0o007]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_root_leaves_nothing_of_its_own_in_a_services_folder(project):
    project.use_server(None)
    project.job("class Results(Job): pass")
    with tempfile.TemporaryDirectory() as name:
        state = Path(name)
        project.environment["PIPELINE_STATE_DIR"] = name
        project.cli("submit", project.records(2))  # Before the folder is the service's.
        os.chown(state, SERVICE, SERVICE)
        state.chmod(0o2770)
        assert project.run().counts == {"stored": 2}
        assert len(project.cli("export").lines) == 2
        assert [path for path in state.rglob("*") if path.lstat().st_uid != SERVICE] == []
        assert (state / "ledger.sqlite").stat().st_mode & 0o060 == 0o060


def test_claiming_and_polling_decode_no_other_submission(ledger, monkeypatch):
    ids = [ledger.add("submission", Request()) for _ in range(50)]
    decoded, decode = [], ledgers._entry
    monkeypatch.setattr(ledgers, "_entry", lambda row: decoded.append(row[0]) or decode(row))
    presence = SimpleNamespace(target="t", serves=lambda job: True)
    assert claim_next(ledger, presence).id == ids[0]
    assert (ledger.state_of(ids[0]), ledger.state_of(ids[1])) == ("running", "queued")
    assert decoded == ids[:1]
