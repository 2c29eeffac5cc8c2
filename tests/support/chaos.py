"""Kills and freezes a run's workers, and kills its server, at seeded points of its progress."""

import contextlib
import random
import signal
import time
from collections import Counter

import psutil
from pymongo.errors import PyMongoError

from tests.support import serial


def chaotic_records(chance, count, crashes):
    records = [
        serial.random_record(chance, chance.randrange(20 * count), True, failure_rate=10 / count)
        for _ in range(count)
    ]
    sound = [each for each in records if "fails" not in each and each.get("parts") != 0]
    for record in chance.sample(sound, crashes):
        record["crashes"] = chance.choice(serial.STAGES[:3])
    return records


def run_in_chaos(project, server, seed, count, faults, crashes):
    """`faults` counts "kill", "freeze", "server" and "supervisor". Returns those dealt."""
    chance, model = random.Random(seed), serial.SerialModel()
    records = chaotic_records(chance, count, crashes)
    model.run(records)
    expected = model.documents()
    project.job(serial.JOB)
    project.records(records)
    serial.forbid_planted_results(project.db)
    plan, dealt = list(Counter(faults).elements()), Counter()
    chance.shuffle(plan)
    run, uncounted = project.start_run(), 0
    for number, fault in enumerate(plan):
        due = 0.8 * len(expected) * number / len(plan) - uncounted
        while run.running and not (_stored(project) >= due and project.workers(run)):
            time.sleep(0.005)
        time.sleep(chance.random() / 20)
        if not run.running:
            break
        if fault == "server":
            before = _stored(project)
            server.kill()
            server.start()
            uncounted += before - _stored(project)  # The estimate falls back to a checkpoint's.
        elif fault == "supervisor":
            run.process.kill()
            run.finish(None)
            before, run = _stored(project), project.start_run()
            # Overdue kills would all hit the reader, and a dozen of those end a run.
            while run.running and _stored(project) <= before:
                time.sleep(0.005)
        elif not _signal_a_worker(project.workers(run), chance, fault):
            continue
        dealt[fault] += 1
    assert run.finish(None, seconds=3600).status == 1, f"seed {seed}: {run.stderr[-5000:]}"
    failures = project.failures()
    blamed = {failure["key"]: failure["stage"] for failure in failures}
    innocent = [failure for failure in failures if failure["key"] not in model.failed]
    assert blamed == model.stage_of_failures(), f"seed {seed}: {innocent[:3]}"
    assert run.counts["failed"] == len(failures), f"seed {seed}"
    found = serial.by_id(project.stored())
    wrong = [key for key in found.keys() | expected.keys() if found.get(key) != expected.get(key)]
    assert not wrong, f"seed {seed}: {len(wrong)} documents are wrong, such as {wrong[:5]}"
    return dealt


def _signal_a_worker(workers, chance, fault):
    with contextlib.suppress(psutil.NoSuchProcess, IndexError):
        chance.choice(workers).send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        return True
    return False


def _stored(project):
    with contextlib.suppress(PyMongoError):
        return project.db.results.estimated_document_count()
    return 0
