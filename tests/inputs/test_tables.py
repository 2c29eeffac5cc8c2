"""Quotes, titles and joined exports in CSV and TSV."""

import csv

import pytest

from pipeline.core.errors import InputError

TEAS = [{"id": "r1", "text": "green"}, {"id": "r2", "text": "black"}]
STRAY = 'id,text\nr1,"Best pan\nr2,Too heavy\nr3,Fits 12"\nr4,Fine\n'


@pytest.mark.parametrize("name, delimiter", [("a.csv", ","), ("a.tsv", "\t")])
def test_stray_quotes_swallow_no_rows(read, name, delimiter):
    content = STRAY.replace(",", delimiter)
    with pytest.raises(InputError, match=r"line 2 .* line 4.*input\.quote"):
        read(name, content)
    texts = [record["text"] for record in read(name, content, quote="").records]
    assert texts == ['"Best pan', "Too heavy", 'Fits 12"', "Fine"]
    assert read(name, content, quote='"').lines == [2, 5]


def test_stray_quotes_are_noticed_without_ids(read):
    content = 'text,label\n"Best pan,good\nToo heavy,bad\nFits 12",good\n'
    with pytest.raises(InputError, match=r"input\.quote"):
        read("a.tsv", content.replace(",", "\t"))
    assert "input.quote" in read("a.csv", content).notes[0]


@pytest.mark.parametrize(
    "delimiter, text", [(",", "Dear Jo\nthanks, Al"), ("\t", "if x:\n\ty\n\tz"), (",", 'a\n""\nb')]
)
def test_a_value_of_several_lines_is_not_taken_for_rows(read, delimiter, text):
    quoted = text.replace('"', '""')
    reading = read("a.csv", f'id{delimiter}text\n1{delimiter}"{quoted}"\n')
    assert (reading.records, reading.notes) == ([{"id": "1", "text": text}], [])


def test_rows_that_each_leave_a_quote_open_take_linear_work(read, monkeypatch):
    fed, reader = [], csv.reader

    def counting(lines, **dialect):
        return reader((fed.append(line) or line for line in lines), **dialect)

    monkeypatch.setattr(csv, "reader", counting)
    reading = read("a.csv", "a,b,c\n" + '1,pipe 5","abc\n' * 2000 + "2,b,c\n", delimiter=",")
    assert (list(reading.failures), reading.lines) == (list(range(2, 2002)), [2002])
    assert len(fed) < 4 * 2000


@pytest.mark.parametrize(
    "cell, text",
    [
        (r'"she said \"fine\", then left"', 'she said "fine", then left'),
        ('"12\\"\nwide\\"\n"', '12"\nwide"\n'),
        (r'"ends in \\"', "ends in \\"),
        (r"C:\new\data", r"C:\new\data"),
        (r"a\, b", "a, b"),
    ],
)
def test_an_escape_character(read, cell, text):
    records = read("a.csv", f"id,text\nr1,{cell}\nr2,black\n", escape="\\").records
    assert records == [{"id": "r1", "text": text}, TEAS[1]]


def test_backslashes_before_quotes_point_to_the_setting(read):
    assert "input.escape" in read("a.csv", 'id,text\nr1,"a \\"b\\" c"\n').failures[2]


@pytest.mark.parametrize("line", ["sep=~\r\n", '\ufeff"sep=~"\n', "SEP=~\n"])
def test_a_sep_line_names_the_separator(read, line):
    assert read("a.csv", line + "id~text\nr1~green\nr2~black\n").records == TEAS
    assert read("a.csv", line + "r1~green\nr2~black\n", columns=["id", "text"]).records == TEAS


@pytest.mark.parametrize(
    "title",
    [
        "# source: shop, export v2\n",
        "# source: shop, export v2\n# by Jo, in March\n",
        "Teas, by colour, March\n",
        "Teas\nExported,2024-01-31,12:00\n",
    ],
)
def test_a_title_may_hold_the_separator(read, title):
    reading = read("a.csv", title + "id,text\nr1,green\nr2,black\n")
    assert reading.records == TEAS
    assert "input.header_line" in reading.notes[0]


def test_a_title_as_wide_as_the_table_is_doubted(read):
    reading = read("a.csv", "Our teas, March\nid,text\nr1,green\n")
    assert "input.header_line = 2" in reading.notes[0]


@pytest.mark.parametrize("header", ["# id,text", "#, text", "# id,full text", "id, text"])
def test_an_unusual_header_is_no_title(read, header):
    reading = read("a.csv", header + "\nr1,green\nr2,black\n")
    assert (reading.lines, reading.notes) == ([2, 3], [])


@pytest.mark.parametrize(
    "first, second",
    [
        ("\ufeffid,text\n", "\ufeffid,text\nr2,black\n"),
        ('\ufeff"id","text"\n', '\ufeff"id","text"\nr2,black\n'),
        ("sep=,\nid,text\n", "sep=,\nid,text\nr2,black\n"),
        ("Teas\nid,text\n", "Teas\nid,text\nr2,black\n"),
        ("Teas,\nid,text\n", "Teas,\nid,text\nr2,black\n"),
        ("id,text\n", "text,id\nblack,r2\n"),
    ],
)
def test_exports_may_be_joined(read, first, second):
    reading = read("a.csv", first + "r1,green\n" + second)
    assert (reading.records, reading.failures) == (TEAS, {})


def test_joined_exports_of_other_columns_are_refused(read):
    with pytest.raises(InputError, match=r"line 3 .* other columns"):
        read("a.csv", "\ufeffid,text\nr1,green\n\ufeffid,price\nr2,5\n")


def test_joined_text_files_lose_their_marks(read):
    assert read("a.txt", "\ufeffa\n\ufeffb\n").records == [{"text": "a"}, {"text": "b"}]


def test_a_header_as_numpy_writes_it_stays_the_header(read):
    assert read("a.csv", "# id, full text\nr1,a\n").records == [{"# id": "r1", "full text": "a"}]
