import argparse
import itertools
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.scheduler import simulation
from tests.scheduler.simulation.episodes import episode

SEEDS_A_ROUND = 100

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python -m tests.scheduler.simulation", None, simulation.__doc__
    )
    parser.add_argument("faults", type=int, metavar="FAULTS")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, help="by default, one for each core")
    chosen, dealt, started = parser.parse_args(), Counter(), time.monotonic()
    seeds = itertools.count(chosen.seed)
    with ProcessPoolExecutor(chosen.processes) as pool:
        while dealt.total() < chosen.faults:
            dealt = sum(pool.map(episode, itertools.islice(seeds, SEEDS_A_ROUND)), dealt)
    seconds, count = time.monotonic() - started, next(seeds) - chosen.seed
    print(f"{dealt.total():,} faults in {count:,} seeds and {seconds:.0f} s:")
    print(", ".join(f"{number:,} {kind}" for kind, number in dealt.most_common()))
