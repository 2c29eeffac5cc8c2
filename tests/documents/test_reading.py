"""What the text jobs make of each kind of file, and of a record's fields."""

import base64
import io
import random
import sys
import zipfile
from pathlib import Path

import pytest

from pipeline.core.errors import BadRecord
from pipeline.documents.readable import of_text
from pipeline.documents.reading import read_document
from pipeline.jobs.classify import Classify
from pipeline.jobs.embed import Embed
from pipeline.records.files import FileRecord
from tests.documents.making import pdf, word
from tests.jobs import tiny

NOISE = base64.b64encode(random.Random(0).randbytes(3000)).decode()
PICTURE = f"data:image/png;base64,{NOISE}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny.save_model(folder := tmp_path_factory.mktemp("model"), labels=2)
    return str(folder)


@pytest.fixture
def file(tmp_path):
    def record_of(name, content, encoding="utf-8"):
        data = content if isinstance(content, bytes) else content.encode()
        (path := tmp_path / name).write_bytes(data)
        record = FileRecord(_id=name, path=str(path), size=len(data))
        record.encoding, record.most_bytes = encoding, 2**21
        return record

    return record_of


def read(record):
    return read_document(record, Path(record["path"])).whole


def parts(job, record):
    return [item["fields"] for item in job.preprocess(record)]


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.md", "---\ntitle: x\ntags:\n- a\n---\nTea.", "Tea."),
        ("a.md", "---\rtitle: x\r---\rTea.", "Tea."),
        ("a.MD", "+++\r\ndraft = true\r\n+++\r\nTea.", "Tea."),
        ("a.md", "---\nThe water boils.\n---\nTea.", "---\nThe water boils.\n---\nTea."),
        ("a.txt", "---\ntitle: x\n---\nTea.", "---\ntitle: x\n---\nTea."),
        ("a.md", f"One.![a]({PICTURE})Two.", "One.\n\nTwo."),
        ("a.md", f'One.<img alt="a" src="{PICTURE}" />Two.\n[b]: <{PICTURE}>', "One.\n\nTwo.\n"),
        ("a.txt", "ID3 is an algorithm.", "ID3 is an algorithm."),
        ("a.md", " \n\u200b\n", ""),
        ("a.pdf", b"", ""),
        ("~$a.docx", b"\x05owner\0\0", ""),
        ("a.txt", "Grüße.\r\nTea.".encode("utf-16"), "Grüße.\nTea."),
        ("a.txt", "\ufeffGrüße.".encode("utf-16-be"), "Grüße."),
        ("a.txt", "Grüße.".encode("utf-8-sig"), "Grüße."),
        ("a.html", '<meta charset="windows-1252"><p>Grüße'.encode("cp1252"), "Grüße"),
        (
            "a.HTM",
            "<title>Locks</title><style>p {}</style><nav>Home</nav><script>var a</script>"
            f"<p>Oil\n <b>th</b>em &amp;<br>wait.<img src='{PICTURE}'><p hidden>No</p><svg>x</svg>"
            "<table><tr><td>a. b<td>c<tr><td>d<td>e</table><pre>f\ng</pre><!-- h -->",
            "Locks\n\nOil them &\nwait.\n\na. b | c\n\nd | e\n\nf\ng",
        ),
        ("a.html", "<p>a&#xFFFD;<p style='display: none'>b", "a\ufffd"),
        ("a.html", "<b>" * 5000 + "Deep.", "Deep."),
        ("no ending", pdf("One\ntwo.", None, "Three."), "One\ntwo.\n\nThree."),
        (
            "a.docx",
            word("One.", "Two <b>.", rows=["ab", "cd"]),
            "One.\n\nTwo <b>.\n\na | b\n\nc | d",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 10 else "",
)
def test_a_file_is_read_as_a_reader_would(file, name, content, text):
    assert read(file(name, content)) == text


def zipped(**members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content, zipfile.ZIP_STORED if name == "mimetype" else None)
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("scan.pdf", pdf(None), "no text, as a scan"),
        ("secret.pdf", pdf("Tea.", password="x"), "encrypted"),
        ("cut.pdf", pdf("Tea.")[:300], "damaged"),
        ("login.pdf", "<html>Log in", "no PDF"),
        ("large.pdf", b"%PDF-" + bytes(2**21), "larger than limits.record_bytes"),
        ("bomb.docx", zipped(text=" " * 2**22), "Unpacked, the file is larger"),
        ("cut.docx", word("Tea.")[:3000], "damaged"),
        ("other.docx", zipped(text="Tea."), "no .docx"),
        ("secret.docx", b"\xd0\xcf\x11\xe0" + bytes(99), "encrypted Office file"),
        ("a.doc", r"{\rtf1 Tea.}", "RTF"),
        ("a.odt", zipped(mimetype="application/vnd.oasis.opendocument.text"), "OpenDocument"),
        ("a.pptx", zipped(text=""), "PowerPoint"),
        ("a.gdoc", "{}", "link to Google Drive"),
        ("a.md", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.png", b"\x89PNG\r\n", "embed-images"),
        ("a.txt", "Grüße".encode("cp1252"), "input.encoding"),
        ("a.html", "<p>Grüße".encode("cp1252"), "input.encoding"),
    ],
    ids=lambda each: each if isinstance(each, str) and "." in each[-6:-2] else "",
)
def test_what_cannot_be_read_is_named(file, name, content, words):
    with pytest.raises(BadRecord, match=words):
        read(file(name, content))


