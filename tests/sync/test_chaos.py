"""A seeded writer works on while workers, the sync and the primary are killed."""

import contextlib
import random
import threading
import time
from collections import Counter

import psutil
import pytest
from pymongo.errors import PyMongoError

from tests.support.servers import Mongod, ReplicaSet
from tests.sync.conftest import JOB, loud

FAULTS = {"worker": 6, "sync": 2, "primary": 1}
WHERE = "--where", '{"hidden": {"$ne": true}}'


class Writer(threading.Thread):
    def __init__(self, articles, seed, with_parts):
        super().__init__(daemon=True)
        self._articles, self._chance = articles, random.Random(seed)
        self._forms = ["t{}"] * 6 + ["drop"] + ["t{}|u", "t{}|u|v"] * with_parts
        self.writes, self.should_stop = 0, False

    def run(self):
        chance, articles = self._chance, self._articles
        while not self.should_stop:
            which = {"_id": chance.choice([int, str])(chance.randrange(150))}
            text = chance.choice(self._forms).format(self.writes)
            with contextlib.suppress(PyMongoError):
                match chance.randrange(10):
                    case 0:
                        articles.delete_one(which)
                    case 1:
                        articles.update_one(which, {"$set": {"hidden": chance.random() < 0.5}})
                    case 2:
                        articles.replace_one(which, {"text": text}, upsert=True)
                    case _:
                        articles.update_one(which, {"$set": {"text": text}}, upsert=True)
                self.writes += 1
            time.sleep(0.003)


@pytest.mark.parametrize(
    ("mode", "in_place"),
    [
        pytest.param("stream", False, marks=pytest.mark.slow),
        ("stream", True),
        ("rescan", False),
        ("rescan", True),
    ],
)
def test_once_it_is_quiet_the_results_are_those_of_a_fresh_run(project, mode, in_place):
    with ReplicaSet(1 if in_place else 3) if mode == "stream" else Mongod() as server:
        project.use_server(server)
        if mode == "rescan":
            project.environment["PIPELINE_SYNC__RESCAN_SECONDS"] = "0.1"
        project.environment["PIPELINE_SYNC__MAX_REMOVED_FRACTION"] = "1"
        articles, chance = project.db.articles, random.Random(f"{mode} {in_place}")
        articles.insert_many({"_id": n, "text": "first"} for n in range(100, 3000))
        words = "sync", "--from", "articles", *WHERE, *["--in-place"] * in_place
        if in_place == (mode == "stream"):  # The fresh run that it must agree with reuses nothing.
            project.job(
                JOB.format(attributes="").replace("else record", 'else {"text": record["text"]}')
            )
            words += ("--reuse",)
        sync, writer = project.start(*words), Writer(articles, chance.random(), not in_place)
        writer.start()
        plan, dealt = list(Counter(FAULTS).elements()), Counter()
        for fault in chance.sample(plan, len(plan)):
            seen, written = len(project.notes("inferred")), writer.writes
            sync.wait_until(lambda written=written: writer.writes > written + 30)
            sync.wait_until(lambda seen=seen: len(project.notes("inferred")) > seen + 40)
            if fault == "primary":
                server.kill()
                server.start()
            elif fault == "sync":
                sync.process.kill()
                sync.finish(None)
                sync = project.start(*words)
            else:
                sync.wait_until(lambda sync=sync: _kill_one(sync.workers(), chance))
            dealt[fault] += 1
        writer.should_stop = True
        writer.join()
        assert dealt == FAULTS and writer.writes > 100

        fresh = "--from", "articles", *WHERE, "--collection", "fresh", "--state-dir", "other"
        project.cli("run", *fresh)
        results = "articles" if in_place else "results"
        sync.wait_until(
            lambda: {k: v for k, v in loud(project, results).items() if v} == loud(project, "fresh")
        )
        sync.process.terminate()
        sync.finish()
        assert project.failures() == []
        before = project.db.command("dbHash", collections=[results])["md5"]
        assert "stored" not in project.cli(*words, "--once", "--json").counts
        assert project.db.command("dbHash", collections=[results])["md5"] == before
        project.close()


def _kill_one(workers, chance):
    with contextlib.suppress(psutil.NoSuchProcess, IndexError):
        chance.choice(workers).kill()
        return True
