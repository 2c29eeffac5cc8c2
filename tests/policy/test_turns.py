"""A device of 8 ms a batch and 0.2 ms an item, in simulated time."""

from collections import Counter

from pipeline.policy.turns import PriorityWindows
from pipeline.protocol.stages import Priority

USUAL = 4000


def simulate(callers, think_seconds, seconds=20):
    """Returns the items done in each priority, and the calls' waits."""
    turns, now, done, waits = PriorityWindows(), 0.0, Counter(), []
    due = [1.0] * callers
    while now < seconds:
        bulk = turns.windows[Priority.BULK]
        bulk.add([(1, now, None, 0)] * (USUAL - len(bulk)))
        turns.windows[Priority.CALL].add([(1, at, None, 0) for at in due if at <= now])
        due = [at for at in due if at > now]
        turns.begin(priority := turns.next(now))
        budget = turns.budget(priority, USUAL, now) if priority is Priority.BULK else 32
        batch = turns.windows[priority].take(budget, budget, flush=True)
        now += (spent := 0.008 + 0.0002 * len(batch.entries))
        turns.finished(priority, batch, spent)
        done[priority] += len(batch.entries)
        if priority is Priority.CALL:
            waits += [now - entry[1] for entry in batch.entries]
            due += [now + think_seconds] * len(batch.entries)
    return done, sorted(waits)


def test_one_caller_waits_little_and_costs_bulk_work_little():
    alone, _ = simulate(0, 0)
    done, waits = simulate(1, 0.002)
    assert waits[len(waits) // 2] < 0.1
    assert done[Priority.BULK] > 0.8 * alone[Priority.BULK]


def test_endless_calls_go_first_and_never_starve_bulk_work():
    alone, _ = simulate(0, 0)
    done, _ = simulate(200, 0)
    assert 0.15 < done[Priority.BULK] / alone[Priority.BULK] < 0.3
