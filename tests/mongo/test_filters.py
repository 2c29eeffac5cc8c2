import datetime as dt
import uuid

import pytest
from bson import ObjectId, Regex

from pipeline.core.errors import UsageError
from pipeline.mongo.filters import parse_filter

ID, DAY = ObjectId("0123456789abcdef01234567"), dt.datetime(2024, 1, 31)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (f'{{"_id": {{"$in": [{{"$oid": "{ID}"}}]}}}}', {"_id": {"$in": [ID]}}),
        ('{"at": {"$gt": {"$date": "2024-01-31T00:00:00Z"}}}', {"at": {"$gt": DAY}}),
        (f'{{"u": {{"$uuid": "{uuid.UUID(int=1)}"}}}}', {"u": uuid.UUID(int=1)}),
        ('{"a": {"$regex": "^x", "$options": "i"}}', {"a": Regex("^x", "i")}),
        ('{"a": {"$regex": "^x", "$ne": "xy"}}', {"a": {"$regex": "^x", "$ne": "xy"}}),
        ({"_id": {"$oid": str(ID)}, "at": DAY, "other": ID}, {"_id": ID, "at": DAY, "other": ID}),
    ],
)
def test_a_filter_means_what_it_says(given, meant):
    assert parse_filter(given) == meant


@pytest.mark.parametrize(
    "given",
    [
        *("", "{lang: 'en'}", "[1]", '"text"', f'{{"$oid": "{ID}"}}', "[" * 5000),
        '{"n": {"$gt": 1}, "n": {"$lt": 5}}',
        '{"a": {"$oid": "short"}}',
        '{"a": {"$date": "yesterday"}}',
        '{"a": {"$numberDecimal": "many"}}',
        '{"a": {"$binary": {}}}',
        '{"a": 99999999999999999999}',
        {"a": {1, 2}},
    ],
    ids=lambda given: str(given)[:40],
)
def test_what_is_no_filter_is_refused_by_name(given):
    with pytest.raises(UsageError, match="Extended JSON") as raised:
        parse_filter(given)
    assert repr(str(given)[:300]) in str(raised.value)
