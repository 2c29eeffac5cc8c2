"""The stages overlap, and the queues between them are bounded."""

import psutil

from tests.support.waiting import wait_for

HOOKS = "preprocess", "lookup", "infer", "write"


def test_all_four_stages_are_at_work_at_the_same_time(project):
    # Each stage waits inside its hook for the later ones, which a serial run would never reach.
    project.job("""
        def meet(stage, items, at):
            if any(item["id"] == at for item in items):
                note(stage, os.getpid())
                wait_for_file("all-met")
            return items

        class Results(Job):
            key = "id"

            def preprocess(self, record):
                if record["id"]:  # So that the records fill the stages from the last.
                    wait_for_file(["write", "infer", "lookup"][record["id"] - 1] + ".notes")
                return meet("preprocess", [record], 3)[0]

            def lookup(self, db, items):
                return meet("lookup", items, 2)

            def infer(self, items):
                return meet("infer", items, 1)

            def write(self, db, documents):
                meet("write", documents, 0)
    """)
    # Records from different folders never share a chunk.
    inputs = [project.records([{"id": n}], f"{n}/input.jsonl") for n in range(4)]
    run = project.start("run", *inputs, "--json", "--set", "workers.preprocess=4")
    run.wait_until(lambda: all(map(project.notes, HOOKS)), "the four stages' meeting")
    assert len({project.notes(stage)[0] for stage in HOOKS}) == 4
    project.write("all-met", "")
    assert run.finish().counts == {"stored": 4}


def test_a_slow_stage_holds_the_earlier_ones_back(project):
    project.job("""
        class Results(Job):
            key = "id"

            def preprocess(self, record):
                note("made")
                return {"blob": b"x" * 2**20}

            def infer(self, items):
                note("blocked")
                wait_for_file("go")
                return [{} for _ in items]
    """)
    project.records(1500)
    run = project.start_run("--set", f"limits.memory_bytes={2**30}")
    run.wait_until(lambda: project.notes("blocked"))

    def is_blocked():
        stages = project.cli("status", "--json").json["stages"]
        return any(each["name"] == "preprocess" and each["blocked"] > 0.8 for each in stages)

    wait_for(is_blocked, "preprocess to be held back")
    assert len(project.notes("made")) < 400
    assert sum(psutil.Process(each.pid).memory_full_info().pss for each in run.workers()) < 2**30
    project.write("go", "")
    assert run.finish().counts == {"stored": 1500}


def test_arrays_arrive_whole_whatever_a_stage_does_with_them(project, engine):
    project.job("""
        import numpy as np

        SHARED = np.arange(30_000.0)

        class Results(Job):
            key = "id"

            def preprocess(self, record):
                full = np.full((150, 200), float(record["id"]))
                return {**record, "kept": full, "changed": full + 1, "view": full.T[::2],
                        "shared": SHARED}

            def lookup(self, db, items):
                for item in items:
                    item["changed"][-1, -1] += 30_000
                return items

            def infer(self, items):
                for item in items:
                    item["kept"] *= 2
                names = "kept", "changed", "view", "shared"
                return [{"means": [item[name].mean() for name in names]} for item in items]
    """)
    project.records(400)
    project.run()
    expected = [{"_id": n, "means": [2 * n, n + 2, n, 14999.5]} for n in range(400)]
    assert project.stored() == expected


def test_an_array_that_a_job_keeps_is_not_overwritten_by_later_chunks(project):
    project.job("""
        import numpy as np

        KEPT = []

        class Results(Job):
            key = "id"

            def preprocess(self, record):
                return {**record, "pixels": np.full(20_000, record["id"])}

            def infer(self, items):
                KEPT.append(items[0])
                intact = all((item["pixels"] == item["id"]).all() for item in KEPT)
                return [{"intact": intact} for _ in items]
    """)
    project.records(1500)
    project.run()
    assert all(each["intact"] for each in project.stored())


def test_a_job_that_starts_threads_at_import_still_runs(project):
    project.job("""
        from concurrent.futures import ThreadPoolExecutor

        POOL = ThreadPoolExecutor(1)
        POOL.submit(int).result()

        class Results(Job):
            def preprocess(self, record):
                return POOL.submit(dict, record).result()
    """)
    project.records(20)
    assert project.run().counts == {"stored": 20}
