"""The number of calls at once, in seeded simulations of a minute."""

import pytest

from pipeline.protocol.messages import Bound
from tests.policy.servers import Server, simulate


def shares(server, **limits):
    """Of what the server could have answered, and of the calls that it refused."""
    answered, refused, _ = simulate(server, **limits)
    return answered / server.most_calls(60), refused / (answered + refused)


@pytest.mark.parametrize("spread", [0.02, 1.0], ids=["even", "very unequal"])
@pytest.mark.parametrize("capacity", [4, 64, 1000])
@pytest.mark.parametrize("kind", ["cap", "queue", "batching"])
def test_a_server_is_kept_full_and_seldom_refuses(kind, capacity, spread):
    speed, refused = shares(Server(kind, capacity, spread=spread))
    assert speed > 0.9 and refused < 0.05


@pytest.mark.parametrize("rate", [20, 64, 1000])
def test_a_rate_limit_is_followed(rate):
    speed, refused = shares(Server("bucket", rate))
    assert speed > 0.9 and refused < 0.05


@pytest.mark.parametrize("kind", ["cap", "queue"])
def test_a_capacity_that_falls_and_rises_is_followed(kind):
    speed, refused = shares(Server(kind, 64, spread=0.3, changes=[(20, 16), (40, 128)]))
    assert speed > 0.85 and refused < 0.05


def test_an_outage_costs_few_calls_and_leaves_no_trace():
    speed, refused = shares(Server("cap", 64, seconds=0.1, changes=[(20, 0), (35, 64)]))
    assert speed > 0.85 and refused < 0.05


def test_a_queue_without_limit_is_not_flooded():
    *_, policy = simulate(Server("queue", 64))
    assert policy.limit <= 5 * 64 and policy.bound is Bound.THROUGHPUT


def test_the_users_limits_are_kept_and_named():
    answered, _, policy = simulate(Server("queue", 64, spread=0.01), most=5)
    assert 280 <= answered <= 305 and policy.bound is Bound.CALLS_AT_ONCE
    answered, _, policy = simulate(Server("queue", 64), per_minute=120)
    assert 110 <= answered <= 121 and policy.bound is Bound.CALLS_PER_MINUTE
