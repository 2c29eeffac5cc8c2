"""A job's own async `infer`, and RetryLater in every hook."""

import asyncio
import textwrap

import pytest

import pipeline
from pipeline import Job, RetryLater

HEADER = "import asyncio\nfrom pipeline import RetryLater\n"


def write_job(project, source):
    project.job(HEADER + textwrap.dedent(source))


@pytest.mark.parametrize("engine", ["local", "ray"], indirect=True)
def test_calls_overlap_and_each_record_is_paid_for_once(project, engine):
    write_job(
        project,
        """
        class Results(Job):
            key = "id"

            def preprocess(self, record):
                if record["id"] % 50 == 7:
                    return None
                if record["id"] % 50 == 8:
                    return (record | {"n": n} for n in range(3))
                return record

            def load_model(self, device):
                self.loop, self.running, self.refused = asyncio.get_running_loop(), 0, set()
                self.crowded = asyncio.Event()

            async def infer(self, items):
                [item] = items
                assert asyncio.get_running_loop() is self.loop
                self.running += 1
                if self.running >= 8:
                    self.crowded.set()
                await self.crowded.wait()
                await asyncio.sleep(0.6 if item["id"] % 40 == 0 or item.get("n") else 0.01)
                if item["id"] % 30 == 1 and item["id"] not in self.refused:
                    self.refused.add(item["id"])
                    raise RetryLater(0.05)
                if item["id"] % 20 == 3:
                    raise ValueError("bad")
                note("paid", item)
                return [{"double": 2 * item["id"]}]
        """,
    )
    project.records(200)
    run = project.run(status=1)
    assert run.counts == {"stored": 186, "dropped": 4, "failed": 10}
    assert len(project.notes("paid")) == len(set(project.notes("paid"))) == 186 + 8
    stored = project.stored()
    ids = [x["_id"]["key"] if isinstance(x["_id"], dict) else x["_id"] for x in stored]
    assert len(stored) == 194 and [each["double"] for each in stored] == [2 * id for id in ids]
    assert "GPU" not in run.stderr


def test_a_set_batch_size_a_custom_write_and_errors_in_place(project):
    write_job(
        project,
        """
        class Results(Job):
            refused = False

            async def infer(self, items):
                note("sizes", len(items))
                return [self.one(item) for item in items]

            def one(self, item):
                if item["id"] == 5 and not self.refused:
                    self.refused = True
                    return RetryLater()
                note("paid", item["id"])
                return ValueError("bad") if item["id"] == 9 else item

            def write(self, db, documents):
                note("written", "\\n".join(str(each["id"]) for each in documents))
        """,
    )
    project.records(40)
    project.environment["PIPELINE_DEVICE__BATCH_SIZE"] = "4"
    assert project.run(status=1).counts == {"stored": 39, "failed": 1}
    assert max(map(int, project.notes("sizes"))) == 4
    assert sorted(map(int, project.notes("paid"))) == list(range(40))
    assert sorted(map(int, project.notes("written"))) == [n for n in range(40) if n != 9]


def test_a_blocking_call_is_named_and_a_hang_or_a_crash_fails_one_record(project):
    write_job(
        project,
        """
        import ctypes

        class Results(Job):
            async def infer(self, items):
                id = items[0]["id"]
                if id == 3:
                    time.sleep(1)
                if id == 10:
                    await asyncio.sleep(1000)
                if id == 20:
                    ctypes.string_at(0)
                return items
        """,
    )
    project.environment["PIPELINE_LIMITS__CALL_SECONDS"] = "2"
    project.records(24)
    run = project.run(status=1)
    assert run.counts == {"stored": 22, "failed": 2}
    assert "infer blocks the event loop at job.py line" in run.stderr
    errors = {each["line"] - 1: each["error"] for each in project.failures()}
    assert "limits.call_seconds" in errors[10] and "SIGSEGV" in errors[20]


