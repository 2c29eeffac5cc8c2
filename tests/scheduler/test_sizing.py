from dataclasses import replace
from random import Random

import pytest

from tests.scheduler.sizing.device import Consumer, Costs
from tests.scheduler.sizing.host import Host, Running, StageCosts
from tests.scheduler.sizing.trials import device_alone, phases_of, whole_host


@pytest.mark.parametrize("seed", range(1, 11))  # Seed 0 has 96 cores like seed 6, and is slow.
@pytest.mark.parametrize("trial", [device_alone, whole_host])
def test_sizes_settle_near_the_best_fixed_ones_and_stay_there(trial, seed):
    phases = phases_of(trial, seed)
    assert all(phase.passes for phase in phases), f"seed {seed}: {phases}"


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("seed", range(5))
def test_a_device_with_a_cost_for_each_call_is_found_out_in_two_seconds(lanes, seed):
    costs = Costs(launch_seconds=0, call_seconds=0.008, item_seconds=0.0002)
    consumer = Consumer(costs, Random(seed), 0.05, cores=lanes)
    consumer.run(2)
    assert consumer.budgets[-1] >= 256
    consumer.run(60)
    assert consumer.budgets[-1] <= 8192  # Lanes that queue for it are not taken for a gain.


def test_reader_threads_cover_a_distant_server_in_three_seconds():
    light = StageCosts(cpu_seconds=2e-5, wait_seconds=0)
    stages = dict.fromkeys(("input", "preprocess", "write"), light)
    stages["lookup"] = StageCosts(cpu_seconds=5e-5, wait_seconds=0.02)
    host = Host(2, 0, 2**33, 2**26, 0.05, stages, [Costs(0, 0, 1e-5)])
    running = Running(host, Random(0), 0.05)
    running.run(3)
    assert running.stages["lookup"].slots >= 128


def test_on_full_cores_writers_grow_for_a_lasting_lull_and_not_for_a_moment():
    light = StageCosts(cpu_seconds=2e-5, wait_seconds=0)
    stages = dict.fromkeys(("input", "preprocess", "lookup"), light)
    stages["write"] = StageCosts(cpu_seconds=1e-6, wait_seconds=0.002)
    full = Host(2, 1.8, 2**33, 2**26, 0.05, stages, [Costs(0, 0, 1e-5)])
    lull = replace(full, neighbours=1.2)
    running = Running(full, Random(0), 0.05)
    running.run(6)
    writers = running.stages["write"].slots
    for host, seconds in (lull, 0.5), (full, 1):
        running.change(host)
        running.run(seconds)
        assert running.stages["write"].slots == writers
    running.change(lull)
    running.run(3)
    assert running.stages["write"].slots > writers
