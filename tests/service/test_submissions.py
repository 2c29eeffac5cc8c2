"""`submit`, `cancel` and `retry` against a real daemon."""

import contextlib
import shutil

from pipeline.service.submissions import MOST_STRIKES
from pipeline.state.folder import StateFolder
from pipeline.state.ledger import Ledger
from tests.service.manager import gated


def test_a_warm_daemon_computes_only_what_is_new_in_a_growing_file(service, project):
    project.records(10)
    early = project.cli("submit", "input.jsonl")
    assert "warning: no daemon is running" in early.stderr
    assert "timed out" in project.cli("submit", "-", "--timeout", 0.1, stdin="", status=3).stderr
    daemon = service.start()
    service.wait_for_states("done", "done")
    consumers = daemon.workers("infer")

    project.write("inferred.notes", "")
    grown = [{"id": 0, "n": 2}, *({"id": n} for n in range(1, 13))]
    assert service.run(grown).counts == {"stored": 4, "unchanged": 9}
    assert sorted(map(int, project.notes("inferred"))) == [0, 10, 11, 12]
    assert service.run(grown, "--force").counts == {"stored": 13}
    assert service.run([]).counts == {}
    quiet = project.cli("submit", "input.jsonl")
    assert quiet.stdout + quiet.stderr == ""
    assert "own options" in project.cli("submit", "input.jsonl", "--option", "factor=3").stderr

    project.write("table.txt", "id;n\nx;5\n")
    own_settings = "input.format=csv", "input.delimiter=;", "input.types.n=int"
    flags = [word for setting in own_settings for word in ("--set", setting)]
    assert "1 stored" in project.cli("submit", "table.txt", "--wait", *flags).stdout
    assert service.values()["x"] == 5
    assert daemon.workers("infer") == consumers
    assert len(project.notes("loads")) == 1


def test_concurrent_submits_to_a_new_state_folder_all_count_and_run_in_order(service, project):
    files = [project.records([{"id": n}, {"id": "last", "n": n}], f"{n}.jsonl") for n in range(8)]
    submits = [project.start("submit", file, "--json") for file in files]
    ids = [each.finish().json["id"] for each in submits]
    assert sorted(ids) == list(range(1, 9))
    service.start()
    service.wait_for_states(*["done"] * 8)
    assert service.values() == dict.fromkeys(range(8), 1) | {"last": ids.index(8)}


def test_a_bad_submission_does_not_block_the_next(service, project):
    service.submit([{"id": "lost"}])
    shutil.rmtree(service.snapshots()[0])
    killer = service.submit([{"id": "killer"}])
    with contextlib.closing(Ledger(StateFolder(str(project.state)))) as ledger:
        for _ in range(MOST_STRIKES):  # What a daemon leaves that dies on it each time.
            assert ledger.claim(ledger.get(killer), "a target")
    service.submit([{"id": "elsewhere"}], "--job", "classify")
    service.submit([{"id": "next"}])
    daemon = service.start()
    service.wait_for_states("failed", "failed", "queued", "done")
    assert "set aside" in daemon.stderr
    shown = project.cli("status").stdout
    assert "Submission 3 is for a job that no daemon runs" in shown
    assert "2 failed: The daemon ended 10 times" in shown

    project.write("broken.parquet", "not Parquet")
    assert "broken.parquet" in project.cli("submit", "broken.parquet", "--wait", status=2).stderr
    hopeless = service.run([{"id": n, "needs": "fix"} for n in range(150)], status=3)
    assert "Stopped early" in hopeless.stderr
    project.write("fix", "")
    assert project.cli("retry", "--wait", "--json").counts == {"stored": 150}

    daemon.workers("infer")[0].kill()
    assert service.run([{"id": "last"}]).counts == {"stored": 1}
    assert set(service.values()) == {"next", "last", *range(150)}


def test_cancel_withdraws_a_queued_or_a_running_submission(service, project):
    daemon = service.start()
    project.records(gated(20, 0), "first.jsonl")
    waiter = project.start("submit", "first.jsonl", "--wait")
    service.wait_at_gate("go")
    project.cli("cancel", service.submit([{"id": "queued"}]))
    project.cli("cancel", 1)
    assert "cancelled" in waiter.finish(3).stderr
    daemon.wait_to_say("Submission 1 was cancelled")
    project.write("go", "")

    assert service.run([{"id": "next"}]).counts == {"stored": 1}
    assert service.states() == ["cancelled", "cancelled", "done"]
    assert not {0, "queued"} & set(service.values())
    assert len(project.notes("loads")) == 1
    daemon.wait_until(lambda: not service.snapshots(), "emptying the spool")
    assert "already ended" in project.cli("cancel", 3, status=2).stderr
    assert "no run or submission 9" in project.cli("cancel", 9, status=2).stderr


def test_retry_goes_through_the_daemon_and_never_brings_old_data_back(service, project):
    service.start()
    failing = [{"id": n, "needs": "fix"} for n in range(150)]
    assert service.run([*failing[:2], {"id": 2}], status=1).counts == {"stored": 1, "failed": 2}
    assert sorted(each["key"] for each in project.failures()) == [0, 1]
    assert project.cli("retry", "--wait", "--json", status=1).counts == {"failed": 2}
    service.run([{"id": 0, "n": 9}])
    project.write("fix", "")
    assert project.cli("retry", "--wait", "--json").counts == {"stored": 1}
    assert service.values() == {0: 9, 1: 1, 2: 1}
    assert "Nothing to retry" in project.cli("retry").stderr

    (project.folder / "fix").unlink()
    service.run([{**record, "n": 3} for record in failing], status=3)
    service.run([{"id": 0, "n": 10}])
    project.write("fix", "")
    assert "Later input has run" in project.cli("retry", 5, "--wait").stderr
    assert (service.values()[0], service.values()[1]) == (10, 3)


def test_retry_after_a_plain_run_needs_neither_daemon_nor_file(service, project):
    project.records([{"id": n, "needs": "fix"} for n in range(2)])
    project.run("--option", "factor=2", status=1)
    project.records([{"id": 0, "n": 9}])
    project.run("--option", "factor=2")
    (project.folder / "input.jsonl").unlink()
    project.write("fix", "")
    assert "not a submission" in project.cli("cancel", 1, status=2).stderr
    assert project.cli("retry", 1, "--json").counts == {"stored": 1}
    assert service.values() == {0: 18, 1: 2}
    assert service.status()["open_failures"] == 0


def test_history_and_snapshots_go_after_keep_days_but_what_retry_needs_stays(service, project):
    project.write("broken.parquet", "not Parquet")
    project.cli("submit", "broken.parquet")
    for records in ([{"id": 0, "needs": "fix"}], 0, 0):
        service.submit(records)
    daemon = service.start("--set", "daemon.keep_days=0")
    daemon.wait_until(lambda: [each["id"] for each in service.status()["submissions"]] == [2, 4])
    assert not service.snapshots()
    project.write("fix", "")
    assert project.cli("retry", 2, "--wait", "--json").counts == {"stored": 1}


def test_daemons_of_two_collections_share_a_state_folder(service, project):
    service.start("--collection", "other")
    service.submit(gated(1, 0))
    service.wait_at_gate("go")
    service.start()
    assert service.run([{"id": "mine"}], "--collection", "results").counts == {"stored": 1}
    project.write("go", "")
    service.wait_for_states("done", "done")
    assert (service.values("other"), service.values()) == ({0: 1}, {"mine": 1})
