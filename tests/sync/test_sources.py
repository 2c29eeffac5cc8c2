"""A sync removes only what its own source made."""

import os
import sqlite3

import pytest

from pipeline.mongo.documents import CATALOG
from tests.sync.conftest import IN_PLACE, JOB, loud, once, synced, texts
from tests.sync.test_folders import READER

MARKDOWN = "--files", "**/*.md"


def notes(project, folder, names):
    for name in names:
        project.write(f"{folder}/{name}.md", str(name))


def test_a_second_folder_or_file_leaves_the_first_ones_results(project):
    project.job(READER)
    notes(project, "work", range(9))
    notes(project, "home", ["tea", 0])
    project.write("home/0.md", "other")
    synced(project, "work", *MARKDOWN)
    second = synced(project, "home", *MARKDOWN)
    assert (second.counts, second.json["removed"]) == ({"stored": 2}, 0)
    assert 'another source made, such as that with the _id "0.md"' in second.stderr
    (project.folder / "home/tea.md").unlink()
    project.db.drop_collection(CATALOG)  # The marks are enough.
    assert synced(project, "home", *MARKDOWN).json["removed"] == 1
    assert len(project.stored()) == 9


def test_a_moved_folder_and_todays_snapshot_inherit(project):
    project.job(JOB.format(attributes='key = "id"'))
    for day, ids in enumerate([range(10), range(2, 10), range(3, 9)]):
        text = "same" if day else "first"  # On the second day, every record has changed.
        project.records(({"id": n, "text": text} for n in ids), f"day-{day}.jsonl")
        run = synced(project, f"day-{day}.jsonl")
        assert [each["_id"] for each in project.stored()] == list(ids)
        assert "another source" not in run.stderr
    assert run.counts == {"unchanged": 6}
    [listed] = project.cli("jobs", "--json").lines
    assert listed["sources"] == [str(project.folder / "day-2.jsonl")]
    before = project.db.results.find().to_list()
    assert once(project, "day-1.jsonl", "--limit", 7).counts == {"stored": 1, "unchanged": 6}
    assert project.db.results.find({"_id": {"$gt": 2}}).to_list() == before


def test_another_sources_failures_stay_open_and_their_retry_stays_that_sources(project):
    project.job(JOB.format(attributes='key = "_id"'))
    project.records([{"_id": "old", "text": "fail"}])
    project.run(status=1)
    project.db.articles.insert_many(texts("a"))
    synced(project)
    project.write("mended", "")
    assert project.cli("retry", 1, "--json").counts == {"stored": 1}
    synced(project)
    assert loud(project) == {"0": "A", "'old'": "FAIL"}


def test_after_a_change_of_filter_the_guard_has_no_floor_and_keeps_refusing(project):
    documents = [{"_id": n, "text": "a", "lang": "en" if n < 5 else "de"} for n in range(10)]
    project.db.articles.insert_many(documents)
    synced(project, *IN_PLACE, "--where", '{"lang": "en"}')
    german = *IN_PLACE, "--where", '{"lang": "de"}'
    for _ in range(2):
        assert "5 of 5 results would go" in synced(project, *german, status=3).stderr
    assert set(loud(project, "articles").values()) == {"A"}
    assert synced(project, *german, "--set", "sync.max_removed_fraction=1").json["removed"] == 5


@pytest.mark.parametrize("has_history", [True, False])
def test_results_from_before_sources_are_adopted(project, has_history):
    """With the ledger's word for it, even though most of them have left the source."""
    project.db.articles.insert_many(texts(*"abcde"))
    synced(project)
    project.db.results.update_many({}, {"$unset": {"_pipeline.results.src": ""}})
    project.db.drop_collection(CATALOG)
    with sqlite3.connect(project.state / "ledger.sqlite") as ledger:
        older = "UPDATE runs SET request = json_remove(request, '$.source')"
        ledger.execute(older if has_history else "DELETE FROM runs")
    left = 2 if has_history else 3
    project.db.articles.delete_many({"_id": {"$gte": left}})
    run = synced(project)
    assert (run.counts, run.json["removed"]) == ({"unchanged": left}, 5 - left)


def test_links_into_a_disk_that_has_gone_keep_their_results(project):
    project.job(READER)
    notes(project, "disk", range(6))
    notes(project, "notes", ["own"])
    for number in range(6):
        (project.folder / f"notes/{number}.md").symlink_to(project.folder / f"disk/{number}.md")
    synced(project, "notes", *MARKDOWN)
    (project.folder / "disk").rename(project.folder / "away")
    assert synced(project, "notes", *MARKDOWN, status=1).counts == {"unchanged": 1, "failed": 6}
    (project.folder / "away").rename(project.folder / "disk")
    assert synced(project, "notes", *MARKDOWN).counts == {"unchanged": 7}


