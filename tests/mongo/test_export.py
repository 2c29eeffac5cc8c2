"""The files that `export --to` writes, as pandas and DuckDB read them."""

import datetime as dt
import json
import tracemalloc
import uuid
from decimal import Decimal

import duckdb
import pandas as pd
import pyarrow as pa
import pytest
from bson import Binary, DatetimeMS, Decimal128, Int64, MinKey, ObjectId, json_util
from bson.binary import BinaryVectorDtype
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from pipeline.core.errors import CannotFinish, UsageError
from pipeline.mongo import tables
from pipeline.mongo.export import check_destination, save

SUFFIXES = ".parquet", ".jsonl", ".csv"
ID, DAY, HUGE = ObjectId(), dt.datetime(2024, 1, 31, 12, 30), 2**60 + 1


def vector(*numbers):
    return Binary.from_vector(list(numbers), BinaryVectorDtype.FLOAT32)


def in_duckdb(file):
    return duckdb.sql("from query_table(?)", params=[str(file)]).to_arrow_table().to_pylist()


@pytest.mark.parametrize(
    ("values", "kind", "read"),
    [
        ([vector(0.5, 1), None, vector(2, 3)], pa.list_(pa.float32(), 2), [[0.5, 1], None, [2, 3]]),
        ([[0.5, 1.0], vector(2, 3)], pa.list_(pa.float32(), 2), [[0.5, 1], [2, 3]]),
        ([vector(1), vector(2, 3)], pa.list_(pa.float32()), [[1], [2, 3]]),
        ([vector(1), [0.1], []], pa.list_(pa.float64()), [[1], [0.1], []]),
        ([Binary.from_vector([-1], BinaryVectorDtype.INT8)], pa.list_(pa.int64()), [[-1]]),
        ([1, None, Int64(HUGE)], pa.int64(), [1, None, HUGE]),
        ([1, 2.5], pa.float64(), [1, 2.5]),
        ([HUGE, 2.5], pa.json_(), [str(HUGE), "2.5"]),
        ([1, "1", True, [1]], pa.json_(), ["1", '"1"', "true", "[1]"]),
        ([ID], pa.string(), [str(ID)]),
        ([uuid.UUID(int=1)], pa.string(), [str(uuid.UUID(int=1))]),
        ([b"\0\xff"], pa.binary(), [b"\0\xff"]),
        ([None], pa.string(), [None]),
        ([{}], pa.json_(), ["{}"]),
        ([MinKey()], pa.json_(), ['{"$minKey": 1}']),
        ([DAY], pa.timestamp("ms", "UTC"), [DAY.replace(tzinfo=dt.UTC)]),
        ([DatetimeMS(2**60)], pa.json_(), [f'{{"$date": {{"$numberLong": "{2**60}"}}}}']),
        (
            [Decimal128("1.10"), Decimal128("-3E+5")],
            pa.decimal128(38, 2),
            [Decimal("1.10"), -300000],
        ),
        ([Decimal128("NaN")], pa.json_(), ['{"$numberDecimal": "NaN"}']),
        (
            [{"a": 1, "v": vector(1)}, None, {"a": "x", "b": [{"c": 2}]}],
            pa.struct(
                {
                    "a": pa.string(),
                    "v": pa.list_(pa.float32(), 1),
                    "b": pa.list_(pa.struct({"c": pa.int64()})),
                }
            ),
            [{"a": "1", "v": [1], "b": None}, None, {"a": '"x"', "v": None, "b": [{"c": 2}]}],
        ),
        ([{str(n): n} for n in range(1001)], pa.json_(), [f'{{"{n}": {n}}}' for n in range(1001)]),
    ],
)
def test_parquet_has_one_type_that_holds_every_value(tmp_path, values, kind, read):
    file = tmp_path / "out.parquet"
    documents = [{"_id": n, "field": value} for n, value in enumerate(values)]
    assert save(documents, file) == len(values)
    assert parquet.read_schema(file).field("field").type == kind
    assert parquet.read_table(file)["field"].to_pylist() == read
    assert [row["field"] for row in in_duckdb(file)] == read
    assert list(pd.read_parquet(file)["field"].isna()) == [value is None for value in values]


def test_pandas_does_not_round_integers_that_have_gaps(tmp_path):
    save([{"_id": 0}, {"_id": 1, "count": HUGE}], tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet").to_dict("records")[1]["count"] == HUGE


LEAVES = st.sampled_from([None, True, -1, HUGE, 0.1, 2.0, "", "=é", b"b", ID, DAY, vector(1, 2)])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "A", ""]), inner)
)


