"""In place: filters on a job's own fields, placeholders, and several jobs on one collection."""

import struct

import bson
import pytest
from bson.raw_bson import RawBSONDocument
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.mongo.own_fields import as_if_absent
from tests.support.waiting import wait_for
from tests.sync.conftest import IN_PLACE, JOB, loud, once, synced, texts

CHAINED = """
    class Loud(Job):
        into: str = "loud"

        def preprocess(self, record):
            if record["text"] == "gate":
                note("gate")
                wait_for_file("go")
            return None if record["text"] == "drop" else {self.into: record["text"].upper()}

    class Twice(Job):
        def preprocess(self, record):
            note("twice", record["loud"])
            return {"twice": 2 * record["loud"]}

    class Clock(Job):
        def preprocess(self, record):
            return {self.name: time.time()}
"""
FIRST = *IN_PLACE, "--job", "job.py:Loud", "--fields", "text"
SECOND = *IN_PLACE, "--job", "job.py:Twice", "--fields", "loud", "--after", "loud"

VALUES = st.sampled_from([None, 1, 2, "a"])
CONDITIONS = st.one_of(
    VALUES,
    st.builds(lambda exists: {"$exists": exists}, st.booleans()),
    st.dictionaries(st.sampled_from(["$eq", "$ne", "$gte", "$lt"]), VALUES, min_size=1),
    st.dictionaries(st.sampled_from(["$in", "$nin"]), st.lists(VALUES), min_size=1),
    st.just({"$type": "null"}),
    st.just({"$not": {"$gt": 1}}),
)
FILTERS = st.recursive(
    st.dictionaries(st.sampled_from(["size", "size.n", "other"]), CONDITIONS, min_size=1)
    | st.builds(lambda value: {"$expr": {"$gt": ["$size", value]}}, VALUES),
    lambda inner: st.dictionaries(
        st.sampled_from(["$and", "$or", "$nor"]), st.lists(inner, min_size=1), min_size=1
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def before_and_after(mongod):
    db = mongod.client.own_fields
    for id, (was, size) in enumerate((a, b) for a in ({}, {"size": None}) for b in (1, {"n": 2})):
        mark = {"job": {"fields": ["size"], **({"was": was} if was else {})}}
        db.before.insert_one({"_id": id, "other": id, **was})
        db.after.insert_one({"_id": id, "other": id, "size": size, "_pipeline": mark})
    for each in db.before, db.after:
        each.insert_one({"_id": "the application's", "size": 2})
    yield db.before, db.after
    mongod.client.drop_database(db.name)


@settings(max_examples=200)
@given(where=FILTERS)
def test_a_filter_matches_as_it_did_before_the_job(before_and_after, where):
    before, after = before_and_after
    assert after.distinct("_id", as_if_absent(where, "job")) == before.distinct("_id", where)


def test_a_backfill_stays_and_follows_edits(project, mode, follow):
    project.db.articles.insert_many([*texts("a", "b"), {"_id": 2, "text": "c", "loud": "mine"}])
    flags = *IN_PLACE, "--where", '{"loud": {"$exists": false}}'
    assert synced(project, *flags).counts == {"stored": 2}
    assert synced(project, *flags).counts == {"unchanged": 2}
    sync = follow(*flags)
    project.db.articles.update_one({"_id": 0}, {"$set": {"text": "d"}})
    sync.wait_until(lambda: loud(project, "articles") == {"0": "D", "1": "B", "2": "mine"})
    assert sorted(project.notes("inferred")) == ["a", "b", "d"]


@pytest.mark.parametrize("fields", [(), ("--fields", "text")])
def test_a_null_placeholder_is_filled_once_and_is_null_again_afterwards(project, fields):
    original = [{"_id": n, "loud": None, "text": "a", "on": True} for n in range(3)]
    project.db.articles.insert_many(original)
    flags = *IN_PLACE, *fields, "--where", '{"on": true}'
    assert synced(project, *flags).counts == {"stored": 3}
    project.db.articles.update_one({"_id": 0}, {"$set": {"on": False}})
    assert synced(project, *flags).counts == {"unchanged": 2}
    assert project.db.articles.find_one({"_id": 0}) == original[0] | {"on": False}


def test_a_placeholder_is_filled_though_its_document_changes_and_changes_back(project):
    project.db.articles.insert_one({"_id": 0, "text": "gate", "loud": None, "locked": False})
    run = project.start("run", *IN_PLACE)
    run.wait_until(lambda: project.notes("gate"))
    project.db.articles.update_one({}, {"$set": {"locked": True}})
    project.write("go", "")
    run.finish()
    project.db.articles.update_one({}, {"$set": {"locked": False}})
    once(project, *IN_PLACE)
    assert loud(project, "articles") == {"0": "GATE"}


def test_a_failure_names_its_document_and_the_way_out(project):
    project.db.articles.insert_one({"_id": "mine", "text": "a", "loud": "kept by an ODM"})
    said = once(project, *IN_PLACE, status=1).stderr
    assert 'articles _id "mine" failed in write' in said and "`pipeline retry`" in said


def test_a_removal_that_a_validator_refuses_fails_alone(project):
    articles, flags = project.db.articles, (*IN_PLACE, "--where", '{"hidden": null}')
    articles.insert_many(texts(*"abcde"))
    synced(project, *flags)
    articles.update_many({"_id": {"$lt": 2}}, {"$set": {"hidden": True}})
    rule = {"$or": [{"_id": {"$ne": 0}}, {"loud": {"$exists": True}}]}
    project.db.command("collMod", "articles", validator=rule)
    run = synced(project, *flags, status=1)
    assert (run.counts, run.json["removed"]) == ({"unchanged": 3, "failed": 1}, 1)
    assert "_id 0 failed in write: MongoDB refused to remove" in run.stderr


def test_a_document_with_a_name_twice_fails_and_keeps_both_values(project):
    fields = bson.encode({"_id": 0, "text": "a", "x": 1})[4:-1] + bson.encode({"x": 2})[4:]
    raw = struct.pack("<i", len(fields) + 4) + fields
    project.db.articles.insert_one(RawBSONDocument(raw))
    assert "a field name twice" in once(project, *IN_PLACE, status=1).stderr
    assert next(project.db.articles.find_raw_batches()) == raw


def test_other_options_that_unset_a_field_say_so(project):
    project.job(CHAINED)
    project.db.articles.insert_many(texts("a"))
    once(project, *FIRST)
    assert "its own --job-name" in once(project, *FIRST, "--option", "into=other").stderr
    assert "--job-name" not in once(project, *FIRST, "--job-name", "again").stderr
    assert project.stored("articles") == [{"_id": 0, "text": "a", "other": "A", "loud": "A"}]


def test_a_job_waits_until_the_one_before_is_up_to_date(project, engine):
    project.job(CHAINED)
    articles = project.db.articles
    articles.insert_many(texts("a", "b", "c"))
    assert "No job named 'loud'" in synced(project, *SECOND, status=2).stderr
    once(project, *FIRST, "--limit", 2)
    articles.update_one({"_id": 1}, {"$set": {"text": "edited"}})
    run = synced(project, *SECOND)
    assert run.counts == {"stored": 1} and "2 documents must wait for loud" in run.stderr
    articles.update_one({"_id": 0}, {"$set": {"text": "drop"}})
    synced(project, *FIRST)
    synced(project, *SECOND)
    assert [each.get("twice") for each in project.stored("articles")] == [None, 2 * "EDITED", "CC"]
    cycle = synced(project, *FIRST, "--after", "twice", status=2)
    assert "loud after twice after loud" in cycle.stderr


def test_running_syncs_hand_each_document_on(project, mode):
    project.job(CHAINED)
    articles = project.db.articles
    articles.insert_many(texts("a"))
    second = project.start("sync", *SECOND)
    second.wait_to_say("Every document waits for it")
    project.start("sync", *IN_PLACE, "--job", "job.py:Loud")  # It reads every field but `twice`.
    second.wait_until(lambda: articles.find_one({"twice": "AA"}))
    articles.update_one({"_id": 0}, {"$set": {"text": "b"}})
    second.wait_until(lambda: articles.find_one({"twice": "BB"}))
    assert project.notes("twice") == ["A", "B"] and project.failures() == []


def test_jobs_that_feed_each_other_stop_and_name_the_remedy(project, mode):
    project.job(CHAINED)
    project.db.articles.insert_many(texts("a"))
    clock = "sync", *IN_PLACE, "--job", "job.py:Clock", "--job-name"
    syncs = [project.start(*clock, name) for name in ("tick", "tock")]
    stopped = wait_for(lambda: next((each for each in syncs if not each.running), None))
    assert "are in a loop in articles" in stopped.finish(2).stderr and "--fields" in stopped.stderr


def test_jobs_that_read_each_others_steady_results_never_stop(project):
    project.job(JOB.format(attributes="").replace('"loud"', "self.name"))
    project.db.articles.insert_many(texts("a"))
    names = "first", "second", "first", "second"
    counts = [once(project, *IN_PLACE, "--job-name", name).counts for name in names]
    assert counts[-1] == {"unchanged": 1}
