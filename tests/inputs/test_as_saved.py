"""Files as people save them give the clean file's records, or a message that names the cause."""

import datetime as dt
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from pipeline.core.errors import InputError
from tests.inputs.reading import COMPRESSORS

RECORDS = [{"id": "007", "text": "café, hot"}, {"id": "8", "text": "tea"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CLEAN = {
    "a.jsonl": LINES,
    "a.json": LINES,
    "array.json": json.dumps(RECORDS, indent=2) + "\n",
    "a.csv": 'id,text\n007,"café, hot"\n8,tea\n',
    "a.tsv": "id\ttext\n007\tcafé, hot\n8\ttea\n",
}
HABITS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n \n"),
    "no last line end": str.rstrip,
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("habit", HABITS)
def test_an_editors_habits_and_an_upper_case_name_change_nothing(read, name, habit):
    reading = read(name.upper(), HABITS[habit](CLEAN[name]))
    assert (reading.records, reading.failures, reading.notes) == (RECORDS, {}, [])


@pytest.mark.parametrize(
    "content",
    [
        "id;text\n007;café, hot\n8;tea\n",
        "id|text\n007|café, hot\n8|tea\n",
        "id\ttext\n007\tcafé, hot\n8\ttea\n",
        'id, text\n007, "café, hot"\n8, tea\n',
        'id, text\n007, "café, hot"\n8,"tea"\n',
        'id,text,,\n007,"café, hot",,\n,,,\n8,tea,,\n',
    ],
)
def test_other_separators_and_empty_margins_change_nothing(read, content):
    assert read("a.csv", content).records == RECORDS


@pytest.mark.parametrize("title", ["Drinks\n", "Drinks,\n,\n", "sep=,\n", "Drinks\nMarch\n\n"])
def test_a_title_above_the_header_is_passed_over_with_a_note(read, title):
    reading = read("a.csv", title + CLEAN["a.csv"])
    header = title.count("\n") + 1
    assert (reading.records, reading.lines) == (RECORDS, [header + 1, header + 2])
    assert f"line {header}; input.header_line" in reading.notes[0]


def test_spaces_in_values_are_kept(read):
    assert read("a.csv", "a,b\nx, y \n").records == [{"a": "x", "b": " y "}]
    assert read("a.txt", " x \r\n\r\ny").records == [{"text": " x "}, {"text": "y"}]


@pytest.mark.parametrize(
    "name, content, count, note",
    [
        ("a.csv", "id,n\n1,2\nid,n\n3,4\n", 2, "line 3 repeats the header"),
        ("a.csv", "id,n\n1,2\nTotal,2\n", 2, "line 3 looks like a row of totals"),
        ("a.csv", "id,mass\n,kg\n1,2\n3,4\n5,6\n", 4, "input.header_line = 2"),
        ("a.csv", "id,n\n", 0, "holds no records"),
        ("a.jsonl", "", 0, "holds no records"),
    ],
)
def test_what_may_not_be_meant_is_pointed_out(read, name, content, count, note):
    reading = read(name, content)
    assert len(reading.records) == count
    assert note in reading.notes[0]


@pytest.mark.parametrize(
    "name, content, setting, value, first",
    [
        ("a.csv", "a,b;c\nx,y;z\n", "delimiter", ";", {"a,b": "x,y", "c": "z"}),
        ("a.csv", "1,x\n2,y\n", "columns", ["n", "t"], {"n": "1", "t": "x"}),
        ("a.csv", "land,2024\nx,y\n", "header_line", 1, {"land": "x", "2024": "y"}),
        (
            "a.csv",
            "id,text\n1,é\n".encode("utf-16"),
            "encoding",
            "utf-16",
            {"id": "1", "text": "é"},
        ),
        ("a.dat", "a,b\nx,y\n", "format", "csv", {"a": "x", "b": "y"}),
        ("a.txt", "a\tb\nx\ty\n", "format", "tsv", {"a": "x", "b": "y"}),
        ("a.txt", LINES, "format", "json", RECORDS[0]),
        ("a.json", '{"x": {"n": 1}, "y": {"n": 2}}', "format", "json-map", {"_id": "x", "n": 1}),
        ("a.jsonl", '{"x": {"n": 1}, "y": {}}', "format", "json-map", {"_id": "x", "n": 1}),
        ("a.json", '{"data": [{"n": 1}]}', "format", "json-values", {"data": [{"n": 1}]}),
        (
            "a.json",
            '{"a": [1, 2], "b": [3, 4]}',
            "format",
            "json-values",
            {"a": [1, 2], "b": [3, 4]},
        ),
    ],
)
def test_an_ambiguous_file_names_the_setting_that_decides_it(
    read, name, content, setting, value, first
):
    with pytest.raises(InputError, match=rf"{name}.*input\.{setting}"):
        read(name, content)
    assert read(name, content, **{setting: value}).records[0] == first


def test_a_column_named_twice_is_refused(read):
    with pytest.raises(InputError, match="names 'a' twice"):
        read("a.csv", "a,a\nx,y\n")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_another_encoding_fails_only_the_lines_that_show_it(read, name):
    content = CLEAN[name].encode("cp1252")
    reading = read(name, content)
    assert reading.records == RECORDS[1:]
    assert ["input.encoding" in error for error in reading.failures.values()] == [True]
    assert read(name, content, encoding="cp1252").records == RECORDS


def test_quotes_can_be_plain_text(read):
    content = 'id\ttext\n1\t"Hot" he said\n'
    assert "input.quote" in read("a.tsv", content).failures[2]
    assert read("a.tsv", content, quote="").records == [{"id": "1", "text": '"Hot" he said'}]


@pytest.mark.parametrize("number", [2**53 + 1, 2**64 + 1, -(10**40) - 1])
def test_large_integers_keep_their_digits(read, number):
    for name, content in ("a.jsonl", '{"n": %d}'), ("a.json", '[{"n": %d}]'), ("a.csv", "n\n%d"):
        assert repr(read(name, content % number, types={"n": "int"}).records[0]["n"]) == str(number)


def test_a_misspelt_name_in_types_is_pointed_out(read):
    with pytest.raises(InputError, match="Did you mean 'text'"):
        read("a.csv", CLEAN["a.csv"], types={"TXET": "int"})
    assert "'txet'" in read("a.jsonl", LINES, types={"txet": "int"}).notes[0]


def test_schemas_and_queries_are_not_taken_for_extended_json(read):
    record = {"id": 1, "schema": {"$ref": "#/a"}, "query": {"$regex": "^a"}, "price": "$5"}
    assert read("a.jsonl", json.dumps(record)).records == [record]


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_the_content_decides_the_compression_and_archives_may_be_joined(read, ending):
    assert read("a.jsonl", COMPRESSORS[ending](LINES.encode()) * 2).records == RECORDS * 2


def test_parquet_maps_and_nanoseconds_become_what_a_document_can_hold(read):
    table = pyarrow.table(
        {
            "map": pyarrow.array([[(1, "a")]], pyarrow.map_(pyarrow.int32(), pyarrow.string())),
            "times": pyarrow.array([[1_001]], pyarrow.list_(pyarrow.timestamp("ns"))),
        }
    )
    pyarrow.parquet.write_table(table, content := io.BytesIO())
    expected = {"map": {"1": "a"}, "times": [dt.datetime(1970, 1, 1, microsecond=1)]}
    assert read("nameless", content.getvalue()).records == [expected]
