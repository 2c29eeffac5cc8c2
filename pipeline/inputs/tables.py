"""CSV and TSV. Every value stays text unless `input.types` says otherwise."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from pipeline.core.errors import InputError, suggestion
from pipeline.core.settings import InputSettings
from pipeline.inputs.records import (
    UNDECODABLE,
    Broken,
    Numbered,
    bounded_lines,
    is_undecodable,
    too_large,
)

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")

_TOTALS = {"total", "totals", "grand total"}

_Row = tuple[int, list[str] | Broken]


class _Layout(NamedTuple):
    fit: float  # The share of rows as wide as the header.
    untitled: bool
    delimiter: str
    header_line: int
    spaced: bool = False  # A space follows each separator, as in a table typed by hand.
    doubt: str = ""


def read_table(
    stream: TextIO,
    head: str,
    tabs: bool,
    settings: InputSettings,
    limit: int,
    note: Callable[[str], None],
) -> Iterator[Numbered]:
    csv.field_size_limit(2**31 - 1)
    layout = _choose_layout(head, tabs, settings)
    lines = bounded_lines(stream, limit)
    first_line = layout.header_line
    for _ in range(first_line - 1):
        next(lines, None)
    rows = _rows(lines, layout.delimiter, settings.quote, limit, first_line, layout.spaced)
    if not layout.untitled:
        note(f"the header is taken to be line {first_line}; input.header_line overrides that.")
    if layout.doubt:
        note(layout.doubt)
    header = next(rows, None) if settings.header_line or not settings.columns else None
    if header is None and not settings.columns:
        return
    names = settings.columns or _names(header, chosen=bool(settings.header_line))
    for name in settings.types:
        if name not in names:
            raise InputError(f"input.types names {name!r}, not a column. {suggestion(name, names)}")
    header_cells = header[1] if header and len(names) > 1 else None
    line, cells = 0, None
    for line, cells in rows:
        if isinstance(cells, Broken):
            yield line, cells
        elif cells == header_cells:
            note(f"line {line} repeats the header, and is passed over.")
        elif len(cells) < len(names) or any(cells[len(names) :]):
            yield (
                line,
                Broken(
                    f"The row has {len(cells)} fields, and the header has {len(names)}. "
                    f"Quote values that hold {layout.delimiter!r}, or set input.delimiter or "
                    "input.header_line."
                ),
            )
        else:
            yield line, dict(zip(names, cells, strict=False))
    if isinstance(cells, list) and cells[0].strip(" :").lower() in _TOTALS:
        note(f"line {line} looks like a row of totals, but is read as a record.")


def _rows(
    lines: Iterable[str | Broken], delimiter: str, quote: str, limit: int, line: int, spaced: bool
) -> Iterator[_Row]:
    """The rows that are not blank. After a broken one, reading resumes on its second line."""
    source = iter(lines)
    again: deque[str | Broken] = deque()
    taken: list[str | Broken] = []

    def feed() -> Iterator[str]:
        held = 0
        while text := again.popleft() if again else next(source, None):
            held = held if taken else 0
            taken.append(text)
            if isinstance(text, Broken) or (held := held + len(text)) > limit + 2:
                if len(taken) > 1:
                    raise InputError(f"line {line}: {too_large(limit)} Is a quote left open?")
                raise csv.Error(too_large(limit))
            yield text

    quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    while True:
        reader = csv.reader(
            feed(),
            delimiter=delimiter,
            quotechar=quote or None,
            quoting=quoting,
            skipinitialspace=spaced,
            strict=True,
        )
        try:
            for cells in reader:
                joined = "".join(cells)
                if joined and not joined.isspace():
                    yield line, Broken(UNDECODABLE) if is_undecodable(joined) else cells
                line += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            hint = "If quotes are plain text in this file, use --set input.quote="
            broken = Broken(f"The row's quotes do not match ({error}). {hint}")
            yield line, taken[0] if isinstance(taken[0], Broken) else broken
            again.extendleft(reversed(taken[1:]))
            taken.clear()
            line += 1


def _choose_layout(head: str, tabs: bool, settings: InputSettings) -> _Layout:
    usual = "\t" if tabs else ","
    candidates = (_layout(head, each, settings) for each in settings.delimiter or _DELIMITERS)
    layouts = sorted(filter(None, candidates), reverse=True)
    if not layouts:  # One column.
        return _Layout(1, True, settings.delimiter or usual, settings.header_line or 1)
    best = [layout for layout in layouts if layout[:2] == layouts[0][:2]]
    if tabs:
        best = [layout for layout in layouts if layout.delimiter == usual] or best
    if len(best) > 1:
        raise InputError(
            f"its columns could be separated by {best[0].delimiter!r} or by "
            f"{best[1].delimiter!r}. Set input.delimiter to the right one."
        )
    return best[0]


def _layout(head: str, delimiter: str, settings: InputSettings) -> _Layout | None:
    start = settings.header_line or 1
    lines = io.StringIO(head, newline="").readlines()[start - 1 :]
    spaced = _is_spaced(lines[:400], delimiter)
    parsed = _rows(lines[:400], delimiter, settings.quote, len(head), start, spaced)
    rows = [(line, cells if isinstance(cells, list) else []) for line, cells in parsed]
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda each: (widths[each], each), default=0)
    titles = 0
    if width > 1 and not settings.header_line and not settings.columns:
        while titles + 1 < len(rows) and _is_title(rows[titles], rows[titles + 1], width):
            titles += 1
    columns = len(settings.columns or (rows[titles][1] if rows else ()))
    if columns < 2:
        return None
    below = [cells for _, cells in rows[titles:]]
    fit = sum(len(cells) >= columns and not any(cells[columns:]) for cells in below) / len(below)
    header_line = rows[titles][0] if titles else start
    doubt = "" if settings.columns or settings.header_line else _second_header(rows[titles + 1 :])
    return _Layout(round(fit, 1), not titles, delimiter, header_line, spaced, doubt)


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    """Whether a space follows every separator of the header, and of the first row too."""
    first = [line.rstrip() for line in lines if line.strip()][:2]
    tight = re.compile(rf'{re.escape(delimiter)}[^ "{re.escape(delimiter)}]')
    unquoted = [re.sub(r'"[^"]*"', '""', line) for line in first]
    return bool(first) and all(
        f"{delimiter} " in line and not tight.search(line) for line in unquoted
    )


def _second_header(rows: list[tuple[int, list[str]]]) -> str:
    """A doubt about a first row that has words or units above a column of numbers."""
    for first, *rest in zip(*(cells for _, cells in rows[:20] if cells), strict=False):
        is_label = first.strip() and not re.search(r"\d", first)
        if is_label and len(rest) > 2 and all(map(_NUMBER.fullmatch, rest)):
            return (
                f"line {rows[0][0]} has {first[:20]!r} above a column of numbers. If that line is "
                f"not a record, set input.columns, and input.header_line = {rows[0][0]}."
            )
    return ""


def _is_title(row: tuple[int, list[str]], following: tuple[int, list[str]], width: int) -> bool:
    line, cells = row
    filled = sum(map(bool, cells))
    set_apart = following[0] > line + 1 and not any("\n" in cell for cell in cells)
    return bool(cells) and (not any(cells[1:]) or (filled < width - 1 and set_apart))


def _names(header: _Row | None, chosen: bool) -> list[str]:
    assert header is not None
    line, cells = header
    if isinstance(cells, Broken):
        raise InputError(f"line {line}, the header: {cells.error}")
    while not cells[-1].strip():
        cells = cells[:-1]
    is_prose = line > 1 and any(cell.startswith(" ") for cell in cells)
    if not chosen and (is_prose or any(_NUMBER.fullmatch(cell) for cell in cells)):
        raise InputError(
            f"line {line} looks like data, not like a header: {repr(cells)[:80]}. Name the columns "
            "with input.columns, or give the header's line as input.header_line (and the "
            "separator as input.delimiter)."
        )
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(cells, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"the header names {repeated[0]!r} twice. Rename one, or give all the names as "
            f"input.columns, with input.header_line = {line}."
        )
    return names
