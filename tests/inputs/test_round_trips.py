"""Records written by each format's own library come back as they were."""

import csv
import datetime as dt
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from bson import Decimal128, ObjectId, json_util
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.inputs import jsons
from tests.inputs.reading import COMPRESSORS

quick = settings(max_examples=30)
texts = st.text(
    st.sampled_from(',;|\t"\\\r\n {}[]a0') | st.characters(codec="utf-8", min_codepoint=1),
    max_size=8,
)
names = texts.filter(lambda name: not name.startswith("$"))
floats = st.floats(allow_nan=False)
longs = st.integers(-(2**63), 2**63 - 1)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(min_value=2**64) | floats | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=4,
)
compressions = st.sampled_from(["", *COMPRESSORS])


def records_of(values):
    fields = st.dictionaries(names, values, max_size=3)
    return st.lists(fields.map(lambda record: record | {"id": 1}), min_size=2, max_size=4)


def read_back(read, name, content, compression, **given):
    data = content.encode() if isinstance(content, str) else content
    reading = read(name + compression, COMPRESSORS.get(compression, bytes)(data), **given)
    assert not reading.failures
    return reading.records


def joined(records, separator, **style):
    return separator.join(json.dumps(record, **style) for record in records)


JSON_FORMS = {
    "lines.jsonl": lambda records: joined(records, "\n", ensure_ascii=False),
    "lines.json": lambda records: joined(records, "\r\n"),
    "array.json": lambda records: json.dumps(records, ensure_ascii=False),
    "pretty-array.json": lambda records: json.dumps(records, indent=2),
    "pretty-values.json": lambda records: joined(records, "\n", indent=1),
    "concatenated.json": lambda records: joined(records, ""),
}


@pytest.mark.parametrize("name", JSON_FORMS)
@quick
@given(records_of(values), compressions, st.sampled_from([1, 7, 2**20]))
def test_json_in_every_layout_wherever_the_window_ends(read, name, records, compression, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsons, "_READ_CHARACTERS", window)
        assert repr(read_back(read, name, JSON_FORMS[name](records), compression)) == repr(records)


@quick
@given(records_of(values), compressions)
def test_records_by_name(read, records, compression):
    content = json.dumps({f"r{number}": record for number, record in enumerate(records)})
    expected = [{"_id": f"r{number}"} | record for number, record in enumerate(records)]
    assert read_back(read, "map.json", content, compression, format="json-map") == expected


bson_values = st.one_of(
    longs,
    floats,
    st.uuids(),
    st.binary(max_size=8),
    st.binary(min_size=12, max_size=12).map(ObjectId),
    st.decimals(-1000, 1000, places=2).map(Decimal128),
    st.datetimes(dt.datetime(1900, 1, 1)).map(lambda moment: moment.replace(microsecond=0)),
)


@pytest.mark.parametrize("mode", ["RELAXED", "CANONICAL"])
@quick
@given(records_of(bson_values), compressions)
def test_extended_json(read, mode, records, compression):
    options = getattr(json_util, f"{mode}_JSON_OPTIONS").with_options(uuid_representation=4)
    content = "\n".join(json_util.dumps(record, json_options=options) for record in records)
    assert read_back(read, "export.json", content, compression) == records


@pytest.mark.parametrize("name, delimiter", [("t.csv", each) for each in ",;|"] + [("t.tsv", "\t")])
@quick
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=5), compressions)
def test_tables(read, name, delimiter, rows, compression):
    records = [{"id": f"{number:03}", "a": a, "b": b} for number, (a, b) in enumerate(rows)]
    content = io.StringIO(newline="")
    writer = csv.DictWriter(content, ["id", "a", "b"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(records)
    assert read_back(read, name, content.getvalue(), compression) == records


@quick
@given(st.lists(texts, min_size=1, max_size=5), compressions)
def test_text(read, lines, compression):
    lines = ["x" + line.translate(dict.fromkeys(b"\r\n")) for line in lines]
    records = read_back(read, "t.txt", "\n".join(lines), compression, format="text")
    assert records == [{"text": line} for line in lines]


parquet_rows = st.fixed_dictionaries(
    {
        "number": longs,
        "text": st.none() | texts,
        "data": st.binary(max_size=4),
        "vector": st.lists(floats, max_size=3),
        "inner": st.fixed_dictionaries({"when": st.datetimes(), "flag": st.booleans()}),
    }
)


@quick
@given(st.lists(parquet_rows, min_size=1, max_size=5), compressions)
def test_parquet(read, records, compression):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content, row_group_size=2)
    assert read_back(read, "t.parquet", content.getvalue(), compression) == records
