"""The gateway's queue and its JSON, without processes."""

import datetime as dt
import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.mongo.extended_json import as_json, json_bytes
from pipeline.service.calls.line import Call, Line
from pipeline.service.calls.messages import Told


@pytest.mark.parametrize("seed", range(5))
def test_each_call_that_stays_gets_its_own_outcomes_once(seed):
    chance, line = random.Random(seed), Line()
    calls, left, answered, at_desk, refusals = {}, set(), [], [], 0
    for step in range(3000):
        now, is_open = step / 100, step < 1000
        if is_open and line.refuses(now):
            refusals += 1
        elif is_open:
            records = [f"{step} {at}" for at in range(chance.choice([1, 1, 5, 300]))]
            calls[step] = Call(records, lambda step=step: answered.append(step)), records
            line.join(calls[step][0])
        if is_open and chance.random() < 0.1:
            left.add(leaver := chance.choice(list(calls)))
            line.leave(calls[leaver][0])
        asked = line.ask(now)
        at_desk += zip(asked.rows, asked.records, strict=True)
        chance.shuffle(at_desk)
        told, at_desk = at_desk[:10], at_desk[10:]
        line.hear(Told([row for row, _ in told], [record for _, record in told]), now)
    assert refusals > 100 and line.tally(now).waiting == 0
    assert sorted(set(answered)) == sorted(answered) and set(answered) >= calls.keys() - left
    assert all(calls[step][0].outcomes == dict(enumerate(calls[step][1])) for step in answered)


def test_a_large_call_does_not_hold_up_a_small_one():
    line = Line()
    line.join(Call(["large"] * 10_000, None))
    line.join(Call(["small"], None))
    assert "small" in line.ask(0).records


SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(), st.text()),
    *(st.binary(), st.uuids(), st.datetimes(dt.datetime(1900, 1, 1))),
)


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)))
def test_the_quick_json_is_extended_json(value):
    assert json.loads(json_bytes(value)) == json.loads(as_json(value))


def test_arrays_become_lists():
    value = {"a": np.array([[0.5, np.nan]], "f4"), "b": np.int8(3), "c": np.float64(0.25)}
    assert json.loads(json_bytes(value)) == {
        "a": [[0.5, {"$numberDouble": "NaN"}]],
        "b": 3,
        "c": 0.25,
    }
