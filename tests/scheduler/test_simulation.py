"""The scheduler keeps its promises under simulated faults, and the simulation can tell if not."""

import itertools
from collections import Counter

import pytest

from pipeline.policy import blame
from pipeline.scheduler.feed import Feed
from pipeline.scheduler.flow import Flow
from pipeline.scheduler.outcomes import Returned
from tests.scheduler.simulation.episodes import KINDS, episode

FAULTS = 10_000


def test_every_record_has_one_outcome_in_its_own_feed_whatever_befalls():
    dealt, seeds = Counter(), itertools.count()
    while dealt.total() < FAULTS:
        dealt += episode(next(seeds))
    assert set(dealt) == KINDS


def test_a_seed_deals_the_same_faults_every_time():
    assert episode(1) == episode(1)


def replays_twice(patch):
    requeue = Flow.requeue
    patch(Flow, "requeue", lambda *arguments: [requeue(*arguments) for _ in range(2)])


def forgets_a_dead_workers_tasks(patch):
    patch(blame, "after_death", lambda *arguments: ([], []))


def blames_at_the_first_kill(patch):
    patch(blame, "_GUILTY", 1)


def returns_results_to_the_oldest_feed(patch):
    deliver = Feed.deliver

    def misdeliver(feed, outcome):
        feeds = feed._flow.feeds if isinstance(outcome, Returned) else []
        deliver(next(iter(feeds), feed), outcome)

    patch(Feed, "deliver", misdeliver)


def ignores_full_queues(patch):
    patch(Flow, "_is_blocked", lambda *arguments: False)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (replays_twice, "a second outcome|lost what had ended|a reply twice"),
        (forgets_a_dead_workers_tasks, "never end"),
        (blames_at_the_first_kill, "innocent.* was blamed"),
        (returns_results_to_the_oldest_feed, r"feed \d+ got row \d+ of feed"),
        (ignores_full_queues, "chunks of .* wait for"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_simulation_finds_a_scheduler_that(monkeypatch, plant, complaint):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(40):
            episode(seed)
