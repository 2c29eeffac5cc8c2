"""Start, stop, kill, reload and outage, as systemd would see them."""

import signal

from tests.service.manager import gated
from tests.support.project import title, wait_until_gone

SMALL_BATCHES = "--set", "device.batch_size=10"


def test_it_is_ready_only_once_the_model_is_and_the_watchdog_is_fed_throughout(service, project):
    service.write_job(load="wait_for_file('loaded')")
    daemon = service.start(ready=False)
    daemon.wait_until(lambda: project.notes("loads"))
    service.heard.clear()
    service.wait_to_hear("EXTEND_TIMEOUT_USEC=", times=2)
    assert "STATUS=Loading the model" in service.heard
    assert "READY=1" not in service.heard

    project.write("loaded", "")
    service.wait_to_hear("READY=1")
    stages = {title(each).removeprefix("pipeline: ") for each in daemon.workers()}
    assert stages >= {"input", "preprocess", "infer", "write"}
    service.wait_to_hear("STATUS=Idle")
    service.heard.clear()
    service.wait_to_hear("WATCHDOG=1", times=2)

    service.submit(gated(1, 0))
    service.wait_to_hear("STATUS=Submission 1: 0 of 1", times=2)
    second = project.cli("daemon", status=3)
    assert f"`pipeline daemon`, process {daemon.process.pid}" in second.stderr
    assert service.status()["daemon"]["pid"] == daemon.process.pid


def test_after_sigkill_it_resumes_from_the_snapshot_and_stores_each_record_once(service, project):
    daemon = service.start(*SMALL_BATCHES)
    service.submit(gated(3000, 2990))
    service.submit([{"id": 0, "n": 7}])
    project.write("input.jsonl", "overwritten")
    service.wait_at_gate("go")
    daemon.wait_until(service.values, "storing some")
    workers = daemon.descendants()
    daemon.process.kill()
    wait_until_gone([daemon.process, *workers])
    assert not service.status()["daemon"]["running"]
    assert service.states() == ["queued", "queued"]
    before = set(service.values())

    project.write("go", "")
    project.write("inferred.notes", "")
    daemon = service.start()
    service.wait_for_states("done", "done")
    assert service.values() == dict.fromkeys(range(3000), 1) | {0: 7}
    assert not before & set(map(int, project.notes("inferred")[:-1]))
    first = service.status()["submissions"][0]
    assert first["stored"] + first["unchanged"] == first["records"] == 3000
    daemon.wait_until(lambda: not service.snapshots(), "emptying the spool")
    assert not list(project.state.glob("scratch/*"))


def test_sigterm_finishes_the_work_in_flight_exits_0_and_the_rest_waits(service, project):
    daemon = service.start()
    service.submit(gated(20, 0))
    service.submit([{"id": "next"}])
    service.wait_at_gate("go")
    workers = daemon.descendants()
    service.signal(signal.SIGTERM, "STOPPING=1")
    project.write("go", "")
    daemon.finish(0)
    wait_until_gone(workers)
    assert 0 in service.values()
    assert set(service.values()) == set(map(int, project.notes("inferred")))

    daemon = service.start()
    service.wait_for_states("done", "done")
    assert len(service.values()) == len(project.notes("inferred")) == 21
    daemon.process.terminate()
    daemon.finish(0)


def test_a_reload_takes_the_new_job_and_config_and_a_broken_one_changes_nothing(service, project):
    daemon = service.start()
    breakages = {
        "SyntaxError": lambda: project.job("class"),
        "Unknown setting": lambda: project.write("config.toml", "colour = 1"),
        "no weights": lambda: service.write_job(5, load="raise OSError('no weights')"),
    }
    for number, (cause, breakage) in enumerate(breakages.items()):
        project.write("config.toml", "")
        breakage()
        service.signal(signal.SIGHUP, "READY=1")
        assert service.heard.index("RELOADING=1") < service.heard.index("READY=1")
        service.wait_to_hear("STATUS=Idle. The last reload failed")
        assert cause in daemon.stderr
        assert cause in service.status()["daemon"]["reload_error"]
        project.write("config.toml", "")
        assert service.run([{"id": number}]).counts == {"stored": 1}
    assert service.values() == {0: 1, 1: 1, 2: 1}

    service.submit(gated(3, 1), "--force")
    service.wait_at_gate("go")
    service.submit([{"id": 3}], "--collection", "results")
    old_workers = daemon.workers()
    service.write_job(version=2)
    project.write("config.toml", "job.collection = 'moved'\njob.options.factor = 10")
    service.signal(signal.SIGHUP, "RELOADING=1")
    service.wait_to_hear("STATUS=Submission 4", times=3)
    project.write("go", "")
    service.wait_for_states(*["done"] * 5)
    assert service.values("moved")[3] == 20
    assert service.status()["daemon"]["reload_error"] is None
    wait_until_gone(old_workers)


def test_it_rides_out_an_outage_at_start_and_in_a_submission(service, project, own_server):
    project.environment["PIPELINE_MONGO__OUTAGE_SECONDS"] = "0.1"  # Which is for `run` alone.
    own_server.kill()
    daemon = service.start()
    service.submit(gated(50, 0))
    service.wait_to_hear("STATUS=Waiting for MongoDB")
    assert "MongoDB" in service.status()["waiting_for"]
    own_server.start()

    service.wait_at_gate("go")
    own_server.kill()
    service.heard.clear()
    project.write("go", "")
    service.wait_to_hear("STATUS=Waiting for MongoDB", times=2)
    own_server.start()
    service.wait_for_states("done")
    assert len(service.values()) == 50
    assert service.status()["open_failures"] == 0

    own_server.kill()
    service.heard.clear()
    service.submit(1)
    service.wait_to_hear("STATUS=Waiting for MongoDB")
    daemon.process.terminate()
    daemon.finish(0)
    assert service.states() == ["done", "queued"]
    own_server.start()  # Or closing the test's own client would wait for it.


def test_a_wrong_config_or_no_uri_exits_2_and_is_an_error_to_the_journal(service, project):
    assert "Did you mean" in project.cli("daemon", "--set", "daemon.keep=1", status=2).stderr
    project.use_server(None)
    as_journal = 'JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2) exec "$@"'
    project.prefix = ["sh", "-c", as_journal, "sh"]
    assert project.cli("daemon", status=2).stderr.startswith("<3>error: The daemon needs mongo.uri")


def test_the_uri_comes_as_a_credential_and_may_name_the_private_server(service, project):
    project.use_server(None)
    credential = project.write("credentials/mongo-uri", "private\n")
    project.environment["CREDENTIALS_DIRECTORY"] = str(credential.parent)
    daemon = service.start()
    assert service.run(2).counts == {"stored": 2}
    assert len(project.cli("export").lines) == 2
    processes = daemon.descendants()
    daemon.process.terminate()
    daemon.finish(0)
    wait_until_gone(processes)
