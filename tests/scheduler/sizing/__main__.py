import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.scheduler.sizing.trials import device_alone, phases_of, whole_host


def report(trial, seeds, pool):
    phases = list(pool.map(partial(phases_of, trial), range(seeds)))
    shares = sorted(phase.share for each in phases for phase in each)
    failed = {seed: each for seed, each in enumerate(phases) if not all(p.passes for p in each)}
    print(
        f"{trial.__name__}: of the best fixed settings, median {statistics.median(shares):.1%}, "
        f"5th percentile {shares[len(shares) // 20]:.1%}, worst {shares[0]:.1%}; "
        f"{len(failed)} of {seeds} seeds failed"
    )
    for seed, each in failed.items():
        print(f"  seed {seed}:", *(f"{one.share:.1%} with {one.swings} swings;" for one in each))
    return len(failed)


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        failures = [report(trial, int(sys.argv[1]), pool) for trial in (device_alone, whole_host)]
    sys.exit(any(failures))
