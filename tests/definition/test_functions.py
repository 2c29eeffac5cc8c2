import pytest

FUNCTIONS = """
import os
import numpy as np
from pymongo import MongoClient
import pipeline

db = MongoClient(os.environ["PIPELINE_MONGO__URI"])[os.environ["PIPELINE_MONGO__DATABASE"]]
db.command("ping")
model = np.array([1, 10])

def f1(x):
    return x["id"], x["id"] % 3

def f2(a):
    return db.products.find_one(a[1])

def f3(a, b):
    return a[0], int(model @ [a[0], b["price"]]) if b else None

def f4(c):
    db.own.replace_one({"_id": c[0]}, {"total": c[1]}, upsert=True)

job = pipeline.Job.from_functions(preprocess=f1, lookup=f2, infer=f3, write=f4, key="id")
"""


@pytest.mark.parametrize("way", ["command", "script"])
def test_four_functions_with_a_module_level_client_run_unchanged(project, way):
    project.db.products.insert_many({"_id": n, "price": n + 1} for n in range(2))
    project.records(200)
    project.write("loop.py", FUNCTIONS)
    for outcome in ("stored", "unchanged"):
        if way == "command":
            summary = project.run("--job", "loop.py").json
        else:
            ending = "import json; print(json.dumps(pipeline.run(job, 'input.jsonl').as_json()))"
            summary = project.python(FUNCTIONS + ending).json
        assert summary[outcome] == 200
    totals = [n + 10 * (n % 3 + 1) if n % 3 < 2 else None for n in range(200)]
    assert [each["total"] for each in project.stored("own")] == totals


def test_any_function_may_be_left_out(project):
    script = project.python("""
        import json, pipeline

        for functions in (
            {"preprocess": lambda x: x["n"] + 1},
            {"infer": lambda a, b: [a["n"], b]},
            {"infer": lambda a: a["n"] * 2},
            {"lookup": lambda a: a["n"] * 3},
        ):
            job = pipeline.Job.from_functions(**functions)
            print(json.dumps(list(pipeline.map(job, [{"n": 5}]))))
        job = pipeline.Job.from_functions(lambda x: {"m": x["n"]}, key="n", collection="results")
        pipeline.run(job, [{"n": 5}])
    """)
    assert script.lines == [[6], [[5, None]], [10], [15]]
    assert project.stored() == [{"_id": 5, "m": 5}]