@settings(max_examples=40)
@given(st.lists(VALUES, max_size=4))
def test_any_mixture_makes_a_table(tmp_path_factory, values):
    deep = json.loads("[" * 99 + "]" * 99)
    documents = [{"_id": n, "field": value, "deep": deep} for n, value in enumerate(values)]
    for suffix, read in (".parquet", pd.read_parquet), (".csv", pd.read_csv):
        save(documents, file := tmp_path_factory.getbasetemp() / f"mixture{suffix}")
        ids = [row["_id"] for row in in_duckdb(file)]
        assert list(read(file)["_id"]) == ids == list(range(len(values)))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_fields_and_types_that_appear_late_are_read_back(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(tables, "_BATCH_CELLS", 30)
    text = 'Größe, "東京"\r\nand\\ more'
    documents = [*({"_id": n, "n": -n} for n in range(50)), {"_id": 50, "n": 0.5, "late": text}]
    save(documents, file := tmp_path / f"out{suffix}")
    assert in_duckdb(file) == [{"late": None} | each for each in documents]
    readers = {".csv": pd.read_csv, ".parquet": pd.read_parquet}
    frame = readers[suffix](file) if suffix in readers else pd.read_json(file, lines=True)
    assert list(frame["n"]) == [each["n"] for each in documents]
    assert frame["late"].dropna().to_dict() == {50: text}


def test_in_csv_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+44 20", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "＝1"]
    documents = [{"_id": text, "=mixed": text, "n": -1} for text in formulas]
    documents.append({"_id": "a=b", "=mixed": -2, "v": vector(0.5), "at": DAY})
    save(documents, tmp_path / "out.csv")
    frame, defused = pd.read_csv(tmp_path / "out.csv"), [f"'{text}" for text in formulas]
    assert list(frame["_id"]) == [*defused, "a=b"]
    assert list(frame["'=mixed"]) == [*defused, "-2"]
    assert frame["n"][0] == -1 and json.loads(frame["v"][8]) == [0.5]
    assert pd.Timestamp(frame["at"][8]) == DAY.replace(tzinfo=dt.UTC)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_is_replaced_only_by_a_whole_one(tmp_path, suffix):
    def interrupted():
        yield {"_id": 1}
        raise KeyboardInterrupt

    real, link = tmp_path / "real", tmp_path / f"link{suffix}"
    real.write_text("earlier")
    real.chmod(0o640)
    link.symlink_to(real)
    with pytest.raises(KeyboardInterrupt):
        save(interrupted(), link)
    assert real.read_text() == "earlier"
    save([{"_id": 2}], link)
    assert in_duckdb(link) == [{"_id": 2}]
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert sorted(tmp_path.iterdir()) == [link, real]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_memory_does_not_grow_with_the_results(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(tables, "_BATCH_BYTES", 2**18)
    save([{"_id": 0}], file := tmp_path / f"out{suffix}")  # For the imports.
    tracemalloc.start()
    try:
        save(({"_id": n, "text": f"{n:10000}"} for n in range(2000)), file)
        assert tracemalloc.get_traced_memory()[1] < 2000 * 10000 / 10
    finally:
        tracemalloc.stop()


def test_a_wrong_destination_is_explained(tmp_path):
    (tmp_path / "folder.csv").mkdir()
    for name, cause in {
        "a.xlsx": "parquet",
        "folder.csv": "ordinary",
        "no/a.csv": "folder",
    }.items():
        with pytest.raises(UsageError, match=cause):
            check_destination(tmp_path / name)
    (tmp_path / "astray.csv").symlink_to("no/a.csv")
    with pytest.raises(CannotFinish, match=r"Cannot write .*astray\.csv"):
        save([], tmp_path / "astray.csv")


def test_the_command_filters_this_jobs_results_and_keeps_the_file_if_it_cannot(project):
    project.job("class Results(Job): pass")
    project.records({"_id": n, "word": word} for n, word in enumerate(["tea", "rum", "tea"]))
    project.run()
    project.db.results.insert_one({"_id": ID, "word": "tea"})
    project.db.results.create_index([("word", "text")])
    tea = [{"_id": 0, "word": "tea"}, {"_id": 2, "word": "tea"}]
    assert project.cli("export", "--where", '{"$text": {"$search": "tea"}}').lines == tea

    to = "export", "--to", "out.parquet", "--where"
    written = project.cli(*to, json_util.dumps({"$or": [{"_id": ID}, {"word": "tea"}]}))
    assert written.stdout == "" and "Wrote 2 results" in written.stderr
    refused = project.cli(*to, '{"word": {"$like": "t"}}', status=2).stderr
    assert 'the filter {"word": {"$like": "t"}}: unknown operator' in refused
    assert in_duckdb(project.folder / "out.parquet") == tea
