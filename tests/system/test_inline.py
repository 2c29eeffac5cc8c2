"""`pipeline.map(inline=True)` gives what the workers give, in the caller's own thread."""

import bdb
import functools
import itertools
import os
import threading
from unittest import mock

import numpy as np
import pytest

import pipeline
from pipeline import CannotFinish, Job, RecordError, UsageError

pytestmark = pytest.mark.usefixtures("home")


class Everything(Job):
    """Each record says what is to befall it."""

    scale: int = 1

    def setup_db(self, db):
        db.names.replace_one({"_id": 1}, {"name": "one"}, upsert=True)

    def preprocess(self, record):
        self.left_by_preprocess = True
        if record.get("fault") == "preprocess":
            raise ValueError("planted")
        if record.get("fault") == "item":
            return {"lock": threading.Lock()}
        if "parts" in record:
            return ({**record, "part": n} for n in range(record["parts"]))
        return record if record["n"] else None

    def lookup(self, db, items):
        sound = [item for item in items if item.get("fault") != "lookup"]
        return pipeline.join(db.names, sound, on="n", into="found")

    def load_model(self, device):
        return lambda numbers: numbers * self.scale

    def length(self, item):
        return "long" if item.get("fault") == "length" else item["n"]

    def infer(self, items):
        faults = {item.pop("fault", None) for item in items}  # A retry must not see this edit.
        if "exit" in faults:
            raise SystemExit(3)
        if "memory" in faults:
            raise MemoryError
        if "another instance" in faults:
            return [self.left_by_preprocess] * len(items)
        return {
            "value": self.model(pipeline.stack(items, "n")),
            "vector": np.ones((len(items) + ("columns" in faults), 2), np.float32),
            "found": [item["found"] for item in items],
            "part": [threading.Lock() if "result" in faults else i.get("part") for i in items],
        }


class InBatches(Job):
    def preprocess_batch(self, records):
        return [{"inverse": 1 / each["n"]} if each["n"] != 2 else None for each in records]


def doubled(rows):
    if 13 in rows:
        raise ValueError("unlucky")
    return [2 * row for row in rows]


def from_functions():
    predict = pipeline.batched(doubled)
    return Job.from_functions(
        preprocess=lambda record: record["n"],
        lookup=lambda n: predict([n + 100])[0],
        infer=lambda n, found: (predict([n])[0], found),
    )


def outcome(job, records, **flags):
    """As text, so that types count too."""
    results = []
    try:
        results.extend(pipeline.map(job, records, **flags))
    except RecordError as error:
        return repr(results), error.index, error.stage, error.error
    except pipeline.PipelineError as error:
        return type(error), str(error).partition("\n")[0]
    return repr(results)


def in_both(job, records, **flags):
    inline = outcome(job, records, inline=True, **flags)
    assert inline == outcome(job, records, **flags)
    return inline


def numbers(count, start=0):
    return [{"n": n} for n in range(start, count)]


@pytest.fixture
def server(project, mongod):
    return {"uri": mongod.uri, "database": project.db.name, "set": ["device.use=cpu"]}


def test_drops_parts_joins_options_and_columns_are_the_same(server):
    records = [*numbers(70), *({"n": 1, "parts": count} for count in (0, 1, 40))]
    results = in_both(Everything, records, option={"scale": 3}, **server)
    assert results.startswith("[None, {'value': ") and "'name': 'one'" in results
    assert "'part': 39}]]" in results


@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        (threading.Lock(), "input"),
        *((fault, "preprocess") for fault in ("preprocess", "item")),
        ("lookup", "lookup"),
        *((each, "infer") for each in ("length", "exit", "memory", "columns", "another instance")),
    ],
    ids=lambda value: value if isinstance(value, str) else "lock",
)
def test_a_failure_is_the_same_and_comes_in_its_turn(server, fault, stage):
    records = [*numbers(5), {"n": 5, "fault": fault}, *numbers(5)]
    assert in_both(Everything, records, **server)[1:3] == (5, stage)


def test_a_result_that_cannot_leave_a_worker_fails(server):
    assert "cannot be pickled" in in_both(Everything, [{"n": 1, "fault": "result"}], **server)[3]


def test_preprocess_batch_is_the_same():
    records = [*numbers(4, start=1), {"n": 0}]
    assert in_both(InBatches, records)[1:3] == (3, "preprocess")


def test_batched_calls_are_the_same():
    assert in_both(from_functions(), numbers(20))[1:] == (13, "infer", "ValueError: unlucky")


@pytest.mark.parametrize("hook", ["setup_db", "load_model"])
def test_what_keeps_the_job_from_starting_is_the_same(server, hook):
    job = type("Broken", (Everything,), {hook: lambda self, _: 1 / 0})
    assert in_both(job, numbers(2), **server)[0] is CannotFinish


