import itertools
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.policy.batching import Window, items_to_hold, sorting_span

LENGTHS = st.lists(st.integers(1, 200), min_size=1, max_size=30)
TAKES = st.tuples(st.integers(1, 600), st.integers(1, 50), st.booleans())


def entries(lengths, numbers):
    """Each has its number for its time of arrival."""
    return [(length, float(n := next(numbers)), None, n) for length in lengths]


def emptied(window, *arguments):
    return list(iter(lambda: window.take(*arguments), None))


@given(st.lists(LENGTHS | TAKES, max_size=40), st.booleans())
def test_every_item_leaves_once_in_a_batch_within_the_budget(steps, by_count):
    window, numbers, added, left = Window(), itertools.count(), [], []
    for step in steps:
        if isinstance(step, list):
            added += (new := entries(step, numbers))
            window.add(new)
        elif batch := window.take(*step, by_count):
            cost = len(batch.entries) if by_count else batch.padded
            assert batch.entries and (cost <= step[0] or len(batch.entries) == 1)
            left += batch.entries
        assert len(window) == len(added) - len(left)
        if len(window):
            assert window.oldest() == min(entry[1] for entry in set(added) - set(left))
    for batch in emptied(window, 100, 10, True, by_count):
        left += batch.entries
    assert sorted(left) == sorted(added)


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 100))
def test_a_batch_that_is_not_full_waits_for_a_flush(count, budget, span):
    window = Window()
    window.add(entries([1] * count, itertools.count()))
    sizes = [len(batch.entries) for batch in emptied(window, budget, span, False, True)]
    assert sizes == [budget] * (count // budget)
    assert (
        sum(len(batch.entries) for batch in emptied(window, budget, span, True)) == count % budget
    )


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_like_lengths_travel_together(seed):
    random, window = Random(seed), Window()
    lengths = [min(512, 1 + int(random.lognormvariate(4, 0.8))) for _ in range(3000)]
    window.add(entries(lengths, itertools.count()))
    batches = emptied(window, 2048, sorting_span(2048 / 75, 1000, True), True)
    assert sum(batch.real for batch in batches) > 0.9 * sum(batch.padded for batch in batches)


@given(st.integers(0, 1000), st.integers(1, 60), st.integers(50, 2000))
def test_no_item_waits_forever_behind_a_stream_of_longer_ones(seed, span, budget):
    random, window, numbers = Random(seed), Window(), itertools.count()
    window.add(entries([1], numbers))
    left = []
    while 0 not in left:
        assert len(left) <= 3 * (span + budget)
        window.add(entries([random.randint(20, 50) for _ in range(span)], numbers))
        for batch in emptied(window, budget, span, False):
            left += [entry[3] for entry in batch.entries]


@given(st.floats(1, 5000), st.floats(0, 1e6), st.booleans(), st.integers(1, 32))
def test_a_consumer_asks_for_enough_to_fill_every_lane(batch_items, rate, mixed, lanes):
    span = sorting_span(batch_items, rate, mixed)
    assert round(batch_items) <= span <= 48 * batch_items + 1
    assert items_to_hold(batch_items, span, lanes, rate) >= span + lanes * batch_items


@pytest.mark.parametrize(("size", "cut"), [(41, [32, 9, 32, 9]), (5, [10])])
def test_large_chunks_can_be_kept_apart_and_small_ones_are_still_joined(size, cut):
    window = Window()
    window.keeps_chunks_apart = True
    for chunk in (object(), object()):
        window.add([(1, 0.0, chunk, at) for at in range(size)])
    assert [len(each.entries) for each in iter(lambda: window.take(32, 32, True), None)] == cut
