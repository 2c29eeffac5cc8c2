"""`pipeline.run` and `pipeline.map`, from scripts with no __main__ guard and from a notebook."""

import json
import sys
import textwrap

from jupyter_client.manager import KernelManager

JOB = """
    import json, os, psutil, pipeline
    from functools import cached_property

    OFFSET = 100

    class Results(pipeline.Job):
        key = "id"
        factor: int = 2

        @cached_property
        def offset(self):
            return OFFSET

        def preprocess(self, record):
            if record["id"] == 1:
                return None
            if record["id"] == 2:
                return ({"id": n} for n in (7, 8))
            return record

        def infer(self, items):
            return [{"value": self.factor * item["id"] + self.offset} for item in items]
"""


def test_run_takes_dicts_or_paths_and_flags(project):
    project.records(5)
    script = project.python(
        JOB
        + """
    print("top level")
    print(json.dumps(pipeline.run(Results, ({"id": n} for n in range(4))).as_json()))
    print(pipeline.run(Results(), ["input.jsonl"]).unchanged)
    print(pipeline.run(Results, "input.jsonl", option={"factor": 3}, collection="other").stored)
    print(pipeline.run(Results, []).records)
    try:
        pipeline.run(Results, [], colection="x")
    except pipeline.UsageError as error:
        print(error)
    """
    )
    first, summary, *rest = script.stdout.splitlines()
    assert first == "top level" and "top level" not in script.stderr
    assert json.loads(summary).items() >= {"records": 4, "stored": 3, "dropped": 1}.items()
    assert rest == ["3", "4", "0", "Unknown flag 'colection'. Did you mean 'collection'?"]
    assert project.db.results.find_one(4)["value"] == 108
    assert project.db.other.find_one(4)["value"] == 112


def test_map_yields_in_order_stores_nothing_and_raises_at_a_failure(project):
    project.use_server(None)
    script = project.python(
        JOB
        + """
    print(json.dumps(list(pipeline.map(Results, ({"id": n} for n in range(5000))))))
    try:
        for value in pipeline.map(Results, [{"id": 0}, {"id": "text"}, {"id": 3}]):
            print(json.dumps(value))
    except pipeline.RecordError as error:
        print(json.dumps([error.index, error.stage, "TypeError" in error.traceback]))
    """
    )
    values, before_failure, failure = script.lines
    assert values[:3] == [{"value": 100}, None, [{"value": 114}, {"value": 116}]]
    assert values[3:] == [{"value": 2 * n + 100} for n in range(3, 5000)]
    assert (before_failure, failure) == ({"value": 100}, [1, "infer", True])
    assert not (project.state / "mongo").exists()


def test_leaving_a_map_loop_stops_its_workers(project):
    script = project.python(
        JOB
        + """
    import itertools
    for value in pipeline.map(Results, ({"id": n} for n in itertools.count())):
        workers = psutil.Process().children(recursive=True)
        break
    print(json.dumps([len(workers) > 1, len(psutil.wait_procs(workers, timeout=60)[1])]))
    """
    )
    assert script.json == [True, 0]


def test_both_work_from_a_notebook_kernel(project):
    manager = KernelManager(transport="ipc", ip=str(project.folder / "k"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=project.folder, env=project.environment)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        for cell in (
            textwrap.dedent(JOB),
            'assert pipeline.run(Results, [{"id": 3}]).stored == 1',
            'assert list(pipeline.map(Results, [{"id": 4}])) == [{"value": 108}]',
        ):
            reply = client.execute_interactive(cell, timeout=120)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert project.stored() == [{"_id": 3, "value": 106}]
