"""One seed's run: three phases with other costs, each judged once it has had time to settle."""

import itertools
from random import Random
from typing import NamedTuple

from tests.scheduler.sizing.device import Consumer, Costs, spread
from tests.scheduler.sizing.host import TICK_SECONDS, Host, Running

PHASES = 3
SETTLING_SECONDS = JUDGED_SECONDS = 40
JUDGED_TICKS = round(JUDGED_SECONDS / TICK_SECONDS)
MOST_NOISE = 0.15
LEAST_SHARE = 0.9
MOST_SWINGS = 2


class Phase(NamedTuple):
    share: float  # Of the best fixed settings' throughput.
    swings: int  # Of the size that swung most.

    @property
    def passes(self):
        return self.share >= LEAST_SHARE and self.swings <= MOST_SWINGS


def swings(sizes):
    """How often a size that had been adopted turned round, by more than a tenth."""
    rises, last = [], sizes[0]
    for size in sizes:
        if max(size / last, last / size) > 1.1:
            rises.append(size > last)
            last = size
    return sum(one != other for one, other in itertools.pairwise(rises))


def restlessness(histories):
    return max(swings(history[-JUDGED_TICKS:]) for history in histories)


def device_alone(seed):
    """One device that never waits for work, so that no other stage hides its faults."""
    random = Random(f"device {seed}")
    if random.random() < 0.7:
        costs = Costs.of_gpu(random, spread(random, 2e-5, 2e-3))
    else:
        costs = Costs.of_cpu(random, spread(random, 2e-4, 2e-2))
    cores, thread_safe = random.choice([1, 2, 4, 8, 16]), random.random() < 0.7
    length, noise = random.choice([1, 100]), random.uniform(0, MOST_NOISE)
    consumer = Consumer(costs, Random(seed), noise, length, cores, thread_safe)
    for _ in range(PHASES):
        if costs.on_gpu:
            best = costs.best(range(1, 9) if thread_safe else (1, 2))[0]
        else:
            counts = range(1, cores + 1) if thread_safe else [1]
            best = max(costs.best([lanes], cores // lanes)[0] for lanes in counts)
        consumer.run(SETTLING_SECONDS)
        before = consumer.finished
        for _ in range(JUDGED_TICKS):
            consumer.run(TICK_SECONDS)
        rate = (consumer.finished - before) / (JUDGED_TICKS * TICK_SECONDS)
        yield Phase(
            rate / (best * consumer.fill), restlessness([consumer.budgets, consumer.streams])
        )
        consumer.costs = costs = costs.shifted(random)


def whole_host(seed):
    random = Random(f"host {seed}")
    host = Host.drawn(random)
    running = Running(host, Random(seed), random.uniform(0, MOST_NOISE))
    for _ in range(PHASES):
        running.run(SETTLING_SECONDS)
        before = running.finished
        running.run(JUDGED_SECONDS)
        rate = (running.finished - before) / (JUDGED_TICKS * TICK_SECONDS)
        histories = [*running.history.values()]
        histories += [each for one in running.consumers for each in (one.budgets, one.streams)]
        assert running.most_bytes <= host.memory_bytes, f"seed {seed} passed its memory limit"
        yield Phase(rate / host.best_rate(), restlessness(histories))
        running.change(host := host.shifted(random))


def phases_of(trial, seed):
    return list(trial(seed))
