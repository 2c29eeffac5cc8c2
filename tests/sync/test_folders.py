"""Files as records, and a sync of files."""

import os
import time

from tests.sync.conftest import JOB, loud

FILES = "notes", "--files", "**/*.md"
READER = """
    class Results(Job):
        def preprocess(self, record):
            return {**record, "loud": self.path(record["path"]).read_text().upper()}
"""


def test_a_file_is_recomputed_when_its_content_changes(project, engine):
    project.job(READER)
    first, second = project.write("notes/a.md", "tea"), project.write("notes/b/c d.md", "milk")
    project.write("notes/skipped.txt", "")
    project.write("notes/photo.md", b"\xff\xd8")
    assert project.cli("run", *FILES, "--json", status=1).counts == {"stored": 2, "failed": 1}
    assert project.stored()[1] == {"_id": "b/c d.md", "path": "b/c d.md", "size": 4, "loud": "MILK"}
    before = second.stat()
    second.write_text("silk")
    os.utime(second, ns=(before.st_atime_ns, before.st_mtime_ns))
    first.touch()
    (project.folder / "notes/photo.md").unlink()
    assert project.cli("sync", "--once", *FILES, "--json").counts == {"stored": 1, "unchanged": 1}
    assert project.failures() == []
    assert "'*.nd'" in project.cli("sync", "--once", "notes", "--files", "*.nd", status=2).stderr
    assert loud(project) == {"'a.md'": "TEA", "'b/c d.md'": "SILK"}


def test_a_running_sync_notices_files_long_before_its_next_rescan(project, service):
    project.job(READER)
    project.write("notes/a.md", "tea")
    sync = service.start(*FILES, "--set", "sync.rescan_seconds=3600", command="sync")
    sync.wait_until(lambda: loud(project) == {"'a.md'": "TEA"})
    project.write("notes/new/b.md", "milk")
    (project.folder / "notes/a.md").unlink()
    sync.wait_until(lambda: loud(project) == {"'new/b.md'": "MILK"})
    (project.folder / "notes").rename(project.folder / "away")
    sync.wait_to_say("Nothing was removed")
    assert len(project.stored()) == 1
    assert service.status()["sync"]["mode"] == "rescan"
    sync.process.terminate()
    sync.finish()


def test_a_file_that_the_pattern_does_not_match_starts_no_rescan(project, service):
    project.job(READER)
    project.write("notes/a.md", "tea")
    project.write("notes/app.log", "")
    sync = service.start(*FILES, "--set", "sync.rescan_seconds=3600", command="sync")
    sync.wait_to_say("1 stored")
    project.db.results.delete_many({})  # Any rescan would bring it back.
    for line in range(10):
        project.write("notes/app.log", str(line))
        time.sleep(0.2)
    assert not project.stored()
    project.write("notes/b.md", "milk")
    sync.wait_until(lambda: len(project.stored()) == 2)


def test_a_line_that_cannot_be_read_keeps_every_result(project):
    project.job(JOB.format(attributes='key = "id"'))
    project.records({"id": n, "text": "a"} for n in range(3))
    project.run()
    project.write("input.jsonl", '{"id": 0, "text": "a"}\n{"id": 1, "te')
    assert "Nothing was removed" in project.cli("sync", "--once", "input.jsonl", status=1).stderr
    assert len(project.stored()) == 3
    project.records([{"id": 0, "text": "a"}])
    assert project.cli("sync", "--once", "input.jsonl", "--json").json["removed"] == 2
