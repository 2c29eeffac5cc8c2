"""A folder as people really keep one."""

import os
import unicodedata

import pytest

from pipeline.core.errors import BadRecord
from pipeline.core.settings import InputSettings
from pipeline.inputs import folders
from pipeline.jobs.images import decoding
from pipeline.protocol.orders import Walk
from tests.documents.making import pdf, word
from tests.jobs import tiny


def walked(root, pattern, **settings):
    order = Walk(str(root / "in"), InputSettings(files=pattern, **settings), "", "")
    folder = folders.Folder(order, str(root / "state"), root / "hashes", 2**20)
    return sorted(name for name, _ in folder.records()), folder


def test_no_file_is_passed_over_in_silence(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_SETTLED_NS", 0)
    apart = unicodedata.normalize("NFD", "Köln")
    names = "in/a.jpg", "in/B.JPG", "in/c.Jpg", "in/d.jpeg", "in/e.HEIC", f"in/{apart}/f.jpg"
    for name in *names, "drive/g.jpg", "outside.jpg", "in/x.txt":
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(name)
    for link, target in (
        ("in/nas", "drive"),
        ("in/up", "."),
        ("in/self", "in"),
        ("drive/back", "in"),
    ):
        (tmp_path / link).symlink_to(tmp_path / target)
    for pattern in "**/*.jpg", "**/*.{JPG,png}":
        found, folder = walked(tmp_path, pattern)
        assert found == ["B.JPG", f"{apart}/f.jpg", "a.jpg", "c.Jpg", "nas/g.jpg"]
        assert "1 .jpeg" in folder.passed_over and "1 .heic" in folder.passed_over
    assert walked(tmp_path, "Köln/*")[0] == [f"{apart}/f.jpg"]
    assert walked(tmp_path, "{a,b}.jpg")[0] == ["a.jpg"]
    found, folder = walked(tmp_path, "**/*.jpg", exclude=["Köln", "*.{heic,jpeg}"])
    assert len(found) == 4 and not folder.passed_over and not folder.gap

    os.rename(tmp_path / "drive", tmp_path / "unmounted")
    assert "nas leads nowhere" in walked(tmp_path, "**/*.jpg")[1].gap


def test_a_phones_photos_are_read_or_named(tmp_path, monkeypatch):
    import pillow_heif
    from PIL import Image

    pillow_heif.from_pillow(Image.new("RGB", (64, 32), "red")).save(photo := tmp_path / "a.jpg")
    assert decoding.decoded(photo).size == (64, 32)
    monkeypatch.setattr(decoding, "_readable", lambda: decoding._FORMATS)
    Image.new("RGB", (8, 8)).save(raw := tmp_path / "a.DNG", "TIFF")
    cases = {
        photo: "HEIC photo. To read those, pip install pillow-heif",
        raw: "raw photo",
        b"": "cloud drive",
        b"\0\0\0\x14ftypqt  ": "a video",
        b"\0\x05\x16\x07\0\2": "macOS",
    }
    for source, words in cases.items():
        with pytest.raises(BadRecord, match=words):
            decoding.decoded(source)


def test_a_mixed_folder_is_embedded_and_says_what_it_left(project):
    project.environment["PIPELINE_DEVICE__USE"] = "cpu"
    tiny.save_embedder(project.folder / "tiny")
    files = {"a.PDF": pdf("tea."), "b.docx": word("kettle."), "c.html": "<p>" + "tea " * 200}
    files |= {"blank.md": "\n", "scan.pdf": pdf(None), "d.markdown": "water"}
    for name, content in files.items():
        project.write(f"in/{name}", content)
    words = "sync", "--once", "in", "--files", "*.{md,html,pdf,docx}", "--job", "embed", "--json"
    words += "--option", "model=./tiny", "--option", "context=path,titel"
    run = project.cli(*words, status=1)
    assert run.counts == {"stored": 3, "dropped": 1, "failed": 1}
    assert "only the start of 1 long text" in run.stderr and "1 .markdown" in run.stderr
    assert "has the field 'titel'" in run.stderr and "'path'" not in run.stderr
    assert [(x["key"], "OCR" in x["error"]) for x in project.failures()] == [("scan.pdf", True)]

    # As an older release left them, with a page's syntax in its vector.
    project.db["_pipeline.catalog"].drop()
    project.db.embed.update_many({}, {"$unset": {"_pipeline.embed.src": ""}})
    project.db.embed.delete_many({"_id": {"$ne": "c.html"}})
    again = project.cli(*words, status=1)
    assert again.counts["stored"] == 3 and again.json["reused"] == 0
    assert "read web pages and PDFs as their syntax" in again.stderr

    project.cli("export", "--to", "out.csv", "--excel")
    assert (project.folder / "out.csv").read_bytes().startswith(b'\xef\xbb\xbf"_id"')
    assert "needs --to FILE.csv" in project.cli("export", "--excel", status=2).stderr
