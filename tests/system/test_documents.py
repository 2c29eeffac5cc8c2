import datetime as dt
import uuid

import pytest
from bson import Decimal128

DOUBLING = """
    class Results(Job):
        key = "id"
        factor: int = 2

        def load_model(self, device):
            note("loads", device)

        def infer(self, items):
            return [{"value": self.factor * item.get("n", item["id"])} for item in items]
"""


@pytest.mark.parametrize("engine", ["local", "ray"], indirect=True)
def test_a_record_goes_through_all_four_stages(project, engine):
    project.job("""
        class Reviews(Job):
            collection = "results"
            key = "id"

            def setup_db(self, db):
                note("setups")
                db.products.insert_many({"_id": n, "name": f"p{n}"} for n in range(7))

            def preprocess(self, record):
                print("chatter")
                return {"product_id": record["id"] % 8, "file": str(self.path("a.png"))}

            def lookup(self, db, items):
                return join(db.products, items, on="product_id", into="product")

            def load_model(self, device):
                return device.upper()

            def infer(self, items):
                return [{**item, "device": self.model} for item in items]
    """)
    project.records(300)
    run = project.run()
    assert run.counts == {"stored": 300}
    assert "Results go to" in run.stderr and "The model runs on: cpu" in run.stderr
    assert len(project.notes("setups")) == 1
    assert project.stored() == [
        {
            "_id": n,
            "product_id": n % 8,
            "file": str(project.folder / "a.png"),
            "product": {"_id": n % 8, "name": f"p{n % 8}"} if n % 8 < 7 else None,
            "device": "CPU",
        }
        for n in range(300)
    ]
    assert project.db.results.find_one()["_pipeline"]["reviews"]["v"] == 1


def test_only_new_and_changed_records_are_computed(project, engine):
    project.job(DOUBLING)
    project.records([{"id": 0, "n": 1}, {"id": 1, "n": 2}])
    project.run()
    project.write("input.jsonl", '{ "n":1,  "id":0 }\n{"id": 1, "n": 2}\n')
    assert project.run().counts == {"unchanged": 2}
    assert len(project.notes("loads")) == 1, "a run with nothing to do loaded the model"
    project.records([{"id": 0, "n": 1}, {"id": 1, "n": 5}, {"id": 2, "n": 3}])
    assert project.run().counts == {"unchanged": 1, "stored": 2}
    assert [each["value"] for each in project.stored()] == [2, 10, 6]


def test_force_options_version_and_a_dropped_collection_all_recompute(project):
    project.job(DOUBLING)
    project.records(3)
    project.run()
    assert project.run("--force").counts == {"stored": 3}
    project.db.results.drop()
    assert project.run().counts == {"stored": 3}
    project.job(DOUBLING.replace("self.factor *", "1 + self.factor *"))
    edited = project.run()
    assert edited.counts == {"unchanged": 3} and "source changed" in edited.stderr
    project.job(DOUBLING + "        version = 2")
    assert project.run().counts == {"stored": 3}
    assert project.run("--option", "factor=3").counts == {"stored": 3}
    assert [each["value"] for each in project.stored()] == [0, 3, 6]


def test_the_last_record_of_a_key_wins_also_on_a_rerun(project):
    project.job(DOUBLING)
    project.records([{"id": 1, "n": 1}, *({"id": n} for n in range(2, 9000)), {"id": 1.0, "n": 7}])
    assert project.run().counts == {"stored": 8999, "duplicate": 1}
    assert project.run().counts == {"unchanged": 8999, "duplicate": 1}
    assert project.db.results.find_one(1)["value"] == 14


def test_with_no_key_identical_records_collapse_and_an_edited_one_is_new(project):
    project.job("class Results(Job): pass")
    project.records([{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"_id": "own", "a": 1}])
    assert project.run().counts == {"stored": 2, "duplicate": 1}
    project.records([{"a": 1, "b": 3}, {"_id": "own", "a": 2}])
    assert project.run().counts == {"stored": 2}
    assert len(project.stored()) == 3 and project.db.results.find_one("own")["a"] == 2


