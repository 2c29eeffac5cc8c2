"""Times the whole `embed` command at each precision against scripts for the CPU runtimes."""

import argparse
import sys

import numpy as np

from benchmarks.arena import open_arena
from benchmarks.isolation import go_offline
from benchmarks.measure import RunFailed
from benchmarks.peers import exported
from benchmarks.race import race
from benchmarks.records import RECORD_COUNTS
from benchmarks.workloads import RESULTS

COUNT = RECORD_COUNTS["embed"]
# Each of ours, and those of which the fastest is its measure.
AGAINST = {
    "pipeline": ["onnxruntime", "openvino-float32"],
    "pipeline-fastest": ["openvino"],
    "pipeline-int8": ["pipeline"],
}


def stored_vectors(arena, contender):
    arena.run(contender, "embed", COUNT)
    documents = arena.db[RESULTS].find().sort("_id")
    return np.array([each["embedding"].as_vector().data for each in documents])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.runtimes", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side (default: 3)")
    parser.add_argument("--ours", nargs="+", choices=AGAINST, default=list(AGAINST))
    arguments = parser.parse_args()
    exported.download()
    go_offline(needs_model=True, must_isolate=True)
    names = dict.fromkeys(name for ours in arguments.ours for name in (ours, *AGAINST[ours]))
    with open_arena(with_redis=False) as arena:
        entries = race(arena, "embed", COUNT, names, arguments.rounds, run_once_ratio=np.inf)
        if failed := [entry.error for entry in entries if entry.error]:
            raise RunFailed(failed[0])
        seconds = {entry.contender: entry.seconds for entry in entries}
        for ours in arguments.ours:
            best = min(AGAINST[ours], key=seconds.get)
            ratio = seconds[best] / seconds[ours]
            print(f"{ours}: {seconds[ours]:.2f} s, {ratio:.2f}× {best} at {seconds[best]:.2f} s")
        if "pipeline-int8" in names:
            rounded, exact = (stored_vectors(arena, x) for x in ("pipeline-int8", "pipeline"))
            cosines = (rounded * exact).sum(1)
            print(f"int8's cosines: a mean of {cosines.mean():.4f}, a least of {cosines.min():.4f}")


if __name__ == "__main__":
    try:
        main()
    except RunFailed as failure:
        sys.exit(str(failure))
