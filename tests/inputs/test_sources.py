"""Directories, standard input, and inputs through the real command."""

import contextlib
import gzip

import bson
import pytest

from pipeline.core.errors import InputError
from pipeline.core.settings import InputSettings
from pipeline.inputs.files import read_records
from pipeline.inputs.sources import find_sources
from pipeline.state import spool
from pipeline.state.folder import StateFolder
from pipeline.state.ledger import Ledger, Request
from tests.inputs.reading import read_path

COPY = """
    class Copy(Job):
        collection = "results"
        key = "id"
"""


def test_a_directory_gives_its_files_in_name_order_without_hidden_and_temporary_ones(tmp_path):
    for name in "b.txt", "a.txt", ".a.txt", "c.txt.part", "c.TMP", "a.txt~", "~$a.txt", "_SUCCESS":
        (tmp_path / name).write_text(name)
    (tmp_path / "images").mkdir()
    assert read_path(tmp_path).records == [{"text": "a.txt"}, {"text": "b.txt"}]


def tree(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "_started_4711",
        "_committed_4711",
        "_committed_vacuum4711",
        "out_$folder$",
        "b.jsonl.filepart",
        "b.jsonl._COPYING_",
        "b.jsonl.download",
        "b.jsonl:Zone.Identifier",
        "Thumbs.db",
        "_temporary/0/b.jsonl",
        ".hive-staging=1/b.jsonl",
    ],
)
def test_markers_and_unfinished_files_are_passed_over_in_silence(tmp_path, caplog, name):
    tree(tmp_path, {"_a.jsonl": '{"id": 1}', name: '{"id": 2}'})
    assert read_path(tmp_path).records == [{"id": 1}]
    assert caplog.text == ""


def test_partitions_give_their_values_as_text_fields(tmp_path):
    files = {
        "z.jsonl": '{"id": 0}',
        "day=02/city=S%C3%A3o Paulo%2FSP/a.jsonl": '{"id": 1}',
        "day=02/city=__HIVE_DEFAULT_PARTITION__/a.csv": "id\nx\n",
        "day=3/a.jsonl": '{"id": 3, "day": 33}',
    }
    assert read_path(tree(tmp_path, files)).records == [
        {"id": 0},
        {"id": 1, "day": "02", "city": "São Paulo/SP"},
        {"id": "x", "day": "02", "city": None},
        {"id": 3, "day": 33},
    ]
    typed = read_path(tmp_path, types={"day": "int"}).records
    assert [record.get("day") for record in typed] == [None, 2, 2, 33]
    assert read_path(tmp_path / "day=02/city=S%C3%A3o Paulo%2FSP").records == [{"id": 1}]


def test_other_folders_are_named_in_a_warning(tmp_path, caplog):
    names = "a.jsonl", "old/a.jsonl", "day=1/extra/a.jsonl", "_delta_log/0.json"
    assert read_path(tree(tmp_path, dict.fromkeys(names, '{"id": 1}'))).records == [{"id": 1}]
    warning = caplog.text
    assert "_delta_log, day=1/extra, old" in warning
    assert "deleted rows" in warning


def test_a_dumps_folder_gives_only_its_documents(tmp_path):
    files = {"a.bson": bson.encode({"_id": 1}), "a.metadata.json": "{}", "prelude.json": "{}"}
    assert read_path(tree(tmp_path, files)).records == [{"_id": 1}]


def test_partition_values_survive_a_snapshot(tmp_path):
    tree(tmp_path, {f"in/lang={lang}/n=1/a.jsonl": '{"id": 1}' for lang in ("en", "fr")})
    expected = [{"id": 1, "lang": "en", "n": "1"}, {"id": 1, "lang": "fr", "n": "1"}]
    with contextlib.closing(Ledger(StateFolder(tmp_path / "state"))) as ledger:
        request = ledger.get(spool.submit(ledger, Request(find_sources([tmp_path / "in"])))).request
    readings = [
        read_records(source, InputSettings(), 1000, print)
        for source in spool.sources_of(ledger.state, request)
    ]
    assert [record for reading in readings for _, record in reading] == expected
    assert read_path(spool.snapshot_folder(ledger.state, request)).records == expected


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.csv: No such file"):
        find_sources([tmp_path / "gone.csv"])


def test_a_run_takes_a_mixed_directory_and_a_pipe_and_names_each_broken_line(project):
    project.job(COPY)
    project.write("in/a.CSV", "\ufeffExport\r\nid;text\r\n007;tea\r\nshort\r\n008;milk\r\n")
    project.write("in/b.json", '{"id": 9007199254740993}\n{"id": \n')
    run = project.cli("run", "in", "-", "--json", stdin=gzip.compress(b'[{"id": 1}]'), status=1)
    assert run.counts == {"stored": 4, "failed": 2}
    assert "a.CSV: the header is taken to be line 2" in run.stderr
    assert [each["_id"] for each in project.stored()] == [1, 9007199254740993, "007", "008"]
    places = {(each["file"].rpartition("/")[2], each["line"]) for each in project.failures()}
    assert places == {("a.CSV", 4), ("b.json", 2)}


def test_a_truncated_archive_stores_nothing(project):
    project.job(COPY)
    project.write("a.jsonl.gz", gzip.compress(project.records(20_000).read_bytes())[:-100])
    assert "cut short" in project.cli("run", "a.jsonl.gz", status=2).stderr
    assert project.stored() == []


def test_a_join_of_text_with_numbers_points_to_input_types_which_mends_it(project):
    project.job(
        COPY
        + """
        def lookup(self, db, items):
            return join(db.products, items, on="product_id", into="product")
        """
    )
    project.db.products.insert_one({"_id": 7})
    project.write("a.csv", "id,product_id\na,7\n")
    remedy = "input.types.product_id=int"
    assert remedy in project.cli("try", "a.csv").stderr
    assert remedy in project.cli("run", "a.csv").stderr
    assert remedy not in project.cli("run", "a.csv", "--set", remedy).stderr
    assert project.stored()[0]["product"] == {"_id": 7}
