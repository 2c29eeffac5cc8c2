"""Shows how peak memory and time grow from 80,000 records to ten times as many."""

import json
import random
import statistics
import sys

from benchmarks.arena import open_arena
from benchmarks.measure import PeakMemory
from benchmarks.records import make_records, write_lines

COUNTS = 80_000, 800_000
ROUNDS = 3
MOST_MEMORY_GROWTH = 1.25


def main():
    runs = {count: [] for count in COUNTS}
    with open_arena(with_redis=False) as arena:
        for count in COUNTS:
            # Keys in order would spare the search for duplicates, the one part that holds them all.
            records = list(make_records("light", count))
            random.Random(0).shuffle(records)
            write_lines(arena.input_file("light", count), records)
        for count in COUNTS * ROUNDS:
            memory = PeakMemory()
            run = arena.run("pipeline", "light", count, watcher=memory)
            assert json.loads(run.output)["stored"] == count
            runs[count].append((memory.peak_bytes / 2**20, run.seconds))
    medians = [[*map(statistics.median, zip(*each, strict=True))] for each in runs.values()]
    for count, (mebibytes, seconds) in zip(COUNTS, medians, strict=True):
        print(f"{count:>7,} records: {mebibytes:.0f} MiB at the peak, {seconds:.1f} s")
    memory_growth, time_growth = (large / small for small, large in zip(*medians, strict=True))
    print(f"Memory grew {memory_growth:.2f}×, and time {time_growth:.1f}×.")
    return int(memory_growth >= MOST_MEMORY_GROWTH or time_growth > COUNTS[1] / COUNTS[0])


if __name__ == "__main__":
    sys.exit(main())
