"""The simulation's short form: seeded users, with a real sync on a real server."""

import random
from collections import Counter

from tests.sync.conftest import JOB, loud, synced

DEEDS = {"edits": 6, "deletes": 3, "saves a copy": 2, "recomputes": 1, "drops results": 1}
DEEDS |= {"changes an option": 1, "changes the filter": 1, "imports": 1, "runs a file": 1}


def test_once_it_is_quiet_each_source_has_a_fresh_runs_results(project, mode):
    project.job(JOB.format(attributes="times: int = 1").replace("upper()", "upper() * self.times"))
    chance, articles = random.Random(mode), project.db.articles
    articles.insert_many({"_id": n, "text": f"t{n}", "rank": n % 10} for n in range(60))
    project.records({"_id": f"file {n}", "text": "f"} for n in range(20))
    project.db.results.insert_one(strangers := {"_id": "a stranger's"})
    own, has_file = {"times": 1, "rank": 10}, False

    def flags():
        where = f'{{"rank": {{"$lt": {own["rank"]}}}}}'
        return "--from", "articles", "--where", where, "--option", f"times={own['times']}"

    second_job = "--from", "articles", "--in-place", "--job-name", "second", "--fields", "text"
    beside, sync = project.start("sync", *second_job), project.start("sync", *flags())
    sync.wait_to_say(" stored")
    for deed in chance.sample(plan := list(Counter(DEEDS).elements()), len(plan)):
        which = {"_id": chance.choice(articles.distinct("_id"))}
        if deed == "edits":
            articles.update_one(which, {"$set": {"text": f"t{chance.random()}"}})
        elif deed == "deletes":
            articles.delete_one(which)
        elif deed == "saves a copy":
            copy = articles.find_one(which) | {"text": "saved"}
            for _ in range(2):
                articles.update_one(which, {"$set": copy})
                beside.wait_until(lambda which=which: articles.find_one(which | {"loud": "SAVED"}))
        elif deed == "recomputes":
            project.cli("recompute", "--job-name", "second")
        elif deed == "drops results":
            project.db.results.drop()
            project.db.results.insert_one(strangers)
            has_file = False
        elif deed == "imports":
            project.db.loading.insert_many(articles.find({}, {"text": 1, "rank": 1}).skip(3))
            project.db.loading.rename("articles", dropTarget=True)
        else:
            sync.process.kill()
            sync.finish(None)
            own["times"] += deed == "changes an option"
            own["rank"] -= deed == "changes the filter"
            if deed == "runs a file":
                has_file = bool(synced(project, "input.jsonl"))
            sync = project.start("sync", *flags())

    documents = articles.find({}, {"text": 1, "rank": 1}).to_list()
    matching = (each for each in documents if each["rank"] < own["rank"])
    expected = {repr(each["_id"]): each["text"].upper() * own["times"] for each in matching}
    expected |= {repr(f"file {n}"): "F" for n in range(20 * has_file)} | {
        repr(strangers["_id"]): None
    }
    sync.wait_until(lambda: loud(project) == expected)
    in_place = {repr(each["_id"]): each["text"].upper() for each in documents}
    beside.wait_until(lambda: loud(project, "articles") == in_place)
    for each in sync, beside:
        each.process.terminate()
        each.finish()
    # Work may be owed that changes no value: after `recompute`, or since the second job's field is
    # part of the first one's record.
    for words in second_job, flags():
        assert synced(project, *words).counts.keys() <= {"unchanged", "stored"}
    assert (loud(project), loud(project, "articles")) == (expected, in_place)
    assert articles.find({}, {"text": 1, "rank": 1}).to_list() == documents
    before = project.db.command("dbHash", collections=["articles", "results"])["md5"]
    for words in flags(), second_job:
        assert synced(project, *words).counts.keys() == {"unchanged"}
    assert project.db.command("dbHash", collections=["articles", "results"])["md5"] == before
