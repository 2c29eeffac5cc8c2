"""The local pool's handling of processes that end at awkward moments."""

import contextlib
import select
import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from pipeline.core.settings import LimitSettings, Settings
from pipeline.host.channel import WorkerEnd
from pipeline.host.launch import Ties
from pipeline.pools.child import Child
from pipeline.pools.local import LocalPool
from pipeline.protocol.messages import Born, Died, Poisoned
from pipeline.protocol.stages import Stage
from tests.support.waiting import wait_for


@pytest.fixture
def pool():
    with contextlib.closing(LocalPool(Settings(), None)) as pool:
        yield pool


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "600"], process_group=0) as process:
        yield process
        process.kill()


def adopted(pool):
    """A child whose id the pool has yet to hear, and the worker's end of its channel."""
    ties = Ties()
    return pool._adopt(Child(Stage.LOOKUP, ties, None)), WorkerEnd(ties.theirs[0])


def test_a_worker_that_is_stopped_after_it_has_given_up_is_killed(pool, sleeper):
    child, channel = adopted(pool)
    channel.send(Born(sleeper.pid))
    channel.send(Poisoned("the device is ruined", ""))
    pool.poll()
    sleeper.send_signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(sleeper.pid).status() == psutil.STATUS_STOPPED)
    for now in 1e9, 1e9 + 2:
        child.examine(LimitSettings(), now)
    assert sleeper.wait(60) == -signal.SIGKILL
    assert pool.poll() == [(child, Died("crashed", "the device is ruined"))]


def test_an_event_for_a_closed_descriptor_is_not_taken_for_another_workers(pool, sleeper):
    (dead, dead_channel), (newborn, newborn_channel) = adopted(pool), adopted(pool)
    dead_channel.close()
    newborn_channel.send(Born(sleeper.pid))
    reused, poller = dead.channel.fileno(), pool._poller
    # Reaping the first closes its descriptors, and the second's pidfd takes the lowest number.
    events = [(each, select.EPOLLIN) for each in (reused, newborn.channel.fileno(), reused)]
    pool._poller = SimpleNamespace(
        poll=lambda _: events, register=poller.register, unregister=poller.unregister
    )
    heard = pool.poll()
    pool._poller = poller
    assert [child for child, event in heard if isinstance(event, Died)] == [dead]
