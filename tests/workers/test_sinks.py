"""The sinks on a real server, with no processes between."""

import pytest

from pipeline.definition.spec import JobInfo
from pipeline.mongo import progress
from pipeline.mongo.bulk import Bulk
from pipeline.mongo.documents import results_of
from pipeline.protocol.messages import Store
from pipeline.records.chunk import Chunk, Parts
from pipeline.workers.sinks import sink_for
from pipeline.workers.sinks.merge import remove_merged
from pipeline.workers.sinks.replace import remove_documents


@pytest.fixture
def store(project):
    """Stores a job's result for each key: a dict, a list of parts, or None to drop it."""

    def store(name, results, merge=False):
        info = JobInfo(
            name, "results", None, 1, merge, "binary", False, frozenset(), b"", "", False
        )
        sink, keys = sink_for(info, Store()), list(results)
        marks = [repr(each).encode() for each in results.values()]
        values = [
            sink.encode(result, key, mark, None)
            if type(result) is dict
            else Parts(
                sink.encode(part, key, mark, (n, len(result)))
                for n, part in enumerate(result or ())
            )
            for (key, result), mark in zip(results.items(), marks, strict=True)
        ]
        found = progress.find(project.db, info, progress.survey(project.db, info), keys, marks)
        chunk = Chunk(list(range(len(keys))), keys, marks, found.stored, values)
        return sink.write(Bulk(project.db.results, lambda call: call()), chunk)

    return store


def test_a_merge_removes_only_what_it_added(project, store):
    project.db.results.insert_many({"_id": n, "text": "mine", "none": None} for n in range(2))
    echo = {"text": "mine", "none": None, "score": 1}
    for results in ({0: echo, 1: echo}, {0: echo | {"more": 2}, 1: echo}, {0: {"a": 3}, 1: None}):
        assert store("job", results, merge=True) == {}
    own = {"text": "mine", "none": None}
    assert project.stored() == [{"_id": 0, **own, "a": 3}, {"_id": 1, **own}]
    assert project.db.results.find_one(1) == {"_id": 1, **own}


@pytest.mark.parametrize("then", [None, {"other": 1}])
def test_a_merge_removes_nothing_where_the_mark_does_not_say_what_was_there(project, store, then):
    mark = {"v": 1, "fp": b"old", "fields": ["text", "score"]}
    project.db.results.insert_one({"_id": 0, "text": "a", "score": 1, "_pipeline": {"job": mark}})
    store("job", {0: {"text": "a", "score": 2}}, merge=True)
    store("job", {0: then}, merge=True)
    assert project.stored() == [{"_id": 0, "text": "a", "score": 2, **(then or {})}]


def test_a_field_that_two_jobs_merged_outlives_one_of_them(project, store):
    for name in ("first", "second"):
        store(name, {0: {"shared": 1}}, merge="upsert")
    store("first", {0: None}, merge="upsert")
    assert project.stored() == [{"_id": 0, "shared": 1}]


def test_what_another_job_merged_outlives_a_change_and_a_drop(project, store):
    store("maker", {0: {"a": 1, "b": 1}, 1: {"a": 1}, 2: {"a": 1}})
    store("tagger", {0: {"tag": "x"}, 1: {"tag": "y"}}, merge=True)
    assert store("maker", {0: {"a": 2}, 1: None, 2: None}) == {}
    assert project.stored() == [{"_id": 0, "a": 2, "tag": "x"}, {"_id": 1, "tag": "y"}]
    assert project.db.results.distinct("_id", results_of("maker")) == [0]
    assert project.db.results.distinct("_id", results_of("tagger")) == [0, 1]
    assert store("maker", {1: {"a": 3}}) == {}
    assert project.stored()[1] == {"_id": 1, "a": 3, "tag": "y"}


def test_replacing_many_pairs_each_with_its_key_and_refuses_only_the_faulty(project, store):
    project.db.results.create_index("unique", unique=True)
    keys = [*range(150), *map(str, range(150))]
    store("job", {key: {"unique": repr(key), "was": "$old"} for key in keys})
    changed = {key: {"unique": repr(key), "a.b": {"$c": "$d"}} for key in reversed(keys)}
    changed[7.0] = changed.pop(7)
    changed[9]["unique"] = "'9'"
    errors = store("job", changed)
    assert [list(changed)[at] for at in errors] == [9]
    changed[9] = {"unique": "9", "was": "$old"}
    assert {each.pop("_id"): each for each in project.stored()} == changed


def test_results_are_removed_by_their_jobs_name_alone(project, store):
    store("maker", {0: {"a": 1}, 1: {"a": 1}, 2: {"a": 1}})
    store("tagger", {1: {"tag": "x"}, 2: {"tag": "y"}}, merge=True)
    bulk = Bulk(project.db.results, lambda call: call())
    remove_documents(bulk, "tagger", [1])  # It merged into that document, and did not make it.
    remove_documents(bulk, "maker", [0, 1])
    assert remove_merged(bulk, "tagger", [2]) == {}
    assert project.stored() == [{"_id": 1, "tag": "x"}, {"_id": 2, "a": 1}]
