"""A document's text, and the parts of it that a reader would read."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.records.texts import has_nothing

_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\n(.*?\n)??(\1|\.\.\.)[ \t]*(\n|\Z)", re.S)
_MOST_FRONT_MATTER = 2**16
_KEY = re.compile(r"""["']?[\w$][\w -]{0,40}["']?[ \t]*(:(\s|$)|=)""")
_DATA = re.compile(r"data:[\w/+.;=-]{0,100};base64,[\w+/=%]+(?:\r?\n[\w+/=]{40,})*", re.A)
# The Markdown or HTML around pasted data: a picture, a link's definition, or a tag.
_WRAPPERS = [
    (re.compile(opening + r"\Z"), re.compile(closing))
    for opening, closing in [
        (r"!?\[[^\[\]]*\]\(\s*<?", r"[^()\n]{0,300}\)"),
        (r"\[[^\[\]\n]*\]:\s*<?", r">?"),
        (r"<\w+\s[^<>]*", r"[^<>]{0,300}>"),
    ]
]
_WRAPPER_CHARACTERS = 400


class Section(NamedTuple):
    """No passage crosses from one section into the next."""

    start: int
    end: int
    page: int | None = None


class Readable(NamedTuple):
    text: str
    sections: list[Section]

    @property
    def whole(self) -> str:
        """All that is to be read, with plain line ends."""
        return "\n\n".join(plain_lines(self.text[each.start : each.end]) for each in self.sections)


def plain_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def of_text(text: str, is_markdown: bool = False) -> Readable:
    """Without front matter, and without pictures that were pasted in as base64."""
    start, sections = _front_matter_end(text) if is_markdown else 0, []
    for skip_from, skip_to in (*_pasted_data(text, start), (len(text), len(text))):
        if not has_nothing(text[start:skip_from]):
            sections.append(Section(start, skip_from))
        start = skip_to
    return Readable(text, sections)


def of_pages(pages: list[str]) -> Readable:
    """The text is that of the pages, with blank lines between them."""
    start, sections = 0, []
    for number, page in enumerate(pages, 1):
        if not has_nothing(page):
            sections.append(Section(start, start + len(page), number))
        start += len(page) + 2
    return Readable("\n\n".join(pages), sections)


def _front_matter_end(text: str) -> int:
    """Prose between two horizontal rules is no front matter."""
    start = (
        text[:_MOST_FRONT_MATTER].replace("\r\n", " \n").replace("\r", "\n")
    )  # As long as it was.
    if not (found := _FRONT_MATTER.match(start)):
        return 0
    lines = [x for x in (found[2] or "").splitlines() if x.strip() and not x.startswith("#")]
    has_keys = not lines or _KEY.match(lines[0]) or lines[0].startswith("[")
    is_data = has_keys and all(_KEY.match(line) or line[0] in " \t-[]" for line in lines)
    return found.end() if is_data and (lines or not (found[2] or "").strip()) else 0


def _pasted_data(text: str, earliest: int) -> Iterator[tuple[int, int]]:
    while data := _DATA.search(text, earliest):
        start, end = data.span()
        for opening, closing in _WRAPPERS:
            before = opening.search(text, max(earliest, start - _WRAPPER_CHARACTERS), start)
            if before and (after := closing.match(text, end)):
                start, end = before.start(), after.end()
                break
        yield start, end
        earliest = end
