"""Times the whole `run` command with and without `--profile`."""

import argparse
import statistics
import sys

from benchmarks import servers
from benchmarks.arena import DATABASE, PRODUCT_COMMAND, job_flags, open_arena
from benchmarks.measure import RunFailed, measure
from benchmarks.records import RECORD_COUNTS


def seconds(arena, workload, *flags):
    arena.clear()
    source = arena.input_file(workload, RECORD_COUNTS[workload])
    command = [*PRODUCT_COMMAND, "run", source, *job_flags(workload), *flags]
    command += ["--uri", servers.mongo_uri(arena.mongo_port), "--database", DATABASE]
    return measure([*command, "--state-dir", arena.state_dir]).seconds


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sampling", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each side (default: 5)")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    with open_arena(with_redis=False) as arena:
        for workload in ("light", "balanced"):
            runs = {(): [], ("--profile",): []}
            for number in range(rounds):
                for flags in reversed(runs) if number % 2 else runs:
                    runs[flags].append(seconds(arena, workload, *flags))
            plain, profiled = map(statistics.median, runs.values())
            cost = profiled / plain - 1
            print(f"{workload}: {plain:.2f} s, and {profiled:.2f} s with --profile: {cost:+.1%}")


if __name__ == "__main__":
    try:
        main()
    except RunFailed as failure:
        sys.exit(str(failure))
