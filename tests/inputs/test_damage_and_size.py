import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.inputs import jsons
from pipeline.inputs.records import Broken
from tests.inputs.reading import COMPRESSORS, raw_records, read_path

MIB = 2**20
GOOD = '{"n": 1}'


def with_peak_memory(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    "line, cause",
    [
        ('{"n": 1', "at the end of the line"),
        ('{"n": "cut', "Unterminated string"),
        ('{"n": 1},', "Extra data at ','"),
        ('{"n": 1} // note', "Extra data at '// note'"),
        ("# a comment", "at '# a comment'"),
        ("[1]", "must be an object"),
        ('{"n": {"$oid": "x"}}', "Extended JSON"),
    ],
)
def test_a_broken_json_line_fails_alone(read, name, place, line, cause):
    lines = [GOOD, GOOD]
    lines.insert(place, line)
    reading = read(name, "\n".join(lines) + "\n")
    assert (reading.records, list(reading.failures)) == ([{"n": 1}] * 2, [place + 1])
    assert cause in reading.failures[place + 1]


@pytest.mark.parametrize("row", ["x", "x,y,z", 'x,"open', 'x,"a"b'])
def test_a_broken_row_fails_alone_and_lines_are_the_files_own(read, row):
    reading = read("a.csv", f'id,text\n1,"two\nlines"\n{row}\n2,b\n3,c\n')
    assert (reading.lines, list(reading.failures)) == ([2, 5, 6], [4])


@pytest.mark.parametrize("content", ['[{"n": 1},\n{"n"', '[{"n": 1},\n{"n": 2}', '[{"n": 1},\n'])
def test_a_truncated_array_is_an_error(read, content):
    with pytest.raises(InputError, match=r"line 2: .*cut short"):
        read("a.json", content)


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_an_archive_cut_anywhere_is_an_error(read, ending):
    archive = COMPRESSORS[ending]("".join(f'{{"n": {n}}}\n' for n in range(12)).encode())
    for length in range(len(archive)):
        with pytest.raises(InputError, match=f"a.jsonl{ending}"):
            read(f"a.jsonl{ending}", archive[:length])


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_an_archive_cut_after_many_good_records_is_an_error(read, ending):
    archive = COMPRESSORS[ending]("".join(f"{n:040}\n" for n in range(8000)).encode())
    with pytest.raises(InputError, match="cut short"):
        read(f"a.txt{ending}", archive[:-2])


@pytest.mark.parametrize("length", [0, 4, -1])
def test_truncated_parquet_is_an_error(read, length):
    pyarrow.parquet.write_table(pyarrow.table({"n": [1]}), content := io.BytesIO())
    with pytest.raises(InputError, match="cut short"):
        read("a.parquet", content.getvalue()[:length])


@pytest.mark.parametrize(
    "name, before, after",
    [
        ("a.jsonl", GOOD + '\n{"n": "', '"}\n' + GOOD),
        ("a.json", f'[{GOOD},\n{{"n": "', f'"}},\n{GOOD}]'),
        ("a.csv", "n\none\n", "\ntwo"),
        ("a.txt", "one\n", "\ntwo"),
    ],
)
def test_a_record_over_the_limit_fails_alone_without_being_held(tmp_path, name, before, after):
    with (tmp_path / name).open("w") as file:
        file.writelines([before, *["x" * MIB] * 32, after])
    reading, peak = with_peak_memory(lambda: read_path(tmp_path / name, limit=MIB))
    assert len(reading.records) == 2
    assert ["limits.record_bytes" in error for error in reading.failures.values()] == [True]
    assert peak < 12 * MIB


def test_one_huge_object_is_refused_without_being_read_through(tmp_path):
    file = tmp_path / "a.json"
    file.write_text("{" + '"name": {"n": 1},\n' * 200_000)  # Its missing end is never reached.
    with pytest.raises(InputError, match=r"limits\.record_bytes.*json-map"):
        read_path(file, limit=1000)


@pytest.mark.parametrize("name, form", [("a.jsonl", "%s\n%s"), ("a.json", "[%s,\n%s]")])
def test_the_limit_counts_bytes(read, name, form):
    content = form % ('{"t": "ééééé"}', '{"t": "éééééx"}')
    reading = read(name, content, limit=len('{"t": "ééééé"}'.encode()))
    assert (reading.lines, list(reading.failures)) == ([1], [2])


@given(st.lists(st.text('"\\[]{}\n,x', max_size=12), min_size=1, max_size=5), st.integers(1, 9))
def test_passing_over_a_record_ends_exactly_at_the_next(read, texts, window):
    records = [{"n": [{"t": text}]} for text in texts]
    content = json.dumps(dict(enumerate(records)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsons, "_READ_CHARACTERS", window)
        by_name = read("a.json", content, limit=22, format="json-map").records
        in_array = read("a.json", json.dumps(records), limit=22).records
    assert in_array == [record for record in records if len(json.dumps(record)) <= 22]
    assert [{"n": record["n"]} for record in by_name] == in_array


@pytest.mark.parametrize("name, form", [("a.jsonl", "%s\n%s\n"), ("a.json", "[%s,\n%s]")])
@pytest.mark.parametrize("depth", [101, 1_000_000])
def test_deep_nesting_fails_alone(read, name, form, depth):
    reading = read(name, form % ('{"n": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}", GOOD))
    assert reading.records == [{"n": 1}]
    assert "nested more than 100" in reading.failures[1]


def test_a_huge_array_on_one_line_is_streamed(tmp_path):
    record = json.dumps({"text": "x" * 8000})
    with gzip.open(tmp_path / "a.json.gz", "wt", compresslevel=1) as file:
        file.writelines(["[", *[record + ","] * 4999, record, "]"])
    records = raw_records(tmp_path / "a.json.gz")
    count, peak = with_peak_memory(lambda: sum(type(raw) is not Broken for _, raw in records))
    assert count == 5000
    assert peak < 12 * MIB


def test_a_cell_of_many_lines_over_the_limit_fails_alone_without_being_held(tmp_path):
    with (tmp_path / "a.csv").open("w") as file:
        file.writelines(['id,text\n1,a\n2,"', *['""é' * 300 + "\n"] * 30_000, '"\n3,c\n'])
    reading, peak = with_peak_memory(lambda: read_path(tmp_path / "a.csv", limit=MIB))
    assert (reading.lines, list(reading.failures)) == ([2, 30_004], [3])
    assert "limits.record_bytes" in reading.failures[3]
    assert peak < 12 * MIB


def test_a_quote_that_stays_open_beyond_the_limit_is_refused(read):
    with pytest.raises(InputError, match=r"line 2: .*quote left open"):
        read("a.csv", 'id,text\n1,"a\n' + "2,b\n" * 100, limit=100)
