"""Reads a file of `--files`, whatever kind of document it is."""

import codecs
import re
from pathlib import Path

import webencodings

from pipeline.core.errors import BadRecord, install_hint
from pipeline.core.log import size
from pipeline.documents import formats
from pipeline.documents.readable import Readable, of_pages, of_text
from pipeline.records.files import FileRecord

_MARKDOWN = "md", "markdown", "mdx", "qmd", "rmd"
_PAGES = "html", "htm", "xhtml"
_ENCODING_ADVICE = "Leave it out of --files, or set input.encoding to the file's."


def read_document(record: FileRecord, file: Path) -> Readable:
    if record["size"] > record.most_bytes:
        raise BadRecord(f"The file is larger than limits.record_bytes, {size(record.most_bytes)}.")
    try:
        data = file.read_bytes()
    except OSError as error:
        raise BadRecord(f"Cannot read the file: {error.strerror}.") from None
    ending, start = file.suffix[1:].lower(), data[: formats.SIGNATURE_BYTES]
    if not data or (
        file.name.startswith("~$") and ending == "docx"
    ):  # Word's lock of an open file.
        return of_text("")
    is_pdf = start.startswith(b"%PDF-")
    if not is_pdf and (what := formats.by_ending(ending) or formats.by_content(start)):
        raise BadRecord(f"The file cannot be read as text. It is {what}")
    if formats.is_picture(start):
        raise BadRecord("The file is a picture. Use embed-images, or leave it out with --exclude.")
    try:
        if is_pdf or ending == "pdf":
            from pipeline.documents.pdf import pages_of

            return of_pages(pages_of(data, record.most_bytes))
        if ending == "docx":
            from pipeline.documents.word import text_of_word

            return of_text(text_of_word(data, record.most_bytes))
        if ending in _PAGES:
            return of_text(_text_of_page(data, record.encoding))
    except ModuleNotFoundError as error:
        raise BadRecord(f"Reading it needs {error.name}. {install_hint('documents')}") from None
    return of_text(_decoded(data, record.encoding), is_markdown=ending in _MARKDOWN)


def _text_of_page(data: bytes, encoding: str) -> str:
    from pipeline.documents.html import text_of_html

    text = text_of_html(data if encoding == "utf-8" else _decoded(data, encoding))
    # The parser puts that character in place of bytes that it cannot decode.
    if "\ufffd" in text and not re.search(rb"(?i)\xef\xbf\xbd|&#(xfffd|65533|0);", data):
        raise BadRecord(f"The page is not in the encoding that it names. {_ENCODING_ADVICE}")
    return text


def _decoded(data: bytes, encoding: str) -> str:
    """A byte-order mark names the file's encoding, and is no part of its text."""
    try:
        chosen = webencodings.Encoding(encoding, codecs.lookup(encoding))
        text: str = webencodings.decode(data, chosen, errors="strict")[0]
    except UnicodeError:
        raise BadRecord(f"The file is not text in {encoding}. {_ENCODING_ADVICE}") from None
    if "\0" in text:
        raise BadRecord(f"The file is not text in {encoding}: it has NUL bytes. {_ENCODING_ADVICE}")
    return text
