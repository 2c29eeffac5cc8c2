import random

import pytest

from tests.support import serial

KEYS = 40


@pytest.mark.parametrize(
    ("seed", "merge", "reuse"), [(1, False, False), (2, False, True), (3, True, True)]
)
def test_any_sequence_of_runs_agrees_with_the_serial_model(project, seed, merge, reuse):
    chance = random.Random(seed)
    project.job(serial.JOB)
    project.environment["PIPELINE_JOB__REUSE"] = str(reuse).lower()
    reused = 0
    serial.forbid_planted_results(project.db)
    base = [{"_id": key, "own": key} for key in range(KEYS)] if merge else None
    if merge:
        project.db.results.insert_many(base)
        project.environment["PIPELINE_JOB__MERGE"] = "true"
    model, records = serial.SerialModel(base), []
    for step in range(7):
        if step % 3 == 2:
            expected = model.run(list(model.failed.values()), force=True)
            command = project.cli("retry", "--json", status=None)
        else:
            records = [record for record in records if chance.random() < 0.5] + [
                serial.random_record(chance, chance.randrange(KEYS), not merge, failure_rate=0.25)
                for _ in range(KEYS)
            ]
            chance.shuffle(records)
            project.records(records)
            force = chance.random() < 0.2
            expected = model.run(records, force)
            command = project.run(*["--force"] * force, status=None)
        where = f"seed {seed}, step {step}"
        assert command.status == int("failed" in expected), f"{where}: {command.stderr}"
        assert command.counts == expected, where
        reused += command.json["reused"]
        assert serial.by_id(project.stored()) == model.documents(), where
    assert bool(reused) == reuse
