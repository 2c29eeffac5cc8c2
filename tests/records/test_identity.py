import datetime as dt
import decimal
import json
import pickle
import uuid
from types import SimpleNamespace

import numpy as np
import pytest
from bson import Decimal128, Int64, ObjectId
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.errors import BadRecord
from pipeline.inputs.identify import index_of, one_by_one
from pipeline.inputs.staging import pack
from pipeline.records.chunk import Chunk
from pipeline.records.codec import canonical, canonical_json, decode_record, encode_record
from pipeline.records.identity import (
    content_hash,
    fingerprint,
    job_salt,
    key_digest,
    key_maker,
    stand_ins,
)

# Stored results depend on these. A change to any of them is a new format, and needs a migration.
FROZEN = [
    ({}, "76be8b528d0075f7aae98d6fa57a6d3c", "0c8147c8a7cb17a471154efd719f19d6"),
    (
        {"b": [1, 2.5, None, True], "a": {"é": "ü\n"}},
        "edaf57dff128d907beee1d28d319d2ec",
        "08f74d5a2afcb514e9d44ffee5eb3934",
    ),
    (
        {"n": 2**70, "m": -(2**63), "half": "\ud800"},
        "903dacd2f7b2b078719a582c182be6f7",
        "759454bb482906dc5628b41a5b4aadfd",
    ),
    (
        {
            "id": ObjectId("5f" * 12),
            "at": dt.datetime(2024, 1, 31, 12, tzinfo=dt.UTC),
            "day": dt.date(2024, 1, 31),
            "price": decimal.Decimal("1.10"),
            "tag": uuid.UUID(int=7),
            "raw": b"\0\1",
            "pixels": np.arange(3, dtype="<f4"),
        },
        "214a6241d2e8ba11b614798707c5ee73",
        "b4271244fc1c8fef3062d1a718f66d0a",
    ),
]
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
names = st.text("abé😀", max_size=2)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=4
)
records = st.dictionaries(names, values, max_size=3)


@pytest.mark.parametrize(("record", "expected_hash", "expected_print"), FROZEN)
def test_hashes_and_fingerprints_are_frozen(record, expected_hash, expected_print):
    salt = job_salt(1, False, "binary", {"threshold": 0.5, "model": "m"})
    assert content_hash(canonical(record)) == expected_hash
    assert fingerprint(salt + canonical(record)).hex() == expected_print


def test_the_ledgers_key_digests_are_frozen():
    assert [key_digest(key).hex() for key in (7, "7", {"k0": 1.5})] == [
        "ca358758f6d27e6cf45272937977a748",
        "aa80fe44f4d64865e5d4db8074af57c2",
        "7360c80d1418fc12e97054e1df9cff3b",
    ]


@given(records)
def test_field_order_and_the_fast_encoder_change_nothing(record):
    backwards = dict(reversed(record.items()))
    assert canonical(record) == canonical(backwards) == canonical_json(backwards)


@given(records, records)
def test_different_records_have_different_encodings(one, other):
    same = json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)
    assert (canonical(one) == canonical(other)) == same


@pytest.mark.parametrize("record", [each[0] for each in FROZEN])
def test_a_failed_record_comes_back_from_the_ledger_with_its_fingerprint(record):
    assert canonical(decode_record(encode_record(record))) == canonical(record)


def test_everything_that_shapes_a_result_is_in_the_salt():
    base = {"version": 1, "merge": False, "vectors": "binary", "options": {"n": 1}}
    changes = [{}, {"version": 2}, {"merge": True}, {"vectors": "array"}, {"options": {"n": 2}}]
    assert len({job_salt(**base | change) for change in changes}) == len(changes)


def test_keys_are_equal_exactly_when_mongodb_says_so(mongod):
    keys = [
        *(1, 1.0, Int64(1), Decimal128("1.00"), "1", True, 0, False, -0.0, 0.1, Decimal128("0.1")),
        *(2**53 + 1, float(2**53), ObjectId("5f" * 12), "5f" * 12, b"1", uuid.UUID(int=1)),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1.0, "b": 2}, {"a": True, "b": 2}),
        *(dt.datetime(2024, 1, 1), dt.datetime(2024, 1, 1, 0, 0, 0, 400, tzinfo=dt.UTC)),
    ]
    collection = mongod.client[uuid.uuid4().hex].keys
    collection.insert_many({"_id": number, "key": key} for number, key in enumerate(keys))
    for key in keys:
        ours = [n for n, other in enumerate(keys) if key_digest(other) == key_digest(key)]
        assert ours == [n for n, each in enumerate(stand_ins(keys)) if [each] == stand_ins([key])]
        assert ours == collection.distinct("_id", {"key": {"$eq": key}}), key


def test_a_key_is_a_field_a_path_a_tuple_the_id_or_the_content():
    record = {"a": {"b": 1}, "c": "x"}
    assert key_maker("c")(record, b"") == "x"
    assert key_maker("a.b")(record, b"") == 1
    assert key_maker(("c", "a.b"))(record, b"") == {"k0": "x", "k1": 1}
    assert key_maker("c")({**record, "_id": 5}, b"") == "x"
    assert key_maker(None)({**record, "_id": 5}, b"") == 5
    assert key_maker(None)(record, b"content") == content_hash(b"content")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"ID": 1}, "no key field 'id'"),
        ({"id": None}, "null"),
        ({"id": float("nan")}, "NaN"),
        ({"id": [1]}, "an array"),
        ({"id": 2**70}, "not storable"),
        ({"id": {"$ne": 1}}, "starts with"),
    ],
)
def test_an_impossible_key_fails_with_its_cause(record, cause):
    with pytest.raises(BadRecord, match=cause):
        key_maker("id")(record, b"")


keys = (
    st.integers(-3, 3) | st.integers() | st.text("a$é") | st.none() | st.just({"$oid": "5f" * 12})
)


@given(st.lists(st.tuples(records, keys), min_size=1), st.sampled_from([None, "id"]), st.booleans())
def test_a_block_is_identified_alike_at_once_and_one_by_one(pairs, key, as_text):
    block = [{**record, key or "_id": value} for record, value in pairs]
    packed = list(map(json.dumps if as_text else pack, block))
    job = SimpleNamespace(key=key, salt=b"salt")
    assert index_of(packed, job, 2**20) == one_by_one(packed, job, 2**20, {}, int)


@given(st.lists(records | st.tuples(scalars, st.builds(np.float32)), min_size=1))
def test_items_keep_their_types_and_what_they_share_between_stages(items):
    pairs = [{"one": item, "same": item} for item in items]
    arrived = pickle.loads(pickle.dumps(Chunk([], [], [], [], pairs))).values
    assert repr(arrived) == repr(pairs)
    assert all(pair["one"] is pair["same"] for pair in arrived)