def walk(folder, **settings):
    from pipeline.core.settings import InputSettings
    from pipeline.inputs.folders import Folder
    from pipeline.protocol.orders import Walk

    order = Walk(str(folder), InputSettings(files="**/*.md", **settings), "", "")
    return Folder(order, "", folder.with_name("hashes"), 2**20)


def test_a_folder_that_goes_during_a_walk_leaves_a_gap(project):
    notes(project, "notes", range(9))
    records = (folder := walk(project.folder / "notes")).records()
    next(records)
    (project.folder / "notes").rename(project.folder / "away")
    assert list(records) == [] and "Cannot read" in folder.gap


def test_an_inner_folder_that_cannot_be_entered_leaves_a_gap(project, monkeypatch):
    notes(project, "notes", ["a", "inner/b"])

    def refusing(call):
        def refuse(path, *more, **others):
            if str(path).endswith("inner/b.md"):
                raise PermissionError(13, "Permission denied")
            return call(path, *more, **others)

        return refuse

    monkeypatch.setattr(os, "lstat", refusing(os.lstat))
    monkeypatch.setattr("builtins.open", refusing(open))
    folder = walk(project.folder / "notes")
    assert [name for name, _ in folder.records()] == ["a.md"] and "inner/b.md" in folder.gap


def test_excluded_files_and_a_network_drives_own_folders_are_left_out(project):
    names = ["a", "drafts/b", "c/d.old", "c/e", "@eaDir/a", "c/#recycle/f"]
    notes(project, "notes", names)
    records = walk(project.folder / "notes", exclude=["drafts", "**/*.old.md"]).records()
    assert sorted(name for name, _ in records) == ["a.md", "c/e.md"]


def test_a_file_that_changes_or_goes_while_it_is_read_is_read_again(project):
    project.job("""
        class Results(Job):
            def preprocess(self, record):
                file, is_busy = self.path(record["path"]), (HERE / "busy").exists()
                if is_busy:
                    file.rename(away := file.with_suffix(".away"))
                    if record["path"] == "edited.md":
                        file.write_text("between")
                try:
                    return {"loud": file.read_text().upper()}
                finally:
                    if is_busy:
                        away.replace(file)
    """)
    notes(project, "notes", ["edited", "away"])
    project.write("busy", "")
    first = synced(project, "notes", *MARKDOWN, status=1)
    assert "changed or went away" in first.stderr and loud(project) == {"'edited.md'": "BETWEEN"}
    (project.folder / "busy").unlink()
    assert synced(project, "notes", *MARKDOWN).counts == {"stored": 2}
    assert loud(project) == {"'away.md'": "AWAY", "'edited.md'": "EDITED"}


def test_under_a_collation_a_key_in_another_case_is_another_key(project):
    project.db.create_collection("articles", collation={"locale": "en", "strength": 2})
    project.db.articles.insert_many({"_id": name, "text": "a"} for name in ("ann", "bob"))
    synced(project)
    project.db.articles.delete_one({"_id": "ann"})
    project.db.articles.insert_one({"_id": "Ann", "text": "a"})
    synced(project)
    assert [each["_id"] for each in project.stored()] == ["Ann", "bob"]


def test_a_view_whose_ids_repeat_loses_no_row_or_is_refused(project):
    rows = ({"_id": n, "notes": [{"id": 7 * n + k} for k in range(7)]} for n in range(700))
    project.db.articles.insert_many(rows)
    unwound = [{"$unwind": "$notes"}, {"$set": {"text": "a"}}]
    project.db.create_collection("notes", viewOn="articles", pipeline=unwound)
    project.db.create_collection("bare", viewOn="articles", pipeline=[{"$unset": "_id"}])
    assert "with --key" in synced(project, "--from", "notes", status=2).stderr
    assert "rows without an _id" in synced(project, "--from", "bare", status=2).stderr
    assert synced(project, "--from", "notes", "--key", "notes.id").counts == {"stored": 4900}


def test_a_filter_may_take_longer_than_any_call_of_our_own(project):
    hasty = (
        "\n    import pipeline.workers.database\n    pipeline.workers.database._OWN_CALL_MS = 1500"
    )
    project.job(hasty + JOB.format(attributes=""))
    project.db.articles.insert_many(texts("a"))
    slow = synced(project, "--from", "articles", "--where", '{"$where": "sleep(1600) || true"}')
    assert slow.counts == {"stored": 1} and "waiting" not in slow.stderr.lower()