def test_without_the_extra_the_message_names_it(file, monkeypatch):
    monkeypatch.delitem(sys.modules, "pipeline.documents.pdf", raising=False)
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(BadRecord, match=r"\[documents\]"):
        read(file("a.pdf", pdf("Tea.")))


def test_text_that_only_looks_like_pasted_data_is_quickly_left_whole():
    text = "data:;base64 ![" * 50_000
    assert of_text(text, is_markdown=True).whole == text


def test_a_pdfs_passages_have_their_pages(file, model):
    job = Embed(model=model, passage_tokens=20, keep=[])
    assert parts(job, file("a.pdf", pdf("tea.", None, "the kettle."))) == [
        {"text": "tea.", "start": 0, "end": 4, "page": 1},
        {"text": "the kettle.", "start": 8, "end": 19, "page": 3},
    ]


@pytest.mark.parametrize("overlap", [0, 3])
def test_line_ends_change_the_offsets_and_nothing_else(file, model, overlap):
    job = Embed(model=model, passage_tokens=20, passage_overlap=overlap)
    text = "---\na: b\n---\n" + "\n".join(tiny.texts(60, 8)) + f"![]({PICTURE})\n\ntea\n"
    plain = list(job.preprocess(file("a.md", text)))
    windows = list(job.preprocess(file("b.md", text := text.replace("\n", "\r\n"))))
    assert len(plain) > 9 and [x["tokens"] for x in windows] == [x["tokens"] for x in plain]
    assert all(
        x["fields"]["text"] == text[x["fields"]["start"] : x["fields"]["end"]] for x in windows
    )


@pytest.mark.parametrize("name", ["a.md", "a.html", "a.docx"])
def test_a_passage_ends_at_a_rows_end(file, model, name):
    rows = [(f"tea {n}", "the kettle. the water", "x") for n in range(20)]
    content = {
        "a.md": "".join(f"| {' | '.join(row)} |\n" for row in rows),
        "a.html": "<table>" + "".join(f"<tr><td>{'<td>'.join(row)}" for row in rows),
        "a.docx": word(rows=rows),
    }[name]
    found = parts(Embed(model=model, passage_tokens=50), file(name, content))
    assert len(found) > 3 and all(each["text"].rstrip(" |").endswith("x") for each in found)


def test_a_blank_file_is_dropped_by_every_text_job(file, model):
    blank, full = file("a.md", "---\na: b\n---\n"), file("b.md", "tea")
    for job in Embed(model=model), Classify(model=model):
        assert [each is None for each in job.preprocess_batch([blank, full])] == [True, False]
    assert parts(Embed(model=model, passage_tokens=20), blank) == []


@pytest.mark.parametrize(
    ("names", "record", "text"),
    [
        ("title,body", {"title": "a", "body": "b"}, "a\n\nb"),
        ("title, body", {"title": None, "body": "b"}, "b"),
        ("title,body", {"title,body": "c", "title": "a"}, "c"),
        ("tags", {"tags": ["a", " ", ["b"]]}, "a\n\nb"),
        (
            "title,posts.body",
            {"title": "a", "posts": [{"body": "b"}, {}, {"body": "c"}]},
            "a\n\nb\n\nc",
        ),
        ("posts.1.body", {"posts": [{"body": "b"}, {"body": "c"}]}, "c"),
    ],
)
def test_several_texts_are_joined_by_blank_lines(model, names, record, text):
    [part] = parts(Embed(model=model, text=names, passage_tokens=20), record)
    assert (
        part["text"] == text and "body" not in part and {"body": "c"} not in part.get("posts", [])
    )
    assert Classify(model=model, text=names).__built_in__.text_of(record) == text


def test_a_value_that_is_no_text_is_named(model):
    job = Embed(model=model, text="title,year")
    for record, words in ({"title": "a", "year": 7}, "holds 7"), ({"x": 1}, "no field"):
        with pytest.raises(BadRecord, match=words):
            job.preprocess(record)


def test_context_is_read_before_each_passage_and_is_not_stored_in_it(model):
    job, plain = Embed(model=model, context="title", passage_tokens=20), Embed(model=model)
    for title, seen in ("kettle", "kettle"), ("tea " * 99, "tea " * 9):
        items = list(job.preprocess({"title": title, "text": "the water boils. " * 20}))
        assert len(items) > 3 and all(job.length(item) <= 20 for item in items)
        for item in items:
            assert item["fields"]["text"].startswith("the water")
            read = {"text": f"{seen}\n\n{item['fields']['text']}"}
            assert item["tokens"] == plain.preprocess(read)["tokens"]


def test_only_texts_that_were_really_cut_are_counted(model):
    job = Embed(model=model)
    job.preprocess_batch([{"text": x} for x in ("tea " * 158, "tea " * 159, "tea." * 90, "tea")])
    assert job.__built_in__.take_counts() == {"texts": 4, "cut texts": 2}
