"""Takes a million records through worker kills and server kills, and checks every document."""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

from tests.support.chaos import run_in_chaos
from tests.support.project import Project
from tests.support.servers import Mongod

RECORDS = 1_000_000
FAULTS = {"kill": 240, "freeze": 10, "server": 6, "supervisor": 1}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed, started = parser.parse_args().seed, time.monotonic()
    with (
        tempfile.TemporaryDirectory(prefix="soak-") as folder,
        Mongod() as server,
        contextlib.closing(Project(Path(folder), server)) as project,
    ):
        dealt = run_in_chaos(project, server, seed, RECORDS, FAULTS, crashes=10)
    print(f"Seed {seed}: {RECORDS:,} records in {time.monotonic() - started:.0f} s.")
    print(f"Faults dealt: {dict(dealt)}. None lost, doubled or wrongly blamed.")


if __name__ == "__main__":
    main()
