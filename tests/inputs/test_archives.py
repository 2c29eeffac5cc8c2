"""Archives and dumps are read, and what holds no table is refused as what it is."""

import gzip
import io
import json
import pickle
import random
import tarfile
import zipfile

import bson
import pytest

from pipeline.core.errors import InputError
from tests.inputs.reading import COMPRESSORS
from tests.inputs.test_parquet import saved


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


PACKERS = {
    "a.zip": zipped,
    "nameless": zipped,
    "a.tar": tarred,
    "a.tgz": lambda files: gzip.compress(tarred(files)),
}
TWO = {"a.jsonl": b'{"id": 1}\n', "b.jsonl": b'{"id": 2}\n'}


@pytest.mark.parametrize("name", PACKERS)
def test_an_archive_gives_the_records_of_its_files(read, name):
    files = {
        "__MACOSX/out/._a.csv": b"\0\5\26\7",
        "out/README.md": b"# Teas",
        "out/_SUCCESS": b"",
        "out/a.csv": b"id,text\nr1,green\nshort\n",
        "out/b.jsonl.gz": gzip.compress(b'{"id": 2}'),
        "out/lang=en/c.parquet": saved({"id": [3]}),
    }
    reading = read(name, PACKERS[name](files))
    assert reading.records == [{"id": "r1", "text": "green"}, {"id": 2}, {"id": 3, "lang": "en"}]
    assert reading.failures[3].startswith("out/a.csv: ")
    assert ["README.md" in note for note in reading.notes] == [True]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.zip", zipped(TWO)[:-30]),
        ("a.zip", zipped(TWO) * 2),
        *[("a.tar", tarred(TWO)[:length]) for length in (515, 1024, 1100, 2048)],
        ("a.tar", tarred(TWO).replace(b"b.jsonl", b"c.jsonl")),
        ("a.tar", tarred(TWO) * 2),
        ("a.tgz", gzip.compress(tarred(TWO))[:-4]),
        ("a.bson", bson.encode({"_id": 1}) + bson.encode({"_id": 2})[:-1]),
    ],
    ids=lambda value: len(value),
)
def test_a_cut_or_damaged_archive_is_refused(read, name, content):
    with pytest.raises(InputError, match=r"cut short|damaged|joined"):
        read(name, content)


def test_pzstds_frames_are_read(read):
    frame = COMPRESSORS[".zst"](b'{"id": 1}\n')
    skippable = b"\x50\x2a\x4d\x18\4\0\0\0" + len(frame).to_bytes(4, "little")
    assert read("a.jsonl.zst", (skippable + frame) * 2).records == [{"id": 1}] * 2


def test_a_dump_gives_its_documents(read):
    like_gzip = {"t": "x" * (0x8B1F - 13)}
    documents = [like_gzip, {"_id": bson.ObjectId(), "at": bson.DatetimeMS(2**60)}]
    content = b"".join(map(bson.encode, documents))
    assert content.startswith(b"\x1f\x8b")
    assert read("a.bson", content).records == documents
    assert read("a.bson.gz", gzip.compress(content), limit=100).lines == [2]


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12345\n"
HITS = [{"_id": "a"}, {"_id": "b"}]


@pytest.mark.parametrize(
    "name, content, what",
    [
        *[(f"a.{end}", LFS, "LFS") for end in ("csv", "txt", "parquet", "jsonl.gz", "bson")],
        ("a.csv", "\n<!DOCTYPE html>\n<html>\n", "web page"),
        ("a.json", '<?xml version="1.0"?>\n<Error/>', "XML"),
        ("a.csv", '{"error": "gone", "code": 404}', "json"),
        ("a.csv", zipped({"[Content_Types].xml": ""}), "spreadsheet"),
        ("a.db", b"SQLite format 3\0\x10\0\1\1\0", "SQLite"),
        ("a.csv", b"ARROW1\0\0\xff\xff", "Arrow"),
        ("a.pkl", pickle.dumps(HITS), "pickle"),
        ("a.csv", random.Random(1).randbytes(2000), "binary"),
        ("a.json", '{ "_id" : ObjectId("65b9f0c2a1b2c3d4e5f60710") }\n' * 2, "shell"),
        ("a.json", "[\n  { _id: 1, text: 'tea' }\n]\n", "shell"),
        ("a.json", json.dumps({"took": 3, "hits": {"hits": HITS}}), r"'hits\.hits'"),
        ("a.json", json.dumps({"data": {"shop": {"edges": HITS}}}), r"'data\.shop\.edges'"),
        ("a.json", json.dumps({"n": 2, "data": {"a": {}, "b": {}}}), "'data'"),
        ("a.json", '{"id": {"0": 7, "1": 8}, "t": {"0": "a", "1": "b"}}', "2 columns"),
        ("a.json", '{"columns": ["id"], "index": [0, 1], "data": [[7], [8]]}', "2 rows"),
    ],
    ids=lambda value: ascii(value[:4] if isinstance(value, bytes) else value)[:20],
)
def test_what_holds_no_table_is_refused_as_what_it_is(read, name, content, what):
    with pytest.raises(InputError, match=what) as refusal:
        read(name, content)
    assert "utf-16" not in str(refusal.value).lower()


@pytest.mark.parametrize(
    "record", [{"id": 1, "user": {"orders": HITS}}, {"code": 'ObjectId("a"), { _id: 1 }'}]
)
def test_one_true_record_is_not_refused(read, record):
    assert read("a.json", json.dumps(record, indent=1)).records == [record]