def test_a_document_that_is_not_ours_is_left_alone(project):
    project.job(DOUBLING)
    project.records(3)
    strangers = [{"_id": 0, "mine": True}, {"_id": 1, "_pipeline": {"other": {"v": 1}}}]
    project.db.results.insert_many(strangers)
    assert project.run("--force", status=1).counts == {"stored": 1, "failed": 2}
    assert project.db.results.find({"_id": {"$lt": 2}}).to_list() == strangers
    assert all("merge = True" in failure["error"] for failure in project.failures())


def test_results_in_a_newer_format_are_refused(project):
    project.job(DOUBLING)
    project.records(1)
    project.db.results.insert_one({"_id": 0, "_pipeline": {"results": {"v": 2}}})
    assert "Upgrade pipeline" in project.run(status=3).stderr


def test_several_jobs_merge_into_one_collection(project):
    project.job("""
        class Merging(Job):
            collection, key, merge = "results", "id", True
            field: str = "a"

            def preprocess(self, record):
                return {self.field: record["id"]}
    """)
    project.records(2)
    project.db.results.insert_one({"_id": 0, "own": 1})
    assert project.run(status=1).counts == {"stored": 1, "failed": 1}
    assert 'merge = "upsert"' in project.failures()[0]["error"]
    project.run("--set", "job.name=second", "--option", "field=b", "--set", "job.merge=upsert")
    project.run("--option", "field=c")
    assert project.stored() == [{"_id": 0, "own": 1, "b": 0, "c": 0}, {"_id": 1, "b": 1, "c": 1}]


def test_a_custom_write_keeps_its_progress_beside_the_collection(project, engine):
    project.job("""
        class Results(Job):
            key = "id"

            def write(self, db, documents):
                if any(document["_id"] == 3 for document in documents):
                    raise ValueError("not this one")
                db.results.insert_many({"was": document["_id"]} for document in documents)
    """)
    project.records(6)
    assert project.run(status=1).counts == {"stored": 5, "failed": 1}
    assert project.run(status=1).counts == {"unchanged": 5, "failed": 1}
    assert sorted(each["was"] for each in project.stored()) == [0, 1, 2, 4, 5]
    assert project.db["results.pipeline"].count_documents({}) == 5
    project.db.results.drop()
    assert project.run(status=1).counts == {"stored": 5, "failed": 1}


@pytest.mark.parametrize("vectors", ["binary", "array"])
def test_numpy_values_dates_decimals_and_uuids_are_stored(project, vectors):
    project.job(f"""
        import datetime, decimal, uuid
        import numpy as np

        class Results(Job):
            key, vectors = "id", "{vectors}"

            def preprocess(self, record):
                return {{
                    "vector": np.array([0.5, 1], np.float32), "half": np.array([2], np.float16),
                    "grid": np.eye(2, dtype=int), "wide": np.array([0.1]), "flag": np.bool_(True),
                    "count": np.int64(3), "score": np.float32(0.25), "id": uuid.UUID(int=1),
                    "day": datetime.date(2024, 1, 31), "price": decimal.Decimal("1.10"),
                }}
    """)
    project.records(1)
    project.run()
    [document] = project.stored()
    found = [document.pop("vector"), document.pop("half")]
    if vectors == "binary":
        found = [each.as_vector().data for each in found]
    assert found == [[0.5, 1], [2]]
    assert document == {
        **{"_id": 0, "grid": [[1, 0], [0, 1]], "wide": [0.1], "flag": True, "count": 3},
        **{"score": 0.25, "id": uuid.UUID(int=1), "price": Decimal128("1.10")},
        "day": dt.datetime(2024, 1, 31),
    }
    [exported] = project.cli("export").lines
    assert exported["vector"] == [0.5, 1] and "_pipeline" not in exported
    assert exported["price"] == {"$numberDecimal": "1.10"}


def test_export_pages_through_ids_of_every_type(project):
    project.job("class Results(Job): pass")
    ids = [*range(700), *(f"text {n:03}" for n in range(700))]
    project.records({"_id": each} for each in ids)
    project.run()
    assert [each["_id"] for each in project.cli("export").lines] == ids