def test_torch_runs_in_inference_mode_only_inside_infer_and_gives_the_same_tensors():
    torch = pytest.importorskip("torch")

    class Tensors(Job):
        def infer(self, items):
            rows = pipeline.stack(items, "n", device="cpu")
            return {"n": rows, "mode": [torch.is_inference_mode_enabled()] * len(items)}

    assert "{'n': tensor(1), 'mode': True}" in in_both(Tensors, numbers(2), set=["device.use=cpu"])
    for _ in pipeline.map(Tensors, numbers(2), inline=True):
        assert not torch.is_inference_mode_enabled()


@pytest.mark.parametrize(("job", "labels"), [("embed", 0), ("classify", 3)])
def test_a_built_in_job_gives_the_same(home, job, labels):
    pytest.importorskip("transformers")
    from tests.jobs import tiny

    tiny.save_model(home / "model", labels=labels)
    flags = {"option": {"model": str(home / "model")}, "set": ["device.use=cpu"]}
    assert "'text': 'the tea'" in in_both(job, [{"text": "the tea"}], **flags)


def test_an_instance_may_hold_mocks():
    class Remote(Job):
        client: object = None

        def infer(self, items):
            return self.client.score(items)

    job = Remote(client=mock.Mock(**{"score.return_value": [7]}))
    with mock.patch.object(job, "preprocess", return_value="item"):
        assert list(pipeline.map(job, [{}], inline=True)) == [7]
    job.client.score.assert_called_once_with(["item"])


def test_mocks_see_the_calls_and_no_process_or_server_starts(home):
    db, model = mock.MagicMock(), mock.Mock(side_effect=lambda rows: rows + 1)
    db.names.find.return_value.to_list.return_value = [{"_id": 2, "name": "two"}]
    with (
        mock.patch.object(Everything, "load_model", lambda self, device: model),
        mock.patch("subprocess.Popen", side_effect=AssertionError("a process was started")),
    ):
        results = list(pipeline.map(Everything, numbers(3), inline=True, db=db))
    assert [(each["value"], each["found"]) for each in results[1:]] == [
        (2, None),
        (3, {"_id": 2, "name": "two"}),
    ]
    assert model.call_count == db.names.replace_one.call_count == 1
    assert not list(home.iterdir())


@pytest.mark.parametrize("hook", ["preprocess", "infer", "load_model"])
def test_a_hook_may_itself_be_a_mock(hook):
    class Plain(Job):
        def infer(self, items):
            return items

    with mock.patch.object(Plain, hook, side_effect=lambda value: value) as stand_in:
        assert list(pipeline.map(Plain, numbers(1), inline=True)) == numbers(1)
    stand_in.assert_called_once()


def test_calls_are_joined_in_this_thread_and_the_input_is_read_as_needed():
    seen = []
    model = mock.Mock(side_effect=lambda rows: seen.append((threading.get_ident(), rows)) or rows)
    predict = pipeline.batched(model)
    job = Job.from_functions(infer=lambda record: predict([record["n"]])[0])
    endless = ({"n": n} for n in itertools.count())
    results = pipeline.map(job, endless, inline=True, set=["device.batch_size=5"])
    assert list(itertools.islice(results, 10)) == list(range(10))
    assert [rows for _, rows in seen if len(rows) > 1] == [[2, 3, 4], [5, 6, 7, 8, 9]]
    assert {thread for thread, _ in seen} == {threading.get_ident()}


def test_an_instance_and_the_records_are_left_as_they_were():
    class Scaled(Job):
        scale: int = 1
        calls = 0

        @functools.cached_property
        def factor(self):
            return self.scale

        def load_model(self, device):
            return "a model"

        def infer(self, items):
            self.calls += 1
            return [item.pop("n") * self.factor for item in items]

    job, records, environment = Scaled(scale=2), numbers(3), dict(os.environ)
    assert list(pipeline.map(job, records, inline=True, option={"scale": 5})) == [0, 5, 10]
    assert list(pipeline.map(job, records, inline=True)) == [0, 2, 4]
    assert vars(job) == {"scale": 2, "calls": 2} and os.environ == environment


def test_the_hooks_own_error_is_the_cause():
    with pytest.raises(RecordError) as caught:
        list(pipeline.map(InBatches, numbers(1), inline=True))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert "preprocess_batch" in caught.value.traceback


@pytest.mark.parametrize("leaving", [KeyboardInterrupt, bdb.BdbQuit])
def test_leaving_a_debugger_is_no_records_failure(leaving):
    infer = mock.Mock(side_effect=leaving)
    job = type("Debugged", (Job,), {"infer": lambda self, items: infer()})
    with pytest.raises(leaving):
        list(pipeline.map(job, numbers(9), inline=True))
    infer.assert_called_once()


def test_a_job_can_be_named_by_its_file(save):
    source = "import os, pipeline\njob = pipeline.Job.from_functions(lambda record: os.getpid())"
    assert list(pipeline.map(save("own.py", source), [{}], inline=True)) == [os.getpid()]


def test_db_without_inline_is_refused():
    with pytest.raises(UsageError, match="db= needs inline=True"):
        pipeline.map(Everything, [], db=mock.Mock())
