"""Feeds one daemon many submissions, and fails unless its memory, files and spool stay flat."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from pipeline.inputs.sources import find_sources
from pipeline.state import spool
from pipeline.state.doorbell import ring
from pipeline.state.folder import StateFolder
from pipeline.state.ledger import Ledger, Request

RECORDS, NEW_RECORDS, BROKEN_EVERY, SAMPLES = 200, 50, 25, 20
MIB = 2**20
CONFIG = """\
state_dir = "state"
job.use = "job.py"
mongo.uri = "private"
device.use = "cpu"
daemon.keep_days = 0
"""
JOB = """\
import numpy as np
from pipeline import Job, join

class Soak(Job):
    key = "id"

    def setup_db(self, db):
        for number in range(7):
            db.groups.replace_one({"_id": number}, {"scale": number}, upsert=True)

    def preprocess(self, record):
        return {"group": record["id"] % 7, "input": np.full(256, len(record["text"]), "float32")}

    def lookup(self, db, items):
        return join(db.groups, items, on="group", into="found")

    def load_model(self, device):
        return np.ones((256, 64), "float32")

    def infer(self, items):
        return [{"vector": item["input"] @ self.model * item["found"]["scale"]} for item in items]
"""


class Sample(NamedTuple):
    daemon_mib: float
    workers_mib: float
    open_files: float
    spool_mib: float
    state_mib: float


# How far the last quarter's median may lie above the second's. The first quarter is warm-up.
ALLOWED = Sample(daemon_mib=2, workers_mib=8, open_files=2, spool_mib=0.1, state_mib=1)


def write_input(folder: Path, number: int) -> Path:
    """A window that moves on, with one record that always fails. Now and then, a broken file."""
    if number % BROKEN_EVERY == BROKEN_EVERY // 2:
        (folder / "broken.parquet").write_text("not Parquet")
        return folder / "broken.parquet"
    first = number * NEW_RECORDS
    records = [{"id": n, "text": "word " * (n % 50)} for n in range(first, first + RECORDS)]
    lines = map(json.dumps, [*records, {"id": -1}])
    (folder / "input.jsonl").write_text("\n".join(lines))
    return folder / "input.jsonl"


def mebibytes(paths: list[Path]) -> float:
    total = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total / MIB


def measure(daemon: psutil.Process, state: Path) -> Sample:
    """MongoDB is left out: its cache and files grow with the results, as they should."""
    memory, files = 0, daemon.num_fds()
    for child in daemon.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "mongo" not in " ".join(child.cmdline()):
                memory += child.memory_full_info().uss
                files += child.num_fds()
    ours = [each for each in state.rglob("*") if "mongo" not in str(each.relative_to(state))]
    spooled = list((state / spool.SPOOL).rglob("*"))
    return Sample(
        daemon.memory_info().rss / MIB, memory / MIB, files, mebibytes(spooled), mebibytes(ours)
    )


def soak(folder: Path, daemon: psutil.Popen, submissions: int) -> list[Sample]:
    samples = []
    print("submissions", *(f"{name:>12}" for name in Sample._fields))
    with contextlib.closing(Ledger(StateFolder(str(folder / "state")))) as ledger:
        for number in range(1, submissions + 1):
            file = write_input(folder, number)
            id = spool.submit(ledger, Request(find_sources([file])))
            ring(ledger.state)
            while (entry := ledger.get(id)).finished is None:
                if daemon.poll() is not None:
                    sys.exit(f"The daemon ended:\n{(folder / 'log').read_text()[-2000:]}")
                time.sleep(0.01)
            expected = ("failed", 0) if file.suffix == ".parquet" else ("done", 1)
            if (entry.state, entry.summary.failed) != expected:
                sys.exit(f"Submission {id} is {entry.state}: {entry.error or entry.summary}")
            if number % (submissions // SAMPLES) == 0:
                time.sleep(0.5)  # The daemon tidies up after it has reported.
                samples.append(measure(daemon, ledger.state.path))
                print(f"{number:>11}", *(f"{value:>12.2f}" for value in samples[-1]), flush=True)
    return samples


def growth(samples: list[Sample]) -> Sample:
    quarter = len(samples) // 4
    return Sample(
        *(
            statistics.median(series[-quarter:]) - statistics.median(series[quarter : 2 * quarter])
            for series in zip(*samples, strict=True)
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--submissions", type=int, default=1000)
    submissions = parser.parse_args().submissions
    if submissions < SAMPLES:
        parser.error(f"--submissions must be at least {SAMPLES}")
    with tempfile.TemporaryDirectory(prefix="soak-") as name:
        folder = Path(name)
        (folder / "config.toml").write_text(CONFIG)
        (folder / "job.py").write_text(JOB)
        # The flags keep a PIPELINE_ variable from pointing the soak at a real installation.
        flags = "--config", "config.toml", "--state-dir", "state", "--uri", "private"
        with (folder / "log").open("wb") as log:
            command = [sys.executable, "-m", "pipeline", "daemon", "--job", "job.py", *flags]
            daemon = psutil.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stderr=log)
        try:
            grown = growth(soak(folder, daemon, submissions))
        finally:
            processes = [daemon, *daemon.children(recursive=True)] if daemon.poll() is None else []
            for process in processes[:1]:
                process.terminate()
            psutil.wait_procs(processes, timeout=90)
    print(f"{'growth':>11}", *(f"{value:>+12.2f}" for value in grown))
    print(f"{'allowed':>11}", *(f"{value:>+12.2f}" for value in ALLOWED))
    if rising := [name for name in Sample._fields if getattr(grown, name) > getattr(ALLOWED, name)]:
        sys.exit(f"Not flat: {', '.join(rising)}.")
    print("Flat.")


if __name__ == "__main__":
    main()
