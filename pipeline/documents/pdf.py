"""The text of a PDF's pages. PDFium is not thread-safe, and `preprocess` has one thread."""

import contextlib

import pypdfium2

from pipeline.core.errors import BadRecord
from pipeline.core.log import size
from pipeline.documents.readable import plain_lines
from pipeline.records.texts import has_nothing

_ENCRYPTED = pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY
_MOST_PAGES = 20_000
# PDFium joins a word that a hyphen broke at a line's end, and marks the place with one of these.
_MARKS = dict.fromkeys(map(ord, "\x02\ufffe\0"))


def pages_of(data: bytes, most_characters: int) -> list[str]:
    pages, characters = [], 0
    try:
        with contextlib.closing(pypdfium2.PdfDocument(data)) as document:
            if len(document) > _MOST_PAGES:
                raise BadRecord(f"The PDF has over {_MOST_PAGES:,} pages. Split it.")
            for page in document:
                with contextlib.closing(page):
                    text = page.get_textpage().get_text_bounded()
                pages.append(plain_lines(text).translate(_MARKS))
                if (characters := characters + len(text)) > most_characters:
                    limit = size(most_characters)
                    raise BadRecord(f"The PDF's text is larger than limits.record_bytes, {limit}.")
    except pypdfium2.PdfiumError as error:
        if error.err_code in _ENCRYPTED:
            raise BadRecord("The PDF is encrypted. Save a copy without its password.") from None
        raise BadRecord(f"The PDF is damaged, or is no PDF: {error}") from None
    if all(map(has_nothing, pages)):
        raise BadRecord("The PDF has no text, as a scan has none. Run it through OCR first.")
    return pages
