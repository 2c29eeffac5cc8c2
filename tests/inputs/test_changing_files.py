"""A file that changes while it is read gives the records of one version, or none."""

import gzip
import os

import pytest

from pipeline.core.errors import InputError
from pipeline.inputs import steady
from tests.inputs.reading import raw_records


def lines(version, count=20_000):
    return [f'{{"id": {number}, "version": "{version}"}}\n' for number in range(count)]


def read_across(file, change):
    records = raw_records(file)
    first = next(records)
    change()
    return [raw for _, raw in (first, *records)]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(lines("old")))
    return tmp_path / "a.jsonl"


@pytest.mark.parametrize(
    "new", [lines("new"), lines("new", 30_000), lines("old", 15_000), []], ids=len
)
def test_a_rewritten_or_truncated_file_is_refused(file, new):
    with pytest.raises(InputError, match=r"a\.jsonl: it was truncated or rewritten"):
        read_across(file, lambda: file.write_text("".join(new)))


def test_a_rewrite_that_keeps_the_size_and_the_time_is_refused(file):
    before = file.stat()

    def rewrite():
        file.write_text("".join(lines("new")))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    with pytest.raises(InputError, match="rewritten"):
        read_across(file, rewrite)


def test_a_rewritten_archive_is_not_called_damaged(file):
    file.write_bytes(gzip.compress("".join(lines("old", 50_000)).encode(), 0))
    with pytest.raises(InputError, match="rewritten"):
        read_across(file, lambda: file.write_bytes(b""))


def test_a_file_may_grow(file):
    def append():
        with file.open("a") as stream:
            stream.writelines(lines("new", 2))

    assert read_across(file, append) == lines("old") + lines("new", 2)


def test_another_file_may_take_its_place(file):
    (other := file.with_name("b")).write_text("".join(lines("new")))
    assert read_across(file, lambda: other.replace(file)) == lines("old")


def test_an_end_once_reached_stays_the_end(file):
    file.write_text("half a li")
    with steady.steady(str(file)) as stream:
        first = stream.readline()
        file.write_text("half a line\n")
        assert (first, stream.readline()) == (b"half a li", b"")
