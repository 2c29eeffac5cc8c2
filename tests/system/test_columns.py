"""A dict of columns stores exactly what the list of dicts would have."""

import numpy as np
import pytest

from pipeline.core.errors import BadRecord
from pipeline.records.columns import checked_columns

JOB = """
    import numpy as np

    class Results(Job):
        key = "id"
        columns: bool = True
        parts: bool = False
        buffer = np.zeros((4096, 3), "f4")

        def preprocess(self, record):
            if record["id"] % 10 == 9:
                return None
            return ({**record, "part": n} for n in range(2)) if self.parts else record

        def length(self, item):
            return 1 + item["id"] % 5

        def infer(self, items):
            ids = np.array([item["id"] for item in items])
            if 13 in ids:
                raise ValueError("unlucky")
            vectors = self.buffer[: len(items)]
            vectors[:] = ids[:, None]
            columns = {
                "vector": vectors,
                "half": vectors.astype("f2"),
                "wide": vectors.astype("f8"),
                "matrix": vectors[:, :, None],
                "score": vectors[:, 0] / 3,
                "even": ids % 2 == 0,
                "name": np.array([f"n{n}" for n in ids]),
                "day": ids.astype("datetime64[D]"),
                "own": [object() if n == 27 else (n, vectors[at]) for at, n in enumerate(ids)],
            }
            if self.columns:
                return columns
            return [{k: v[at] for k, v in columns.items()} for at in range(len(items))]
"""
WRITE = """
        def write(self, db, documents):
            for each in documents:
                db[self.collection].replace_one({"_id": each["_id"]}, each, upsert=True)
"""


@pytest.mark.parametrize(
    ("more", "flags"),
    [
        ("", ["--option", "parts=true"]),
        ("", ["--set", "job.merge=upsert"]),
        (WRITE, []),
    ],
    ids=["parts", "merge", "write"],
)
def test_columns_are_stored_as_their_rows_would_be(project, more, flags):
    project.job(JOB + more)
    project.records(300)
    for name, columns in (("columns", "true"), ("rows", "false")):
        run = project.run("--collection", name, "--option", f"columns={columns}", *flags, status=1)
        assert run.counts == {"stored": 268, "dropped": 30, "failed": 2}
        stages = [(each["line"], each["stage"]) for each in project.failures()]
        assert stages == [(14, "infer"), (28, "write")]
    assert repr(project.stored("columns")) == repr(project.stored("rows"))


def test_tensors_in_columns_reach_the_store_and_a_caller(project, engine):
    project.job("""
        import torch
        import pipeline

        class Results(Job):
            key = "id"

            def infer(self, items):
                ids = pipeline.stack(items, "id", device="cpu")
                return {"twice": 2 * ids, "vector": ids[:, None].expand(-1, 2).bfloat16()}
    """)
    project.records(200)
    project.run()
    found = [(each["twice"], each["vector"].as_vector().data) for each in project.stored()]
    assert found == [(2 * n, [n, n]) for n in range(200)]
    if engine == "local":
        project.python("""
            import pipeline
            results = list(pipeline.map("job.py", [{"id": n} for n in range(50)]))
            assert [int(each["twice"]) for each in results] == list(range(0, 100, 2))
        """)


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ({"label": "ab"}, "'label' holds a single str"),
        ({"score": np.float32(1)}, "a single float32"),
        ({"a": [1, 2], "b": np.zeros(3)}, "'b' holds 3 rows for 2 items"),
        ({}, "an empty dict"),
    ],
)
def test_a_dict_that_is_not_columns_is_named(returned, words):
    with pytest.raises(BadRecord, match=words):
        checked_columns(returned, 2)


def test_a_reused_tensor_is_copied_even_if_torch_is_imported_by_the_first_call(project):
    project.job("""
        import functools

        class Results(Job):
            key = "id"

            @functools.cached_property
            def out(self):
                import torch
                return torch.zeros(10)

            def infer(self, items):
                for at, item in enumerate(items):
                    self.out[at] = item["id"]
                return {"y": self.out[: len(items)]}
    """)
    project.records(300)
    project.run("--set", "device.batch_size=10")
    assert project.stored() == [{"_id": n, "y": n} for n in range(300)]


def test_a_data_frame_is_no_column():
    import pandas

    with pytest.raises(BadRecord, match="'y' holds a DataFrame"):
        checked_columns({"y": pandas.DataFrame({"a": [1]})}, 1)
