"""Kills and freezes a run's workers, and kills its server, at seeded points of its progress."""

import contextlib
import random
import signal
import time
from collections import Counter
from functools import partial

import psutil

from tests.support import serial

# The input is in stretches, each behind a gate. One opens for each fault, and the last after them
# all, so that every fault meets a run at work, however fast the run is.
GATED_JOB = """
    class Gated(Results):
        name, known_open = "results", -1

        def preprocess(self, record):
            if (gate := record["gate"]) > self.known_open:
                (HERE / f"reached-{gate}").touch()
                wait_for_file(f"open-{gate}")
                self.known_open = gate
            return super().preprocess(record)

    job = Gated()
"""
_PATIENCE_SECONDS = 2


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
    plan, dealt = list(Counter(faults).elements()), Counter()
    chance.shuffle(plan)
    for row, record in enumerate(records):
        record["gate"] = row * (len(plan) + 1) // count
    model.run(records)
    expected = model.documents()
    project.job(serial.JOB + GATED_JOB)
    project.records(records)
    serial.forbid_planted_results(project.db)
    run = project.start_run()
    for gate, fault in enumerate(plan):
        _wait_at(project, run, gate)
        project.write(f"open-{gate}", "")
        time.sleep(chance.random() / 20)
        assert run.running, f"seed {seed}: it ended after {dealt}:\n{run.stderr[-5000:]}"
        if fault == "server":
            server.kill()
            server.start()
        elif fault == "supervisor":
            run.process.kill()
            run.finish(None)
            for reached in project.folder.glob("reached-*"):
                reached.unlink()
            run = project.start_run()
        else:
            run.wait_until(partial(_signal_a_worker, project, run, chance, fault), fault)
        dealt[fault] += 1
    project.write(f"open-{len(plan)}", "")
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


def _wait_at(project, run, gate):
    """Chunks can overtake each other, so all the workers may be waiting at later gates."""

    def reached():
        return [int(file.name.partition("-")[2]) for file in project.folder.glob("reached-*")]

    run.wait_until(lambda: max(reached(), default=-1) >= gate, f"gate {gate}")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while gate not in reached() and time.monotonic() < deadline:
        time.sleep(0.005)


def _signal_a_worker(project, run, chance, fault):
    with contextlib.suppress(psutil.NoSuchProcess, IndexError):
        awake = [each for each in project.workers(run) if each.status() != psutil.STATUS_STOPPED]
        chance.choice(awake).send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        return True
    return False
