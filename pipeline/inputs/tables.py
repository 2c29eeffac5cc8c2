"""CSV and TSV. Every value stays text unless `input.types` says otherwise."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TextIO

from pipeline.core.errors import InputError, suggestion
from pipeline.core.settings import InputSettings
from pipeline.inputs.layout import NUMBER, choose_layout
from pipeline.inputs.records import Broken, Numbered, bounded_lines
from pipeline.inputs.rows import Row, Rows, stray_quote_check

_TOTALS = {"total", "totals", "grand total"}


def read_table(
    stream: TextIO,
    head: str,
    tabs: bool,
    settings: InputSettings,
    limit: int,
    note: Callable[[str], None],
) -> Iterator[Numbered]:
    layout = choose_layout(head, tabs, settings)
    dialect, first_line = layout.dialect, layout.header_line
    lines = bounded_lines(stream, limit)
    above = list(islice(lines, first_line - 1))[:100]
    titles = [cells for _, cells in Rows(above, dialect, 2**30, 1) if isinstance(cells, list)]
    splitter = Rows(lines, dialect, limit, first_line)
    rows = iter(splitter)
    if first_line > 1 and not settings.header_line and not settings.columns:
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
    if settings.quote is None:
        splitter.on_several_lines = stray_quote_check(dialect.delimiter, len(names), note)
    labels = header[1] if header and isinstance(header[1], list) else []
    # A row that starts with one of these cells may be a title or a header again.
    starts = {*filter(None, labels), *labels[:1], *(title[0] for title in titles)}
    line, cells = 0, None
    for line, cells in rows:
        if isinstance(cells, Broken):
            yield line, cells
            continue
        # Exports that were joined with `cat` each bring their title and their header.
        is_marked = line == splitter.marked_line
        if cells[0] in starts or is_marked:
            if cells in titles and (is_marked or not _could_be_row(cells, len(names))):
                note(f"line {line} repeats the title, and is passed over.")
                continue
            if sorted(cells) == sorted(labels) and (is_marked or len(names) > 1):
                order = "" if cells == labels else " in another order, which the next rows follow"
                note(f"line {line} repeats the header{order}, and is passed over.")
                if order:
                    renamed = dict(zip(labels, names, strict=False))
                    labels, names = cells, [renamed[cell] for cell in cells if cell in renamed]
                continue
            _check_other_header(line, cells, labels, is_marked, note)
        if len(cells) < len(names) or any(cells[len(names) :]):
            error = (
                f"The row has {len(cells)} fields, and the header has {len(names)}. "
                f"Quote values that hold {dialect.delimiter!r}, or set input.delimiter, "
                "input.escape or input.header_line."
            )
            yield line, Broken(error)
        else:
            yield line, dict(zip(names, cells, strict=False))
    if isinstance(cells, list) and cells[0].strip(" :").lower() in _TOTALS:
        note(f"line {line} looks like a row of totals, but is read as a record.")


def _could_be_row(cells: list[str], width: int) -> bool:
    return len(cells) == width and all(cells) and not cells[0].startswith("#")


def _check_other_header(
    line: int, cells: list[str], labels: list[str], is_marked: bool, note: Callable[[str], None]
) -> None:
    shared = len({*cells} & {*labels} - {""})
    doubt = f"line {line} looks like the header of another file, with other columns"
    if is_marked and shared:
        raise InputError(f"{doubt}: {repr(cells)[:80]}. Name each file as an input.")
    if (is_marked and labels) or shared > max(1, len(labels) / 2):
        note(f"{doubt}, but is read as a record. If it is, name each file as an input.")


def _names(header: Row | None, chosen: bool) -> list[str]:
    assert header is not None
    line, cells = header
    if isinstance(cells, Broken):
        raise InputError(f"line {line}, the header: {cells.error}")
    while not cells[-1].strip():
        cells = cells[:-1]
    is_prose = line > 1 and any(cell.startswith(" ") for cell in cells)
    if not chosen and (is_prose or any(NUMBER.fullmatch(cell) for cell in cells)):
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
