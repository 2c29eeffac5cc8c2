import datetime as dt
import io
import json

import pyarrow as arrow
import pyarrow.parquet
import pytest
from bson import DatetimeMS

from pipeline.core.errors import InputError
from tests.inputs.reading import raw_records

LAST = dt.datetime(9999, 12, 31, 23, 59, 59, tzinfo=dt.UTC)
BERLIN = arrow.timestamp("us", "Europe/Berlin")


def saved(table, **options):
    table = arrow.table(table) if isinstance(table, dict) else table
    pyarrow.parquet.write_table(table, content := io.BytesIO(), **options)
    return content.getvalue()


def test_sparks_far_dates_do_not_wrap(read):
    dates = [dt.datetime(1, 1, 1), dt.datetime(9999, 12, 31)]
    content = saved({"v": dates}, use_deprecated_int96_timestamps=True, store_schema=False)
    assert read("a.parquet", content).records == [{"v": date} for date in dates]


@pytest.mark.parametrize(
    "kind, given, value",
    [
        (BERLIN, LAST, LAST),
        (arrow.list_(arrow.struct({"at": BERLIN})), [{"at": LAST}], [{"at": LAST}]),
        (arrow.map_(arrow.int8(), BERLIN), [(1, LAST)], {"1": LAST}),
        (arrow.timestamp("us"), 2**63 - 1, DatetimeMS((2**63 - 1) // 1000)),
        (arrow.date32(), 3_000_000, DatetimeMS(3_000_000 * 86_400_000)),
    ],
)
def test_dates_beyond_pythons_are_kept(read, kind, given, value):
    content = saved({"v": arrow.array([None, given], kind)})
    assert read("a.parquet", content).records == [{"v": None}, {"v": value}]


def test_a_value_that_cannot_be_read_fails_alone(read):
    texts = arrow.array([b"a", b"\xff", b"c"]).view(arrow.string())
    reading = read("a.parquet", saved({"text": texts}))
    assert reading.records == [{"text": "a"}, {"text": "c"}]
    assert "'text'" in reading.failures[2]


@pytest.mark.parametrize("name, added", [("id", [{"id": 101}, {"id": 103}]), (None, [{}, {}])])
def test_a_named_pandas_index_is_a_field(read, name, added):
    index = {"kind": "range", "name": name, "start": 101, "stop": 105, "step": 2}
    table = arrow.table(
        {"t": ["a", "a"]}, metadata={"pandas": json.dumps({"index_columns": [index]})}
    )
    records = read("a.parquet", saved(table, row_group_size=1)).records
    assert records == [fields | {"t": "a"} for fields in added]


def test_a_repeated_column_is_refused_unless_it_is_a_copy(read):
    assert read("a.parquet", saved(arrow.table([[1], [1]], ["n", "n"]))).records == [{"n": 1}]
    with pytest.raises(InputError, match="the name 'n'"):
        read("a.parquet", saved(arrow.table([[1], [2]], ["n", "n"])))


def test_page_checksums_are_checked(read):
    options = {"write_page_checksum": True, "compression": None, "write_statistics": False}
    with pytest.raises(InputError, match="checksum"):
        read("a.parquet", saved({"text": ["green"]}, **options).replace(b"green", b"greed"))


def test_joined_files_are_refused(read):
    with pytest.raises(InputError, match="joined"):
        read("a.parquet", saved({"n": [1]}) + saved({"n": [2]}))


@pytest.mark.parametrize("first", ["null", "short"])
@pytest.mark.parametrize("nested", [False, True])
def test_rows_that_share_a_large_value_are_decoded_a_few_at_a_time(tmp_path, first, nested):
    large = "x" * 500_000
    picks = arrow.array([None if first == "null" else 0] + [1] * 1023)
    column = arrow.DictionaryArray.from_arrays(picks, ["short", large])
    if nested:
        column = arrow.ListArray.from_arrays([0, *range(1024)], column)
    (tmp_path / "a.parquet").write_bytes(saved({"v": column}, store_schema=False))
    before, most, count = arrow.total_allocated_bytes(), 0, 0
    for _, record in raw_records(tmp_path / "a.parquet"):
        most = max(most, arrow.total_allocated_bytes() - before)
        count += record["v"] in (large, [large])
    assert count == 1023 - nested
    assert most < 32 * 2**20


def test_a_cell_over_the_limit_fails_alone(read):
    reading = read("a.parquet", saved({"text": ["a", "x" * 2000, "c"]}), limit=1000)
    assert reading.lines == [1, 3]
    assert "limits.record_bytes" in reading.failures[2]


def test_rows_that_may_exhaust_memory_are_named_before_they_are_decoded(read):
    reading = read("a.parquet", saved({"text": ["a", "x" * 9 * 2**20]}), limit=2**20)
    assert "rows 1 to 2 take 9 MiB" in reading.notes[0]


HUGE = {"id": [1, 2, 3], "text": ["a", "x" * 2**20, "c"]}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": False, "write_batch_size": 1, "data_page_size": 1},
        {"use_dictionary": False, "data_page_version": "2.0", "write_page_checksum": True},
    ],
    ids=["dictionary", "a page for each row", "version 2"],
)
def test_a_huge_cell_fails_alone_or_without_memory_for_it_the_file_is_refused(read, options):
    content = saved(HUGE, **options)
    assert read("a.parquet", content, limit=1000, memory_bytes=7 * 2**20).lines == [1, 3]
    said = r"rows 1 to 3 have a page of 1 MiB in the column 'text'.* at least 6 MiB"
    with pytest.raises(InputError, match=said):
        read("a.parquet", content, limit=1000, memory_bytes=5 * 2**20)


def test_a_huge_cell_in_a_row_group_of_its_own_is_skipped_without_being_decoded(read):
    reading = read("a.parquet", saved(HUGE, row_group_size=1), limit=1000, memory_bytes=2**20)
    assert reading.lines == [1, 3] and "limits.record_bytes" in reading.failures[2]
    assert reading.notes == []


def test_a_column_larger_than_memory_is_read_if_its_pages_are_small(read):
    texts = [f"{number:01000}" for number in range(2000)]
    content = saved({"text": texts}, use_dictionary=False, write_batch_size=10, data_page_size=1)
    assert len(read("a.parquet", content, memory_bytes=2**17).records) == 2000


def test_a_damaged_page_header_is_reported_as_damage(read):
    content = saved({"text": HUGE["text"]})
    with pytest.raises(InputError, match="damaged"):
        read("a.parquet", content[:4] + b"\xff" * 8 + content[12:], memory_bytes=2**20)


def test_a_run_refuses_a_page_beyond_its_memory_limit(project):
    project.job("class Results(Job):\n    key = 'id'")
    (project.folder / "a.parquet").write_bytes(saved({"id": [1, 2], "text": ["a", "x" * 2**26]}))
    run = project.cli("run", "a.parquet", "--set", f"limits.memory_bytes={2**28}", status=2)
    assert "a page of 64 MiB in the column 'text'" in run.stderr
