"""`pipeline.batched` in real workers."""

import re

import pytest

JOB = """
    import numpy as np
    import pipeline

    @pipeline.batched
    def find(keys):
        note("find", len(keys))
        return [key % 7 for key in keys]

    @pipeline.batched
    def predict(rows):
        note("predict", len(rows))
        if len(rows) > 20:
            raise MemoryError
        if 50 in rows:
            raise ValueError("a bad row")
        if 70 in rows and not (HERE / "kill.notes").exists():
            note("kill")
            os.kill(os.getpid(), signal.SIGKILL)
        return rows * 2

    def f2(a):
        return find([a["id"]])[0] // (a["id"] != 60)

    def f3(a, b):
        a["id"] += 1
        return {"value": int(predict(np.array([a["id"] - 1]))[0]) + b}

    job = Job.from_functions(lookup=f2, infer=f3, key="id", collection="results")
"""


def test_calls_are_joined_and_only_the_guilty_fail_through_kills_and_lack_of_memory(
    project, engine
):
    project.job(JOB)
    project.records(600)
    run = project.run("--set", "device.batch_size=32", status=1)
    assert run.counts == {"stored": 598, "failed": 2} and "runs out of memory" in run.stderr
    innocent = [n for n in range(600) if n not in (50, 60)]
    assert project.stored() == [{"_id": n, "value": 2 * n + n % 7} for n in innocent]
    failures = sorted(project.failures(), key=lambda each: each["line"])
    assert [(each["line"], each["stage"]) for each in failures] == [(51, "infer"), (61, "lookup")]
    assert "a bad row" in failures[0]["error"] and "in f3" in failures[0]["traceback"]
    assert project.notes("kill") and len(project.notes("find")) < 200
    assert len(project.notes("predict")) < 200


@pytest.mark.slow
def test_a_script_joins_keras_calls_and_tensorflow_tensors(project):
    script = project.python("""
        import functools, json, sys, numpy as np, pipeline

        @functools.cache
        def load():
            import keras
            inputs = keras.Input((2,))
            outputs = [keras.layers.Rescaling(scale)(inputs) for scale in (2, 3)]
            return keras.Model(inputs, outputs)

        @pipeline.batched
        def predict(rows, **how):
            print("arrays", len(rows), file=sys.stderr)
            return load().predict(rows, **how)

        @pipeline.batched
        def call(rows):
            print("tensors", len(rows), file=sys.stderr)
            return load()(rows)[0]

        def f3(a):
            import tensorflow as tf
            _, thrice = predict(np.full((1, 2), a["n"], "f4"), verbose=0)
            return float(call(tf.constant(thrice))[0, 1])

        job = pipeline.Job.from_functions(infer=f3)
        print(json.dumps(list(pipeline.map(job, ({"n": n} for n in range(20))))))
    """)
    assert script.json == list(range(0, 120, 6)) and "not joined" not in script.stderr
    for kind in ("arrays", "tensors"):
        assert max(map(int, re.findall(rf"{kind} (\d+)", script.stderr))) > 4


def test_try_says_whether_calls_were_joined(project):
    project.job("""
        import pipeline

        seen = []
        same = pipeline.batched(lambda rows: rows)

        @pipeline.batched
        def scaled(rows):
            return [row / max(1, *rows) for row in rows]

        job = Job.from_functions(
            lookup=lambda a: seen.append(same([1])), infer=lambda a, b: {"x": scaled([a["id"]])}
        )
    """)
    project.records(5)
    said = project.cli("try", "input.jsonl").stderr
    assert "In lookup, calls were not joined: <lambda> changes or holds seen" in said
    assert "In infer, 5 calls to scaled were not joined: it gives a record other rows" in said


def test_the_verdict_points_to_batched_until_it_is_used(project):
    job = """
        import pipeline

        predict = WRAP(lambda rows: time.sleep(0.1) or rows)
        job = Job.from_functions(infer=lambda a: predict([a])[0])
    """
    project.records(12)
    project.job(job.replace("WRAP", ""))
    assert "pipeline.batched" in project.run().stderr
    project.job(job.replace("WRAP", "pipeline.batched"))
    assert "pipeline.batched" not in project.run("--force").stderr
