import statistics
import sys

from tests.sizing.simulation.trials import device_alone, whole_host

for trial in (device_alone, whole_host):
    phases = {seed: list(trial(seed)) for seed in range(int(sys.argv[1]))}
    shares = sorted(phase.share for each in phases.values() for phase in each)
    failed = {seed: each for seed, each in phases.items() if not all(one.passes for one in each)}
    print(
        f"{trial.__name__}: of the best fixed settings, median {statistics.median(shares):.1%}, "
        f"5th percentile {shares[len(shares) // 20]:.1%}, worst {shares[0]:.1%}; "
        f"{len(failed)} of {len(phases)} seeds failed"
    )
    for seed, each in failed.items():
        print(f"  seed {seed}:", *(f"{one.share:.1%} with {one.swings} swings;" for one in each))
