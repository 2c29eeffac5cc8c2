import datetime as dt
import json
from decimal import Decimal

import pytest
from bson import ObjectId

HEX = "65b9f0c2a1b2c3d4e5f60718"
NOON = dt.datetime(2024, 1, 31, 12, tzinfo=dt.UTC)


def reading_of(read, kind, value):
    return read("a.jsonl", json.dumps({"id": 1, "v": value}), types={"v": kind})


@pytest.mark.parametrize(
    "kind, given, value",
    [
        *[("int", each, 7) for each in ("007", "7.0", "7.00", 7.0, "NumberLong(7)")],
        ("int", {"$numberDecimal": "7.000"}, 7),
        ("int", "1e+05", 100_000),
        ("int", "1.2345678E7", 12_345_678),
        ("int", True, 1),
        *[("int", each, None) for each in ("", "NULL", "NA", "\\N", "NaN", float("nan"), None)],
        ("float", "1e3", 1000.0),
        ("float", 7, 7.0),
        ("float", {"$numberDecimal": "0.5"}, 0.5),
        *[("bool", each, False) for each in ("FALSE", "f", "N", 0, 0.0, False)],
        ("decimal", "0.10", Decimal("0.10")),
        ("decimal", 0.1, Decimal("0.1")),
        ("datetime", "2024-01-31 12:00", dt.datetime(2024, 1, 31, 12)),
        ("datetime", "2024/01/31", dt.datetime(2024, 1, 31)),
        ("datetime", 20240131, dt.datetime(2024, 1, 31)),
        ("datetime", "2024-01-31 12:00:00 UTC", NOON),
        ("datetime", 'ISODate("2024-01-31T12:00:00Z")', NOON),
        ("datetime", "Wed, 31 Jan 2024 12:00:00 GMT", NOON),
        ("datetime", "NaT", None),
        *[
            ("objectid", form % HEX, ObjectId(HEX))
            for form in ("%s", "ObjectId(%s)", "ObjectId('%s')", '{"$oid": "%s"}')
        ],
        ("json", "[1]", [1]),
        ("json", [1], [1]),
        ("str", 7.0, "7"),
        ("str", 7.5, "7.5"),
        ("str", "NULL", "NULL"),
        ("str", True, "true"),
        ("str", {"$oid": HEX}, HEX),
        ("str", {"$date": "2024-01-31T12:00:00Z"}, "2024-01-31T12:00:00"),
        ("str", {"a": ["é"]}, '{"a": ["é"]}'),
    ],
)
def test_types_convert_any_value_and_the_usual_spellings(read, kind, given, value):
    assert repr(reading_of(read, kind, given).records[0]["v"]) == repr(value)


@pytest.mark.parametrize(
    "kind, given",
    [
        ("int", "1.000"),
        ("int", 7.5),
        ("int", "1.23457E+11"),
        ("int", [7]),
        ("str", 1.2345678901234568e18),
        ("float", "1,5"),
        ("datetime", "01/02/2024"),
        ("datetime", "1701011200000"),
        ("datetime", 1706702400),
        ("bool", "2"),
        ("objectid", 7),
    ],
)
def test_types_never_guess(read, kind, given):
    assert repr(given) in reading_of(read, kind, given).failures[1]
