"""Equal input to the model is computed once, and never crosses what shapes a result."""

import pytest

from tests.jobs import tiny

JOB = """
    import ctypes

    class Results(Job):
        key = "id"
        suffix: str = ""

        def preprocess(self, record):
            if "parts" in record:
                return ({"text": text} for text in record["parts"])
            return {"text": record["text"]}

        def lookup(self, db, items):
            return join(db.products, items, on="text", into="product")

        def infer(self, items):
            note("inferred", "\\n".join(item["text"] for item in items))
            if any(item["text"] == "crash" for item in items):
                ctypes.string_at(0)
            return [
                ValueError("planted")
                if item["text"] == "bad"
                else {"loud": item["text"].upper() + self.suffix, "product": item["product"]}
                for item in items
            ]
"""
OWN_WRITE = """
        def write(self, db, documents):
            for each in documents:
                db.results.replace_one({"_id": each["_id"]}, each, upsert=True)
"""


@pytest.fixture
def project(project):
    project.environment |= {"PIPELINE_DEVICE__USE": "cpu", "PIPELINE_JOB__REUSE": "true"}
    project.job(JOB)
    return project


def tickets(count, start=0):
    return [{"id": n, "text": f"t{n % 30}"} for n in range(start, start + count)]


def inferred(project):
    """Since this was last asked."""
    texts = project.notes("inferred")
    project.write("inferred.notes", "")
    return sorted(texts)


def test_equal_items_are_computed_once_in_a_run_and_across_runs(project, engine):
    project.records([*tickets(300), {"id": "split", "parts": ["t1", "new", "new"]}])
    assert project.run().json["reused"] == 272 and len(inferred(project)) == 31
    project.records(tickets(300, start=300))
    assert project.run("--state-dir", "elsewhere").json["reused"] == 300 and not inferred(project)
    stored = {each["_id"]: each["loud"] for each in project.stored() if type(each["_id"]) is int}
    assert stored == {n: f"T{n % 30}" for n in range(600)}


@pytest.mark.parametrize("merge", [False, True])
def test_what_must_be_computed_afresh(project, merge):
    project.environment["PIPELINE_JOB__MERGE"] = '"upsert"' if merge else "false"
    project.records(tickets(30))
    project.run()
    inferred(project)
    project.db.results.update_one({"_id": 3}, {"$set": {"loud": "corrected by hand"}})
    project.records(tickets(60))
    project.run()
    assert inferred(project) == ["t3"] and project.stored()[33]["loud"] == "T3"
    project.cli("recompute", "--where", '{"_id": 5}')
    project.run()
    assert inferred(project) == ["t5"]
    for flags, count in (["--force"], 30), (["--option", "suffix=!"], 30), (["--no-reuse"], 60):
        project.run(*flags)
        assert len(inferred(project)) == count, flags
    project.cli("remove", "--yes")
    assert list(project.db.results.index_information()) == ["_id_"]


def test_a_failure_is_not_reused_and_a_crash_blames_only_records_with_that_item(project):
    texts = ["bad", "good", "crash"] * 2 + ["good"] * 20
    project.records({"id": n, "text": text} for n, text in enumerate(texts))
    assert project.run(status=1).counts == {"stored": 22, "failed": 4}
    assert sorted(each["line"] for each in project.failures()) == [1, 3, 4, 6]


@pytest.mark.parametrize("more", ["", OWN_WRITE], ids=["default write", "own write"])
def test_a_refresh_computes_only_the_items_that_differ(project, more):
    project.job(JOB + more)
    project.records([*tickets(90), {"id": "split", "parts": ["t1", "t7"]}])
    project.run()
    inferred(project)
    project.db.products.insert_one({"_id": "t7", "price": 1})
    assert project.run("--refresh").counts == {"stored": 4, "unchanged": 87}
    assert inferred(project) == (["t1", "t7"] if more else ["t7"])
    assert project.db.results.count_documents({"product.price": 1}) == 4
    assert "needs --reuse" in project.run("--refresh", "--no-reuse", status=2).stderr


@pytest.mark.parametrize("server", ["mongod", "replica_set"])
def test_a_live_sync_follows_what_join_has_read(project, request, server):
    project.use_server(request.getfixturevalue(server))
    project.job(JOB.replace('key = "id"', ""))
    project.db.tickets.insert_many({"text": each["text"]} for each in tickets(60))
    project.db.products.insert_one({"_id": "t7", "price": 1})
    sync = project.start("sync", "--from", "tickets", "--in-place", "--refresh")
    for price in 1, 2, 3:
        project.db.products.update_one({}, {"$set": {"price": price}})
        query = {"product.price": price}
        sync.wait_until(lambda query=query: project.db.tickets.count_documents(query) == 2)
    assert len(inferred(project)) == 32


def test_an_edit_computes_few_passages_and_a_rename_none(project, replica_set):
    project.use_server(replica_set)
    del project.environment["PIPELINE_JOB__REUSE"]
    tiny.save_embedder(project.folder / "tiny")
    sentences = [f"{text} {n}." for n, text in enumerate(tiny.texts(300, 12))]
    note = project.write("notes/a.md", " ".join(sentences))
    options = "--option", "model=./tiny", "--option", "passage_tokens=40"
    words = "sync", "--once", "notes", "--files", "*.md", "--job", "embed", *options, "--json"

    def computed(*flags):
        return -project.cli(*words, *flags).json["reused"] + project.db.embed.count_documents({})

    assert computed() > 50
    note.write_text(" ".join([*sentences[:100], "tea boils.", *sentences[100:]]))
    assert 1 <= computed() <= 3
    before = project.stored("embed")
    note.rename(note.with_name("b.md"))
    with project.db.embed.watch() as stream:
        assert computed("--state-dir", "another") == 0
        events = [stream.next()["operationType"] for _ in range(2 * len(before))]
    assert events == ["insert"] * len(before) + ["delete"] * len(before)
    for old, new in zip(before, project.stored("embed"), strict=True):
        assert new == old | {"_id": old["_id"] | {"key": "b.md"}, "path": "b.md"}
