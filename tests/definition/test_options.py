"""Options and generators that do not show what is inside them."""

import functools
import threading

import numpy as np
import pytest

from pipeline import Job
from pipeline.definition.options import hidden_state
from pipeline.definition.randomness import warn_of_shared_randomness
from pipeline.definition.snapshots import snapshot

RNG = np.random.default_rng()


class Scale:
    def __init__(self, factor):
        self.factor, self.lock, self.itself = factor, threading.Lock(), self


def times(factor):
    return lambda value: value * factor


@pytest.mark.parametrize(
    "make",
    [
        Scale,
        times,
        lambda n: [{"inner": Scale({"a", str(n)})}],
        lambda n: Scale(np.arange(5000) * (np.arange(5000) != 2000 + n)),
        lambda n: functools.partial(times, Scale(n)),
    ],
)
def test_what_is_inside_an_object_is_in_the_fingerprint(make):
    first, again, other = (hidden_state({"option": make(n)}) for n in (2, 2, 3))
    assert first == again != other


def test_plain_options_have_no_hidden_state():
    assert hidden_state({"a": [1, "x..."], "b": np.arange(5000), "c": {"d": None}}) == b""


def test_a_changed_object_recomputes_and_an_upgrade_does_not(project):
    job = """
        class Scale:
            factor = None

        class Results(Job):
            key = "id"
            scale: Scale = Scale()
            scale.factor = {}

            def preprocess(self, record):
                return {{"value": self.scale.factor}}
    """
    # An object with this text has the salt that every Scale had before.
    text = job.replace("factor = None", "def __str__(self): return '<job.Scale object>'")
    project.records(3)
    for source, outcome in (text.format(2), "stored"), (job.format(2), "unchanged"):
        project.job(source)
        assert project.run().counts == {outcome: 3}
    project.job(job.format(3))
    assert project.run().counts == {"stored": 3}
    assert {each["value"] for each in project.stored()} == {3}


def noise():
    return RNG.random()


def test_a_generator_that_the_workers_would_share_is_pointed_out(caplog):
    class Seeded(Job):
        def load_model(self, device):
            return RNG.random(3)

    class Noisy(Job):
        def preprocess(self, record):
            return [noise() for _ in record]

    warn_of_shared_randomness(Seeded)
    assert not caplog.text
    for job in (Noisy, Job.from_functions(lambda record: noise())):
        warn_of_shared_randomness(job)
        assert "generator RNG" in caplog.text


def test_a_snapshot_shares_nothing_that_can_change_and_keeps_types_and_sharing():
    buffer, words = np.zeros(3), ["a"]
    holder = Scale(buffer)
    del holder.lock
    taken = snapshot({"rows": (buffer[:2], buffer), "same": buffer, "words": words, "in": holder})
    buffer += 1
    words.clear()
    assert taken["rows"][0].tolist() == [0, 0] and taken["rows"][1] is taken["same"]
    assert (taken["words"], taken["in"].factor.tolist()) == (["a"], [0, 0, 0])
