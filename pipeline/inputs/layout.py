"""Finds a table's separator and its header from the start of the file."""

import io
import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from pipeline.core.errors import InputError
from pipeline.core.settings import InputSettings
from pipeline.inputs.rows import Dialect, Rows

NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")
_DELIMITERS = ",;\t|"
_EXCEL_SEPARATOR = re.compile(r'(?i)"?sep=([^"\r\n])"?[,;\t ]*[\r\n]')
_REMARK = re.compile(r"^#|:|\b\d")  # A comment, a label or a date.
_SEVERAL_WORDS = re.compile(r"\w[:.]? +\w")

_Row = tuple[int, list[str]]


class Layout(NamedTuple):
    fit: float  # The share of rows as wide as the header.
    untitled: bool
    dialect: Dialect
    header_line: int
    doubt: str = ""  # A warning for the user.

    @property
    def score(self) -> tuple[float, bool]:
        return self.fit, self.untitled


def choose_layout(head: str, tabs: bool, settings: InputSettings) -> Layout:
    declared = _EXCEL_SEPARATOR.match(head)
    given = settings.delimiter or (declared[1] if declared else None)
    quote = '"' if settings.quote is None else settings.quote
    escape = None if settings.escape == quote else settings.escape
    usual = Dialect(given or ("\t" if tabs else ","), quote, escape)
    start = settings.header_line or (2 if declared else 1)
    dialects = (usual._replace(delimiter=each) for each in given or _DELIMITERS)
    candidates = (_layout(head, each, start, settings) for each in dialects)
    layouts = sorted(filter(None, candidates), key=lambda layout: layout.score, reverse=True)
    if not layouts:  # One column.
        return Layout(1, True, usual, start)
    best = [layout for layout in layouts if layout.score == layouts[0].score]
    if tabs:
        best = [layout for layout in layouts if layout.dialect.delimiter == "\t"] or best
    if len(best) > 1:
        raise InputError(
            f"its columns could be separated by {best[0].dialect.delimiter!r} or by "
            f"{best[1].dialect.delimiter!r}. Set input.delimiter to the right one."
        )
    return best[0]


def _layout(head: str, dialect: Dialect, start: int, settings: InputSettings) -> Layout | None:
    lines = io.StringIO(head, newline="").readlines()[start - 1 :][:400]
    spaced = _is_spaced(lines, dialect.delimiter, 2)
    rows = _parsed(lines, dialect._replace(spaced=spaced), start)
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda each: (widths[each], each), default=0)
    titles, doubt = 0, ""
    is_told = settings.header_line or settings.columns
    if width > 1 and not is_told:
        while titles + 1 < len(rows) and _is_title(rows[titles], rows[titles + 1], width):
            titles += 1
        as_written = [row for row in _parsed(lines, dialect, start) if row[0] >= rows[titles][0]]
        header_line, doubt = _below_long_titles(as_written, width)
        if header_line:
            titles = sum(line < header_line for line, _ in rows)
            spaced = spaced and _is_spaced(lines[header_line - start :], dialect.delimiter, 1)
    header = rows[titles][1] if titles < len(rows) else []
    columns = len(settings.columns or header)
    if columns < 2:
        return None
    below = [cells for _, cells in rows[titles:]]
    fitting = sum(len(cells) >= columns and not any(cells[columns:]) for cells in below)
    return Layout(
        round(fitting / max(1, len(below)), 1),
        not titles,
        dialect._replace(spaced=spaced),
        rows[titles][0] if titles else start,
        "" if is_told else doubt or _second_header(rows[titles + 1 :]),
    )


def _parsed(lines: list[str], dialect: Dialect, start: int) -> list[_Row]:
    rows = Rows(lines, dialect, sum(map(len, lines)), start)
    return [(line, cells if isinstance(cells, list) else []) for line, cells in rows]


def _is_spaced(lines: list[str], delimiter: str, count: int) -> bool:
    """Whether a space follows every separator of the first lines."""
    first = [line.rstrip() for line in lines if line.strip()][:count]
    tight = re.compile(rf'{re.escape(delimiter)}[^ "{re.escape(delimiter)}]')
    unquoted = [re.sub(r'"[^"]*"', '""', line) for line in first]
    return bool(first) and all(
        f"{delimiter} " in line and not tight.search(line) for line in unquoted
    )


def _second_header(rows: list[_Row]) -> str:
    """A warning if the first row has words or units above a column of numbers, and otherwise ""."""
    for first, *rest in zip(*(cells for _, cells in rows[:20] if cells), strict=False):
        is_label = first.strip() and not re.search(r"\d", first)
        if is_label and len(rest) > 2 and all(map(NUMBER.fullmatch, rest)):
            return (
                f"line {rows[0][0]} has {first[:20]!r} above a column of numbers. If that line is "
                f"not a record, set input.columns, and input.header_line = {rows[0][0]}."
            )
    return ""


def _is_title(row: _Row, following: _Row, width: int) -> bool:
    line, cells = row
    filled = sum(map(bool, cells))
    set_apart = following[0] > line + 1 and not any("\n" in cell for cell in cells)
    return bool(cells) and (not any(cells[1:]) or (filled < width - 1 and set_apart))


def _below_long_titles(rows: list[_Row], width: int) -> tuple[int | None, str]:
    """The header's line if titles that hold the separator are above it, or else any warning."""
    for (_, cells), (line, following) in pairwise(rows[:30]):
        if not cells:
            break
        text = ",".join(cells)
        is_prose = any(cell.startswith(" ") for cell in cells[1:])
        is_sentence = is_prose and bool(_SEVERAL_WORDS.search(text))
        if len(cells) < width or not any(cells[width - 1 :]) or any(cells[width:]):
            # The row has the wrong width for a header, but a header may just lack one name.
            is_title = is_prose or not any(cells[1:]) or bool(_REMARK.search(text))
        else:
            is_comment = text.startswith("#") and bool(_SEVERAL_WORDS.search(cells[0]))
            is_title = is_comment and all(cell.startswith(" ") for cell in cells[1:])
        if is_title and _could_be_header(following, width):
            return line, ""
        if not is_title:
            if is_sentence and cells is rows[0][1] and _could_be_header(following, width):
                return None, (
                    f"line {rows[0][0]} is taken to be the header, though it reads like a title. "
                    f"If it is one, set input.header_line = {line}."
                )
            break
    return None, ""


def _could_be_header(cells: list[str], width: int) -> bool:
    names = {cell for cell in cells if cell and not re.match(r"[ \d]|#.", cell)}
    return len(names) == len(cells) == width