def test_any_hook_may_ask_for_a_later_call(project):
    write_job(
        project,
        """
        seen = set()

        def busy(hook, *ids):
            if new := {(hook, id) for id in ids if id % 10 == 0} - seen:
                seen.update(new)
                note("refused", hook)
                raise RetryLater(0.01)

        class Results(Job):
            def setup_db(self, db):
                busy("setup_db", 0)

            def preprocess(self, record):
                id = record.pop("id")
                busy("preprocess", id)
                return id

            def lookup(self, db, items):
                if len(items) > 4:
                    note("refused", "lookup")
                    raise RetryLater(0.01)
                return items

            def load_model(self, device):
                busy("load_model", 0)

            def length(self, item):
                busy("length", item)
                return 1

            def infer(self, items):
                busy("infer", *items)
                return [{"id": id} for id in items]

            def write(self, db, documents):
                busy("write", *(each["id"] for each in documents))
                db.results.insert_many([{"_id": each["id"]} for each in documents])
        """,
    )
    project.records(30)
    assert project.run().counts == {"stored": 30}
    assert project.stored() == [{"_id": id} for id in range(30)]
    hooks = {"setup_db", "preprocess", "lookup", "load_model", "length", "infer", "write"}
    assert set(project.notes("refused")) == hooks
    assert "0 failed" in project.cli("try", "input.jsonl").stderr


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_run_gives_up_after_retry_seconds_and_blames_no_record(project, kind):
    write_job(
        project,
        f"""
        class Results(Job):
            {kind} infer(self, items):
                try:
                    raise ConnectionError("sk-secret")
                except ConnectionError:
                    raise RetryLater() from None
        """,
    )
    project.environment["PIPELINE_LIMITS__RETRY_SECONDS"] = "0.5"
    project.records(5)
    for command in project.run(status=3), project.cli("try", "input.jsonl", status=3):
        assert "after ConnectionError" in command.stderr and "sk-secret" not in command.stderr
        assert "limits.retry_seconds" in command.stderr
    assert project.failures() == []


def test_cancelling_a_submission_ends_its_calls(project, service):
    write_job(
        project,
        """
        class Results(Job):
            async def infer(self, items):
                note("calls", items[0]["id"])
                while not (HERE / "go").exists():
                    await asyncio.sleep(0.01)
                return items
        """,
    )
    project.environment["PIPELINE_LIMITS__CALLS_AT_ONCE"] = "2"
    daemon = service.start()
    id = service.submit(200)
    daemon.wait_until(lambda: len(project.notes("calls")) == 2)
    project.cli("cancel", id)
    service.wait_for_states("cancelled")
    service.submit([{"id": "later"}])
    daemon.wait_until(lambda: "later" in project.notes("calls"))
    project.write("go", "")
    service.wait_for_states("cancelled", "done")
    assert project.notes("calls")[2:] == ["later"]


def test_cancelling_ends_a_plain_hook_that_is_refused(project, service):
    write_job(
        project,
        """
        class Results(Job):
            def infer(self, items):
                if items[0]["id"] != "later":
                    raise RetryLater()
                return items
        """,
    )
    project.environment["PIPELINE_LIMITS__RETRY_SECONDS"] = "0.1"
    daemon, id = service.start(), service.submit(3)
    daemon.wait_to_say("Waiting for a server")
    project.cli("cancel", id)
    assert service.run([{"id": "later"}]).counts == {"stored": 1}


def test_the_verdict_names_the_limit(project):
    write_job(
        project,
        """
        class Results(Job):
            async def infer(self, items):
                return items
        """,
    )
    project.environment["PIPELINE_LIMITS__CALLS_PER_MINUTE"] = "600"
    project.records(25)
    run = project.cli("run", "input.jsonl")
    assert "limits.calls_per_minute allows no more" in run.stdout + run.stderr


async def doubled(number, found):
    await asyncio.sleep(0.001 * (number % 3))
    return 2 * number + found


@pytest.mark.parametrize("inline", [True, False])
def test_map_takes_a_loop_with_an_async_infer(home, inline):
    job = Job.from_functions(lambda record: record["n"], lambda n: 1, doubled)
    records = [{"n": n} for n in range(60)]
    assert list(pipeline.map(job, records, inline=inline)) == [2 * n + 1 for n in range(60)]


def test_inline_map_works_under_a_running_loop_as_in_a_notebook(home):
    async def main():
        job = Job.from_functions(lambda record: record["n"], lambda n: 0, doubled)
        return list(pipeline.map(job, [{"n": 4}], inline=True))

    assert asyncio.run(main()) == [8]


def test_mistakes_are_named(home):
    with pytest.raises(pipeline.UsageError, match="lookup is async, as only infer may be"):
        Job.from_functions(lookup=doubled)
    with pytest.raises(pipeline.UsageError, match="a number of seconds or None, not '3'"):
        RetryLater("3")
