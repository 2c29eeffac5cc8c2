"""`run --profile` finds a slow line, whether it waits or computes."""

import os
import sys
from types import SimpleNamespace

import pytest

from pipeline.core.summary import Summary
from pipeline.protocol.messages import Line, Sampled
from pipeline.runs.profile import add_hot_lines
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
    hottest = run.json["hot_lines"][0]
    assert hottest.pop("share") > 0.2
    assert hottest == {"file": str(file), "line": number, "function": f"Results.{stage}"}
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


def test_only_the_bottlenecks_lines_that_matter_are_listed():
    hot, cold = Line("/a/job.py", 3, "f", "  slow()\n"), Line("/a/job.py", 4, "f", "")
    sampled = Sampled(1.0, {cold: 0.01, hot: 0.5}).plus(Sampled(1.0, {hot: 1.0}))
    stages = {"lookup": sampled, "write": Sampled()}
    figures = SimpleNamespace(
        stages=[SimpleNamespace(stage=k, sampled=v) for k, v in stages.items()]
    )
    add_hot_lines(summary := Summary(bottleneck="lookup"), figures)
    assert summary.hot_lines == [{"file": "/a/job.py", "line": 3, "function": "f", "share": 0.75}]
    add_hot_lines(summary := Summary(bottleneck="write"), figures)
    assert summary.as_json()["hot_lines"] == [] and "No line of the job" in summary.verdict
    assert "hot_lines" not in Summary().as_json()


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
