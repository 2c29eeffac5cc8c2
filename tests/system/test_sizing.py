"""Sizing with real processes. Slowness is planted as sleep, which a busy host cannot hide."""

import json
import os
import sys
from random import Random

import pytest

CORES = len(os.sched_getaffinity(0))
EVERY_STAGE = """
    class Results(Job):
        key = "id"
        thread_safe = True
        slow: str = ""
        def pause(self, stage, count):
            time.sleep(0.01 * count * (stage == self.slow))
        def preprocess(self, record):
            self.pause("preprocess", 1)
            return record
        def lookup(self, db, items):
            self.pause("lookup", len(items))
            return items
        def infer(self, items):
            self.pause("infer", len(items))
            return items
        def write(self, db, documents):
            self.pause("write", len(documents))
"""


def table(command):
    """The closing table, as stage: (workers, busy, starved, blocked)."""
    lines = command.stderr.partition("stage      workers")[2].splitlines()[1:]
    rows = [line.replace("%", "").split() for line in lines if line.endswith("%")]
    return {name: tuple(map(int, figures)) for name, *figures in rows}


@pytest.mark.parametrize("stage", ["preprocess", "lookup", "infer", "write"])
def test_a_slow_stage_is_named(project, stage):
    project.job(EVERY_STAGE)
    project.records(400)
    # A busy disk can make any write slow, and the first above all.
    project.db["results.pipeline"].insert_one({})
    workers = {"preprocess": 1, "lookup": 8, "write": 32} | {stage: 1}
    flags = [f"--set=workers.{name}={count}" for name, count in workers.items() if name != "infer"]
    run = project.run(f"--option=slow={stage}", "--set=device.streams=1", *flags)
    assert run.json["bottleneck"] == stage, run.stderr
    assert f"{stage} is the bottleneck" in run.stderr and "would help" in run.stderr
    assert len(table(run)) == 5
    assert all(98 <= sum(shares) <= 102 for _, *shares in table(run).values())


def test_a_slow_input_is_named(project):
    project.job(EVERY_STAGE)
    script = project.python("""
        import time, pipeline, job
        def records():
            for n in range(400):
                time.sleep(0.01)
                yield {"id": n}
        print(pipeline.run(job.Results, records()).verdict)
    """)
    assert script.stdout.startswith("input is the bottleneck"), script.stdout


def test_a_pool_that_is_kept_from_its_core_is_not_said_to_be_waiting(project):
    project.prefix = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    project.job("""
        class Results(Job):
            def preprocess(self, record):
                until = time.process_time() + 0.004
                while time.process_time() < until:
                    pass
                return record
    """)
    project.records(100)
    project.spawn("nice", "-n", "3", sys.executable, "-c", "while True: pass")
    run = project.run()
    assert "with other programs" in run.stderr and "less other work" in run.stderr, run.stderr


def test_batches_fill_most_of_a_hidden_memory_limit_and_nothing_is_lost(project):
    project.job("""
        class Results(Job):
            key = "id"
            def length(self, item):
                return item["tokens"]
            def infer(self, items):
                lengths = [item["tokens"] for item in items]
                if max(lengths) * len(lengths) > 6000:
                    note("overflows")
                    raise RuntimeError("CUDA out of memory")
                time.sleep(0.01)
                note("batches", sum(lengths))
                return items
    """)
    random = Random(0)
    lengths = [min(512, 1 + int(random.lognormvariate(4, 0.9))) for _ in range(20_000)]
    project.records({"id": n, "tokens": length} for n, length in enumerate(lengths))
    # Else a stalled disk starves the device, and it rightly takes what little there is.
    assert project.run("--set=device.flush_seconds=60").counts == {"stored": len(lengths)}
    assert [document["tokens"] for document in project.stored()] == lengths
    batches = list(map(int, project.notes("batches")))
    assert project.notes("overflows") and sum(batches) == sum(lengths)
    assert sum(batches) / len(batches) >= 0.6 * 6000, batches


def test_two_consumers_are_both_kept_at_work(project):
    project.job("""
        class Results(Job):
            key = "id"
            def load_model(self, device):
                note("loaded")
                while len((HERE / "loaded.notes").read_text()) < 2:
                    time.sleep(0.01)
            def infer(self, items):
                time.sleep(0.002 * len(items))
                return [{"consumer": os.getpid()} for _ in items]
    """)
    project.write("config.toml", '[device]\nuse = ["cpu", "cpu"]')
    project.records(2000)
    assert project.run().counts == {"stored": 2000}
    shares = project.db.results.aggregate([{"$sortByCount": "$consumer"}]).to_list()
    assert len(shares) == 2 and shares[1]["count"] >= 400


def test_it_works_on_one_core(project):
    project.prefix = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    project.job(EVERY_STAGE)
    project.records(300)
    plan = project.cli("plan", "--json").json
    assert plan["cores"] == {"value": 1, "reason": "the affinity mask"}
    assert plan["workers"]["preprocess"]["value"] == 1
    assert project.run().counts == {"stored": 300}


