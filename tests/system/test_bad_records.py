import pytest

STAGES = ["preprocess", "lookup", "infer", "write"]
PLANTED = """
    import ctypes, itertools

    def raises():
        raise ValueError("planted")

    def exits():
        os._exit(7)

    def segfaults():
        ctypes.string_at(0)

    def hangs():
        sum(itertools.repeat(1))  # In C, and with the interpreter lock.

    def exhausts():
        hoard = []
        for _ in range(200):
            hoard.append(b"x" * 2**24)
            time.sleep(0.01)
        time.sleep(600)

    def at(stage, items):
        for item in items:
            if item.get("stage") == stage:
                globals()[item["fault"]]()
        return items

    class Results(Job):
        key = "id"

        def preprocess(self, record):
            return at("preprocess", [record])[0]

        def lookup(self, db, items):
            return at("lookup", items)

        def infer(self, items):
            return at("infer", items)

        def write(self, db, documents):
            for document in at("write", documents):
                db.results.replace_one({"_id": document["_id"]}, document, upsert=True)
"""
FAULTS = {
    "raises": ("ValueError: planted", []),
    "exits": ("exited with status 7", []),
    "segfaults": ("SIGSEGV", []),
    "hangs": ("limits.call_seconds", ["--set", "limits.call_seconds=3"]),
    "exhausts": ("limits.memory_bytes", ["--set", f"limits.memory_bytes={2**29}"]),
}


def check_that_it_fails_alone(project, fault):
    guilty = dict(zip((7, 33, 60, 91), STAGES, strict=True))
    project.job(PLANTED)
    project.records({"id": n, "stage": guilty.get(n), "fault": fault} for n in range(100))
    cause, flags = FAULTS[fault]
    assert project.run(*flags, status=1).counts == {"stored": 96, "failed": 4}
    assert [each["_id"] for each in project.stored()] == sorted(set(range(100)) - set(guilty))
    failures = project.failures()
    assert {each["key"]: each["stage"] for each in failures} == guilty
    for failure in failures:
        assert (failure["file"], failure["line"]) == (
            str(project.folder / "input.jsonl"),
            failure["key"] + 1,
        )
        assert cause in failure["error"]
        assert fault in ("exits", "exhausts") or f"in {fault}" in failure["traceback"]


@pytest.mark.parametrize("fault", ["raises", "segfaults", "hangs"])
def test_a_bad_record_fails_alone_in_every_stage(project, engine, fault):
    check_that_it_fails_alone(project, fault)


@pytest.mark.parametrize("fault", ["exits", "exhausts"])
def test_so_does_one_that_ends_its_process_or_takes_all_memory(project, fault):
    check_that_it_fails_alone(project, fault)


def test_a_result_that_cannot_be_stored_fails_alone_and_says_why(project):
    project.job("""
        import functools

        FAULTY = {
            1: {"blob": "x" * 17 * 2**20}, 2: {"n": {"big": 2**70}}, 3: {"odd": object()},
            4: {"email": "taken"}, 5: {"$bad": 1}, 6: "no dict",
            7: {"deep": functools.reduce(lambda inner, _: {"a": inner}, range(250), {})},
        }

        class Results(Job):
            key = "id"

            def setup_db(self, db):
                db.results.create_index("email", unique=True, sparse=True)
                db.results.insert_one({"_id": "stranger", "email": "taken"})

            def infer(self, items):
                return [FAULTY.get(item["id"], item) for item in items]
    """)
    project.records(20)
    assert project.run(status=1).counts == {"stored": 13, "failed": 7}
    causes = ["16 MiB", "'n.big'", "'odd'", "email", "'$bad'", "must be a dict", "nest"]
    for failure, cause in zip(project.failures(), causes, strict=True):
        assert failure["stage"] == "write" and cause in failure["error"]
    assert len(project.stored()) == 14


@pytest.mark.parametrize("hook", ["preprocess_batch(self", "lookup(self, db", "infer(self"])
def test_a_hook_that_loses_a_value_shifts_no_result(project, hook):
    project.job(f"""
        class Results(Job):
            key = "id"

            def {hook}, items):
                return [item for item in items if item["id"] != 10]
    """)
    project.records(40)
    assert project.run(status=1).counts == {"stored": 39, "failed": 1}
    assert all(each["_id"] == each["id"] for each in project.stored())
    assert "returned 0 values for 1 item" in project.failures()[0]["error"]


def test_a_retry_never_sees_an_earlier_attempts_changes(project):
    project.job("""
        import numpy as np

        def spoil(items, stage, guilty):
            for item in items:
                item["seen"].append(stage)
                item["pixels"] += 1
            if any(item["id"] == guilty for item in items):
                raise ValueError
            return items

        class Results(Job):
            key = "id"

            def preprocess(self, record):
                return {**record, "seen": [], "pixels": np.zeros(20_000)}

            def lookup(self, db, items):
                return spoil(items, "lookup", 3)

            def infer(self, items):
                items = spoil(items, "infer", 30)
                return [{"seen": item["seen"], "mean": item["pixels"].mean()} for item in items]
    """)
    project.records(60)
    assert project.run(status=1).counts == {"stored": 58, "failed": 2}
    assert all(
        each["seen"] == ["lookup", "infer"] and each["mean"] == 2 for each in project.stored()
    )


def test_blame_stays_cheap_when_failures_are_common(project):
    project.job("""
        class Results(Job):
            key = "id"

            def infer(self, items):
                note("calls", len(items))
                return [{"value": 1 / (item["id"] % 3)} for item in items]
    """)
    project.records(3000)
    assert project.run(status=1).counts == {"stored": 2000, "failed": 1000}
    assert sum(map(int, project.notes("calls"))) < 3 * 3000


def test_a_job_that_fails_on_everything_stops_early_with_one_traceback(project, engine):
    project.job("""
        class Results(Job):
            def infer(self, items):
                return [item["misspelt"] for item in items]
    """)
    project.records(200_000)
    stderr = project.run(status=3).stderr
    assert "Stopped early" in stderr and stderr.count("Traceback") == 1
    assert "KeyError: 'misspelt'" in stderr
    assert len(project.failures()) < 50_000


def test_records_that_failed_before_do_not_stop_the_next_run(project):
    project.job("""
        class Results(Job):
            key = "id"

            def preprocess(self, record):
                return {"value": 1 / (record["id"] % 2)}
    """)
    project.records(400)
    project.run(status=1)
    project.records(402)
    assert project.run(status=1).counts == {"unchanged": 200, "stored": 1, "failed": 201}
