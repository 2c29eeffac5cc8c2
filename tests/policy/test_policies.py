"""The climb, the budget and the sizes of stages, as pure functions."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.policy import budget as budgets
from pipeline.policy import sizing
from pipeline.policy.budget import UNLIMITED, Budget
from pipeline.policy.climb import Climb, ClimbRules, capped, observe

SECONDS = st.floats(0, 1000)


def double_or_halve(best, upward):
    return 2 * best if upward else max(1, best // 2)


def climbed(climb, rate_of, turns):
    """The best size after each turn."""
    for _ in range(turns):
        size = climb.size
        climb = observe(
            climb, size, rate_of(size) / 10, 0.1, double_or_halve, ClimbRules(1.01, 1.02)
        )
        yield climb.best


@given(st.integers(0, 12), st.integers(0, 12))
def test_the_climb_finds_a_peak_from_either_side_and_stays_there(start, peak):
    bests = climbed(Climb(2**start), lambda size: 0.8 ** abs(math.log2(size) - peak), 400)
    assert set(list(bests)[150:]) == {2**peak}


@settings(max_examples=30)
@given(st.integers(0, 300))
def test_one_stalled_turn_does_not_keep_the_climb_from_its_peak(stalled):
    turns = iter(range(10**6))

    def rate_of(size):
        return 0.8 ** abs(math.log2(size) - 6) / (100 if next(turns) == stalled else 1)

    assert list(climbed(Climb(8), rate_of, 800))[-1] == 64


@given(st.integers(1, 1000), st.integers(0, 2000), st.integers(-5, 3000))
def test_a_capped_climb_stays_under_its_ceiling(best, trial, ceiling):
    climb = capped(Climb(best, trial), ceiling)
    assert 1 <= climb.best == min(best, max(1, ceiling)) and climb.trial <= max(1, ceiling)


@given(
    st.lists(st.tuples(st.booleans(), SECONDS, st.integers(1, 10**6)), max_size=80), st.booleans()
)
def test_the_budget_stays_positive_and_under_what_is_known_not_to_fit(events, on_gpu):
    budget = Budget(Climb(64))
    for overflows, seconds, ceiling in events:
        size = budget.climb.size
        if overflows:
            budget = budgets.after_overflow(budget, size)
            assert 1 <= budget.climb.size < max(2, size)
        else:
            budget = budgets.after_batch(budget, size, size, size, seconds, ceiling, on_gpu)
            assert 1 <= budget.climb.size <= ceiling


def against_a_limit(budget, limit, batches):
    overflows = 0
    for _ in range(batches):
        size = budget.climb.size
        if size > limit:
            budget, overflows = budgets.after_overflow(budget, size), overflows + 1
        else:
            seconds = 0.01 + 0.01 * size / limit
            budget = budgets.after_batch(budget, size, size, size, seconds, UNLIMITED, True)
    return budget, overflows


@settings(max_examples=30)
@given(st.integers(1, 10**5), st.lists(st.integers(20, 10**5), min_size=2, max_size=2))
def test_the_budget_closes_in_on_a_hidden_limit_and_follows_it(start, limits):
    budget = Budget(Climb(start))
    for limit in limits:
        budget, overflows = against_a_limit(budget, limit, 1200)
        assert 0.85 * limit <= budget.climb.best <= limit and overflows < 30


@given(st.floats(-1e9, 1e12), st.floats(1e-3, 1e8), st.integers(1, 8))
def test_all_streams_together_fit_the_free_memory(room, bytes_per_cost, lanes):
    ceiling = budgets.memory_ceiling(room, bytes_per_cost, lanes)
    assert ceiling == 1 or 0 < ceiling * lanes * bytes_per_cost <= room


@given(st.integers(1, 512))
def test_lanes_on_the_cpu_use_most_of_the_cores_and_no_more(cores):
    lanes = budgets.cpu_lanes(cores, thread_safe=True)
    assert 0.8 * cores <= lanes * (cores // lanes) <= cores
    assert budgets.cpu_lanes(cores, thread_safe=False) == 1


LOADS = st.builds(sizing.Load, st.floats(0, 1), st.floats(0, 1), st.floats(0, 1e6))


@given(st.lists(st.tuples(LOADS, st.integers(3, 300)), max_size=60))
def test_a_stage_stays_within_its_bounds(periods):
    size = sizing.Size(4)
    for load, ceiling in periods:
        size = sizing.resize(size, load, sizing.Bounds(3, ceiling, 4))
        assert 3 <= size.slots <= ceiling


@given(st.integers(1, 96), st.integers(1, 200))
def test_the_pool_outgrows_the_cores_only_while_it_mostly_waits(cores, affordable):
    assert sizing.process_ceiling(cores, cores, cores, 0, affordable) == min(cores, affordable)
    assert sizing.process_ceiling(cores, cores, 0.1 * cores, 0.9 * cores, 1000) > 4 * cores


@given(st.integers(1, 96), st.floats(0, 0.5), st.data())
def test_a_consumer_on_the_cpu_gets_back_the_cores_that_the_others_leave(cores, others, data):
    current = data.draw(st.integers(1, cores))
    given_back = sizing.consumer_cores(cores, others, 1, current)
    assert cores >= given_back >= (cores if cores <= 8 else 0.94 * cores)
