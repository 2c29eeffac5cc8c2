"""`run --profile` finds a slow line, whether it waits or computes."""

import os
import sys
from types import SimpleNamespace

import pytest

from pipeline.core.summary import Summary
from pipeline.protocol.messages import Line, Sampled
from pipeline.protocol.stages import Stage
from pipeline.runs.profile import add_hot_lines, hottest
from pipeline.runs.report import Report
from pipeline.scheduler.figures import Figures, StageFigures
from pipeline.scheduler.groups import Meter
from pipeline.workers import sampler

JOB = """
    import fractions

    class Results(Job):
        key = "id"
        slow: str = ""

        def preprocess(self, record):
            for _ in range(20 * (self.slow == "preprocess")):
                os.stat("/")  # The only line that gives up the GIL.
                sum(fractions.Fraction(n, 7) for n in range(2000))  # preprocess
            return record

        def lookup(self, db, items):
            time.sleep(0.3 * len(items) * (self.slow == "lookup"))  # lookup
            return items

        def infer(self, items):
            sum(range(10**7 * len(items) * (self.slow == "infer")))  # infer
            return items

        def write(self, db, documents):
            time.sleep(0.08 * len(documents) * (self.slow == "write"))  # write
"""


def check_finds(project, stage):
    file = project.job(JOB)
    project.records(16)
    run = project.run("--profile", "--option", f"slow={stage}")
    lines = file.read_text().splitlines()
    [number] = (n for n, line in enumerate(lines, 1) if line.endswith(f"# {stage}"))
    first = run.json["hot_lines"][0]
    assert first.pop("share") > 0.2
    assert first == {"file": str(file), "line": number, "function": f"Results.{stage}"}
    assert f"job.py:{number} in Results.{stage}  {lines[number - 1].strip()}" in run.stderr


@pytest.mark.parametrize("stage", ["preprocess", "lookup", "write"])
def test_a_slow_line_is_found_in(project, stage):
    check_finds(project, stage)


def test_a_slow_line_in_infer_is_found_on_each_engine(project, engine):
    check_finds(project, "infer")


@pytest.mark.parametrize(
    ("file", "module", "job_module", "is_its_own"),
    [
        ("/home/jo/helpers.py", "helpers", "job", True),
        (os.__file__, "os", "job", False),
        (pytest.__file__, "pytest", "job", False),
        (pytest.__file__, "pytest", "pytest.jobs", True),
        (f"{sampler._PACKAGE}mongo/join.py", "pipeline.mongo.join", "pipeline.jobs.embed", False),
        (f"{sampler._PACKAGE}jobs/text.py", "pipeline.jobs.text", "pipeline.jobs.embed", True),
        (f"{sampler._PACKAGE}jobs/text.py", "pipeline.jobs.text", "job", False),
    ],
)
def test_libraries_are_not_the_jobs_code_unless_it_is_one(file, module, job_module, is_its_own):
    assert sampler._is_the_jobs(file, module, job_module) == is_its_own


def test_code_that_a_library_generated_is_not_the_jobs():
    generated = eval("lambda: sys._getframe()", {"sys": sys, "__name__": "dataclasses"})
    frame = (lambda: generated())()
    assert sampler._place_of(frame, "job")[0] == __file__


def test_only_the_lines_that_matter_are_listed():
    hot, cold = Line("/a/job.py", 3, "f", "  slow()\n"), Line("/a/job.py", 4, "f", "")
    sampled = Sampled(1.0, {cold: 0.01, hot: 0.5}).plus(Sampled(1.0, {hot: 1.0}))
    add_hot_lines(summary := Summary(bottleneck="lookup"), hottest(sampled))
    assert summary.hot_lines == [{"file": "/a/job.py", "line": 3, "function": "f", "share": 0.75}]
    add_hot_lines(summary := Summary(bottleneck="write"), hottest(Sampled()))
    assert summary.as_json()["hot_lines"] == [] and "no slow line" in summary.verdict
    assert "hot_lines" not in Summary().as_json()


@pytest.mark.parametrize(("length", "ending"), [(100, "slow()"), (1000, "xxx...")])
def test_a_long_line_is_shown_whole_or_with_an_ellipsis(length, ending):
    line = Line("job.py", 3, "f", "x" * length + " = slow()")
    add_hot_lines(summary := Summary(), hottest(Sampled(1.0, {line: 1.0})))
    assert summary.verdict.endswith(ending)


def summed_up(summary, stage, busy, code):
    """The summary of a profiled run of 100 s, in which only one stage worked, on one line."""
    sampled, meters = Sampled(1.0, {Line("job.py", 3, "f", code): 1.0}), [Meter()]

    def figures():
        return Figures([StageFigures(stage, 1, 1, 0, meters[-1], "", sampled)], [], 0, None, "")

    resources = SimpleNamespace(cores=SimpleNamespace(value=8))
    scheduler = SimpleNamespace(figures=figures, resources=resources, devices=[])
    info = SimpleNamespace(custom_write=False, writes_raw=False, built_in=None)
    report = Report(SimpleNamespace(scheduler=scheduler, info=info, is_local=False), True)
    report.started -= 100
    meters.append(Meter(busy=busy, elapsed=100))
    report.sum_up(summary)
    return summary


def test_the_verdict_agrees_with_the_hot_line_and_with_the_table():
    summary = summed_up(Summary(9, 9), Stage.LOOKUP, 88.54, "time.sleep(1)")
    assert "Speeding up job.py:3" in summary.verdict and "index" not in summary.verdict
    assert f"busy {summary.stages[0]['busy']:.0%} of the time" in summary.verdict


@pytest.mark.parametrize("stored", [0, 1])
def test_setup_db_is_no_hot_line(stored):
    summary = summed_up(Summary(9, stored, 9 - stored), Stage.INPUT, 10, "db.a.create_index('b')")
    assert summary.hot_lines == [] and "create_index" not in summary.verdict


def test_a_collection_of_garbage_that_lets_other_threads_run_crashes_nothing(project):
    project.python("""
        import gc, os, threading, time
        from types import SimpleNamespace
        from pipeline.workers import sampler

        def deep(n):
            return deep(n - 1) if n else time.sleep(0)

        def work():
            while True:
                deep(9), deep(400)

        (worker := threading.Thread(target=work)).start()
        gc.callbacks.append(lambda *_: threading.current_thread() is worker or time.sleep(0))
        gc.set_threshold(3)
        sampler._is_the_jobs = lambda *_: False  # So that it walks the whole stack.
        board = SimpleNamespace(threads_at_work=lambda: [worker.ident])
        for _ in range(1000):
            sampler._current_lines(SimpleNamespace(job=None, board=board))
        os._exit(0 if gc.isenabled() else 1)
    """)


def test_a_job_in_a_script_has_its_lines_named_by_that_file(project):
    script = project.python("""
        import time
        import pipeline

        class Slow(pipeline.Job):
            def preprocess(self, record):
                time.sleep(0.02)
                return record

        records, flags = ({"n": n} for n in range(150)), {"set": ["workers.preprocess=1"]}
        [hottest, *_] = pipeline.run(Slow, records, profile=True, **flags).hot_lines
        print(hottest["file"], hottest["line"])
    """)
    assert script.stdout.endswith("script.py 7\n")
