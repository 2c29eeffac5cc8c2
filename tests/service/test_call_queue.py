"""The gateway's queue and its JSON, without processes."""

import datetime as dt
import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.mongo.extended_json import as_json, json_bytes
from pipeline.service.calls.call_queue import Call, CallQueue
from pipeline.service.calls.messages import Computed


@pytest.mark.parametrize("seed", range(5))
def test_each_call_that_stays_gets_its_own_outcomes_once(seed):
    chance, queue = random.Random(seed), CallQueue()
    calls, left, answered, sent, refusals = {}, set(), [], [], 0
    for step in range(3000):
        now, is_open = step / 100, step < 1000
        records = [f"{step} {at}" for at in range(chance.choice([1, 1, 5, 300]))]
        call = Call(records, lambda step=step: answered.append(step))
        if is_open and not queue.has_room_for(call, now):
            refusals += 1
        elif is_open:
            calls[step] = call, records
            queue.join(call)
        if is_open and chance.random() < 0.1:
            left.add(leaver := chance.choice(list(calls)))
            queue.leave(calls[leaver][0])
        asked = queue.ask(now)
        sent += zip(asked.rows, asked.records, strict=True)
        chance.shuffle(sent)
        computed, sent = sent[:10], sent[10:]
        queue.hear(Computed([row for row, _ in computed], [record for _, record in computed]), now)
    assert refusals > 100 and queue.figures(now).waiting == 0
    assert sorted(set(answered)) == sorted(answered) and set(answered) >= calls.keys() - left
    assert all(calls[step][0].outcomes == dict(enumerate(calls[step][1])) for step in answered)


def test_a_large_call_does_not_hold_up_a_small_one():
    queue = CallQueue()
    queue.join(Call(["large"] * 10_000, None))
    assert len(queue.ask(0).records) == 128
    assert not queue.has_room_for(Call(["large"] * 100, None), 0)
    small = Call(["small"], None)
    assert queue.has_room_for(small, 0)
    queue.join(small)
    assert queue.ask(0).records == ["small"]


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