def test_explicit_settings_win(project):
    project.job("""
        import threading
        class Results(Job):
            thread_safe = True
            def preprocess(self, record):
                time.sleep(0.005)
                return {"pool": os.getpid()}
            def lookup(self, db, items):
                with ONE_READER:
                    time.sleep(0.002 * len(items))
                return items
            def infer(self, items):
                time.sleep(0.01)
                call = {"batch": len(items), "lane": threading.get_ident()}
                return [item | call for item in items]
        class OneReader:
            lock = threading.Lock()
            def __enter__(self):
                assert self.lock.acquire(blocking=False)
            def __exit__(self, *_):
                self.lock.release()
        ONE_READER = OneReader()
    """)
    settings = (
        "[workers]\npreprocess = 3\nlookup = 1\nwrite = 2\n[device]\nbatch_size = 5\nstreams = 1"
    )
    project.write("config.toml", settings)
    project.records(1000)
    run, results = project.run(), project.db.results
    assert [table(run)[stage][0] for stage in ("preprocess", "lookup", "write")] == [3, 1, 2]
    assert len(results.distinct("pool")) == 3 and len(results.distinct("lane")) == 1
    assert max(results.distinct("batch")) == 5


def test_reader_threads_grow_while_lookups_mostly_wait(project):
    project.job("""
        import threading
        class Results(Job):
            def lookup(self, db, items):
                note("readers", f"{os.getpid()} {threading.get_ident()}")
                time.sleep(0.02 * len(items))
                return items
    """)
    project.records(50_000)
    run = project.start_run()
    run.wait_until(lambda: len(set(project.notes("readers"))) >= 16, "16 readers")


def test_the_pool_outgrows_the_cores_while_preprocess_mostly_waits(project):
    project.prefix = ["taskset", "--cpu-list", max(os.sched_getaffinity(0))]
    project.job("""
        class Results(Job):
            def preprocess(self, record):
                time.sleep(0.02)
                return record
    """)
    project.records(50_000)
    run = project.start_run()
    run.wait_until(lambda: len(run.workers("preprocess")) >= 4, "4 workers on one core")


def test_library_threads_are_limited_in_the_pool_and_a_slow_model_gets_every_core(project):
    project.job("""
        import numpy, threadpoolctl, threading
        def threads():
            return max(each["num_threads"] for each in threadpoolctl.threadpool_info())
        class Results(Job):
            thread_safe = True
            def preprocess(self, record):
                return {"pool_threads": threads()} if record["id"] < 20 else {}
            def infer(self, items):
                time.sleep(0.002 * len(items))
                note("lanes", json.dumps([threading.get_ident(), threads()]))
                return items
        import json
    """)
    project.prefix = [
        "taskset",
        "--cpu-list",
        ",".join(map(str, sorted(os.sched_getaffinity(0))[:2])),
    ]
    project.records(2000)
    project.run()
    assert project.db.results.distinct("pool_threads") == [1]
    lanes = dict(map(json.loads, project.notes("lanes")[-20:]))
    assert sum(lanes.values()) == min(2, CORES)


@pytest.mark.parametrize(("flush_seconds", "leaves"), [(0.05, True), (3600, False)])
def test_flush_seconds_lets_a_part_full_batch_leave(project, flush_seconds, leaves):
    """The last record is held back, to see whether the first goes through infer without it."""
    project.job(f"""
        class Results(Job):
            def preprocess(self, record):
                if record["id"] == 199:
                    wait_for_file("{"batches.notes" if leaves else "measured.notes"}")
                    time.sleep(0.3)
                    note("left", (HERE / "batches.notes").exists())
                return record if record["id"] in (0, 199) else None
            def length(self, item):
                note("measured")
                return 1
            def infer(self, items):
                note("batches")
                return items
    """)
    project.records(200)
    run = project.run("--set=device.batch_size=50", f"--set=device.flush_seconds={flush_seconds}")
    assert run.counts == {"stored": 2, "dropped": 198}
    assert project.notes("left") == [str(leaves)]


def test_plan_gives_a_reason_for_each_size(project):
    project.job(EVERY_STAGE.replace("thread_safe = True", ""))
    flags = "--set=workers.lookup=7", "--set=device.use=cpu", "--set=limits.memory_bytes=200000000"
    plan, text = project.cli("plan", "--json", *flags).json, project.cli("plan", *flags).stdout
    (device,) = plan["devices"]
    sizes = [plan["cores"], plan["memory_bytes"], *plan["workers"].values()]
    for size in (*sizes, device["batch_size"], device["streams"]):
        assert size["value"] >= 1 and size["reason"] and size["reason"] in text
    assert plan["workers"]["lookup"] == {"value": 7, "reason": "set by workers.lookup"}
    assert plan["workers"]["preprocess"]["value"] == 1
    assert device["streams"] == {"value": 1, "reason": "infer is not thread_safe"}
