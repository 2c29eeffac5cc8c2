"""Directories, standard input, and inputs through the real command."""

import gzip

import pytest

from pipeline.core.errors import InputError
from pipeline.inputs.sources import find_sources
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


def test_a_directory_of_only_directories_is_pointed_out(tmp_path, capsys):
    (tmp_path / "year=2024").mkdir()
    assert find_sources([tmp_path]) == []
    assert "holds only folders" in capsys.readouterr().err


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
