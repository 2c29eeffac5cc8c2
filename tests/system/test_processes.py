import signal

import pytest

from tests.support.project import wait_until_gone

# Each stage's worker stays in its hook until the test has dealt with it.
HELD = """
    def hold(stage, items):
        if any(item["id"] == 50 for item in items):
            note(stage, os.getpid())
            wait_for_file(f"release-{stage}")
        return items

    class Results(Job):
        key = "id"

        def preprocess(self, record):
            note("preprocessed", record["id"])
            return hold("preprocess", [record])[0]

        def lookup(self, db, items):
            return hold("lookup", items)

        def load_model(self, device):
            note("loads")

        def infer(self, items):
            return hold("infer", items)
"""
HOLDING = "preprocess", "lookup", "infer"


def held_in(project, run, stage):
    def holders():
        return [each for each in project.workers(run) if str(each.pid) in project.notes(stage)]

    return run.wait_until(holders, f"a call of {stage}")[0]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_worker_is_replaced_alone_and_no_record_is_blamed(project, engine, number):
    project.job(HELD)
    project.records(100)
    # When the template dies, the kernel sends its stopped children SIGHUP and SIGCONT. If they
    # inherited an ignored SIGHUP, as under nohup, they would go on working and need no replacing.
    project.prefix = [*project.prefix, "env", "--default-signal=HUP"]
    run = project.start_run()
    for stage in HOLDING:
        victims = [held_in(project, run, stage)]
        if stage == "lookup":
            victims += project.workers(run, "write") + project.workers(run, "template")
        for victim in victims:
            victim.send_signal(number)
        wait_until_gone(victims)
        project.write(f"release-{stage}", "")
    assert run.finish().counts == {"stored": 100}
    assert project.stored() == [{"_id": n, "id": n} for n in range(100)]
    assert len(project.notes("loads")) == 2, "only the consumer's own death may reload the model"


@pytest.mark.parametrize("hangup", ["default", "ignore"])
def test_a_worker_that_is_stopped_when_its_template_dies_holds_nothing_up(project, hangup):
    project.job(HELD)
    project.records(100)
    project.write("release-preprocess", "")
    project.prefix = ["env", f"--{hangup}-signal=HUP"]
    run = project.start_run()
    worker = held_in(project, run, "lookup")
    template = worker.parent()
    run.process.suspend()  # So that the template dies before the supervisor sees the worker.
    worker.suspend()
    run.wait_until(lambda: worker.status() == "stopped")
    template.kill()
    wait_until_gone([template])
    run.process.resume()
    for stage in HOLDING[1:]:
        project.write(f"release-{stage}", "")
    assert run.finish().counts == {"stored": 100}


@pytest.mark.parametrize(
    ("engine", "number"),
    [
        ("local", signal.SIGKILL),
        ("local", signal.SIGINT),
        pytest.param("ray", signal.SIGKILL, marks=pytest.mark.slow),
    ],
    indirect=["engine"],
)
def test_the_supervisors_end_leaves_no_orphan_and_the_next_run_does_the_rest(
    project, engine, number
):
    project.job(HELD)
    for stage in HOLDING[1:]:
        project.write(f"release-{stage}", "")
    project.records(2000)
    run = project.start_run("--set", "workers.preprocess=2")
    run.wait_until(lambda: project.notes("preprocess") and project.db.results.find_one())
    family = run.descendants() + project.workers(run)
    run.process.send_signal(number)
    run.finish(130 if number == signal.SIGINT else None)
    wait_until_gone(family)
    done = {str(each["_id"]) for each in project.stored()}
    project.write("release-preprocess", "")
    project.write("preprocessed.notes", "")
    counts = project.run().counts
    assert counts["unchanged"] >= len(done) and counts["stored"] + counts["unchanged"] == 2000
    assert done.isdisjoint(project.notes("preprocessed"))
    assert len(project.stored()) == 2000


@pytest.mark.parametrize("kills", [11, 12])
def test_a_killed_reader_starts_again_but_not_without_end(project, kills):
    project.job(f"""
        import sys

        def die_on_opening_the_input(event, arguments):
            opening = event == "open" and str(arguments[0]).endswith("input.jsonl")
            if opening and len((HERE / "kills.notes").read_text()) < {kills}:
                note("kills")
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(die_on_opening_the_input)

        class Results(Job):
            def setup_db(self, db):  # With this hook, the reader imports the job.
                pass
    """)
    project.write("kills.notes", "")
    project.records(5)
    if kills == 12:
        assert "reader keeps dying" in project.run(status=3).stderr
    assert project.run().counts == {"stored": 5}
    assert len(project.notes("kills")) == kills


def test_a_second_run_of_the_job_is_refused_and_names_the_first(project):
    project.job(HELD)
    project.records(100)
    first = project.start_run()
    held_in(project, first, "preprocess")
    assert f"process {first.process.pid}" in project.run(status=3).stderr
    project.records(3, "other.jsonl")
    assert project.cli("run", "other.jsonl", "--json", "--collection", "b").counts == {"stored": 3}


def test_a_worker_that_leaks_is_recycled(project):
    project.job("""
        LEAK = []

        class Results(Job):
            key = "id"

            def preprocess(self, record):
                LEAK.append(b"x" * 2**19)
                time.sleep(0.002)
                return {"leaked": len(LEAK) * 2**19}
    """)
    project.records(2500)
    run = project.run("--set", f"limits.memory_bytes={2**29}", "--set", "workers.preprocess=1")
    assert run.counts == {"stored": 2500} and "Recycling a preprocess worker" in run.stderr
    assert max(each["leaked"] for each in project.stored()) < 2**29


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise OSError('no weights')", "no weights"),
        ("os.abort()", "SIGABRT"),
        ("time.sleep(600)", "limits.load_seconds"),
    ],
)
def test_a_model_that_will_not_load_ends_the_run_and_blames_no_record(project, body, cause):
    project.job(f"""
        class Results(Job):
            def load_model(self, device):
                {body}

            def infer(self, items):
                return items
    """)
    project.records(5)
    flags = ["--set", "limits.load_seconds=5"] * ("sleep" in body)
    assert cause in project.run(*flags, status=3).stderr
    assert project.failures() == []
