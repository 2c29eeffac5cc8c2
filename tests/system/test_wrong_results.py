"""Jobs that are right in a plain loop are right here."""

import signal
import sqlite3


def test_a_write_that_is_not_thread_safe_is_one_call_at_a_time(project):
    project.job("""
        def f4(result):
            total = int((HERE / "total").read_text())
            time.sleep(0.001)
            (HERE / "total").write_text(str(total + 1))

        job = Job.from_functions(write=f4, key="id")
    """)
    project.write("total", "0")
    project.records(2500)
    project.run()
    assert (project.folder / "total").read_text() == "2500"


def test_each_value_is_taken_as_it_is_handed_over(project):
    script = project.python("""
        import collections, json, numpy as np, pipeline

        small, large, shared = np.zeros(2), np.zeros(50_000), {}

        class Yields(pipeline.Job):
            def preprocess(self, record):
                for part in range(2):
                    shared["n"] = [record["n"] + part]
                    yield shared

        def f1(x):
            small[:] = large[:] = x["n"]
            return small, large

        class Rows(pipeline.Job):
            def infer(self, items):
                large[: len(items)] = [item["n"] for item in items]
                rows = (large[at : at + 1] for at in range(len(items)))
                return [collections.OrderedDict(row=row) for row in rows]

        class Lazy(pipeline.Job):
            def infer(self, items):
                for item in items:
                    shared["n"] = item["n"]
                    yield shared

        def f2(a):
            small[:] = a["n"]
            return small

        def results(job, count, **settings):
            return list(pipeline.map(job, ({"n": n} for n in range(count)), set=settings))

        assert results(Yields, 300) == [[{"n": [n]}, {"n": [n + 1]}] for n in range(300)]
        job = pipeline.Job.from_functions(f1, infer=lambda a: a[0][0] + a[1][-1])
        assert results(job, 300) == list(range(0, 600, 2))
        job = pipeline.Job.from_functions(lookup=f2, infer=lambda a, b: b[0])
        assert results(job, 300, workers={"lookup": 1}) == list(range(300))
        rows = results(Rows, 20_000, device={"streams": 4, "batch_size": 500})
        assert [each["row"][0] for each in rows] == list(range(20_000))
        assert results(Lazy, 300) == [{"n": n} for n in range(300)]
        print(json.dumps(list(pipeline.map(pipeline.Job, ["42", "{", 42]))))
    """)
    assert script.json == ["42", "{", 42]


def test_retry_keeps_the_settings_of_its_run_over_the_configs(project):
    project.job("""
        class Results(Job):
            key, merge = "id", True
            code: object = None

            def preprocess(self, record):
                (HERE / "mended").stat()
                return {"code": self.code}
    """)
    project.write("other.toml", 'job.merge = "upsert"\njob.options.code = "007"')
    project.records(2)
    project.run("--config", "other.toml", "--set", "job.merge=false", status=1)
    project.write("mended", "")
    assert project.cli("retry", "--json").counts == {"stored": 2}
    assert project.stored() == [{"_id": n, "code": "007"} for n in range(2)]
    assert "fields" not in project.db.results.find_one()["_pipeline"]["results"]


def test_a_stopped_rerun_keeps_the_failures_that_it_has_not_reached(project):
    project.job("""
        class Results(Job):
            key = "id"

            def preprocess(self, record):
                if record["id"] >= 50 and not (HERE / "mended").exists():
                    raise ValueError("planted")
                if record["id"] >= 200:
                    wait_for_file("go")
                return record
    """)
    project.records(400)
    project.run(status=1)
    project.write("mended", "")
    project.records({"id": n, "version": 2} for n in range(400))
    rerun = project.start_run()
    rerun.wait_until(lambda: project.db.results.count_documents({}) > 50)
    rerun.process.send_signal(signal.SIGINT)
    rerun.finish(130)
    listed = {each["key"] for each in project.failures()}
    assert listed | {each["_id"] for each in project.stored()} == set(range(400))
    assert listed >= set(range(200, 400))
    project.write("go", "")
    project.cli("retry")
    assert project.db.results.count_documents({"_id": {"$gte": 50}, "version": 2}) == 350
    assert project.cli("status", "--json").json["open_failures"] == 0


def test_the_database_in_the_uri_moves_nothing_and_is_pointed_out(project, own_server):
    del project.environment["PIPELINE_MONGO__DATABASE"]
    project.job("class Results(Job): pass")
    project.records(1)
    assert "--database shop" in project.run("--uri", f"{own_server.uri}/shop").stderr
    assert own_server.client.pipeline.results.count_documents({}) == 1


def test_a_record_that_exhausts_its_reader_fails_alone(project):
    project.job("class Results(Job):\n    key = 'id'")
    huge = '{"id": 1, "many": [' + "{}," * 10_000_000 + "{}]}"
    project.write("input.jsonl", f'{{"id": 0}}\n{huge}\n{{"id": 2}}\n')
    run = project.run("--set", f"limits.memory_bytes={2**28}", status=1)
    assert run.counts == {"stored": 2, "failed": 1}
    assert [(each["line"], each["stage"]) for each in project.failures()] == [(2, "input")]


def test_only_an_interruption_has_the_status_130(project):
    project.python("""
        import pipeline

        def records():
            yield {"id": 1}
            raise EOFError("the caller's own")

        try:
            pipeline.run(pipeline.Job, records())
        except EOFError:
            pass
    """)
    ledger = sqlite3.connect(project.state / "ledger.sqlite")
    assert ledger.execute("SELECT exit_status FROM runs").fetchall() == [(3,)]
    ledger.close()


def test_a_rerun_does_not_hold_the_records_that_fail_again(project):
    project.python("""
        import tracemalloc, pipeline

        class Fails(pipeline.Job):
            def preprocess(self, record):
                return {} if record["id"] < 10 else 1 / 0

        def records():
            return ({"id": n, "text": "x" * 20_000} for n in range(2000))

        pipeline.run(Fails, records())
        tracemalloc.start()
        assert pipeline.run(Fails, records()).failed == 1990
        assert tracemalloc.get_traced_memory()[1] < 1990 * 20_000 * 0.7
    """)
