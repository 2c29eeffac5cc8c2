"""Splits the lines of a CSV or TSV file into rows of cells."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pipeline.core.errors import InputError
from pipeline.inputs.records import UNDECODABLE, Broken, is_undecodable, too_large

Row = tuple[int, list[str] | Broken]

_PLAIN_QUOTES = "If quotes are plain text in this file, use --set input.quote="


class Dialect(NamedTuple):
    delimiter: str
    quote: str
    escape: str | None
    spaced: bool = False  # A space follows each separator, as in a table typed by hand.


class Rows:
    """The rows that are not blank. After a broken one, reading resumes on its second line."""

    def __init__(
        self, lines: Iterable[str | Broken], dialect: Dialect, limit: int, line: int
    ) -> None:
        self.on_several_lines: Callable[[int, list[str]], None] = lambda line, lines: None
        self.marked_line = 0  # The line of the last row that started with a byte-order mark.
        self._source, self._dialect, self._limit, self._line = iter(lines), dialect, limit, line
        self._taken: list[str] = []  # The lines of the current row.
        self._passed_over = 0  # How many more lines it has, which were beyond the limit.
        self._again: deque[str] = deque()  # A broken row's later lines, to be read again.
        self._error = ""
        quote, escape = re.escape(dialect.quote), re.escape(dialect.escape or "")
        escaped = f"|{escape}." if escape else ""
        inside = f"(?s)(?:[^{quote}{escape}]++|{quote}{quote}{escaped})*+" if quote else "(?!)"
        self._stays_in_quotes = re.compile(inside).fullmatch
        special = quote or r"\r\n"
        self._escapes = re.compile(f"{escape}([{special}{escape}{re.escape(dialect.delimiter)}])?")

    def __iter__(self) -> Iterator[Row]:
        csv.field_size_limit(2**31 - 1)
        dialect, taken = self._dialect, self._taken
        while True:
            lines = self._feed()
            reader = csv.reader(
                map(self._keeping_plain_escapes, lines) if dialect.escape else lines,
                delimiter=dialect.delimiter,
                quotechar=dialect.quote or None,
                quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
                escapechar=dialect.escape,
                skipinitialspace=dialect.spaced,
                strict=True,
            )
            try:
                for cells in reader:
                    if len(taken) > 1:
                        self.on_several_lines(self._line, taken)
                    if self._passed_over:
                        yield self._line, Broken(too_large(self._limit))
                        self._line += self._passed_over
                        self._passed_over = 0
                    elif (joined := "".join(cells)) and not joined.isspace():
                        yield self._line, Broken(UNDECODABLE) if is_undecodable(joined) else cells
                    self._line += len(taken)
                    taken.clear()
                return
            except csv.Error as error:
                if self._passed_over:
                    raise self._endless() from None
                self._error = str(error)
            yield self._line, Broken(self._mismatch() if taken else too_large(self._limit))
            self._again.extendleft(reversed(taken[1:]))
            taken.clear()
            self._line += 1

    def _feed(self) -> Iterator[str]:
        taken, again, source = self._taken, self._again, self._source
        while text := again.popleft() if again else next(source, None):
            if isinstance(text, Broken):
                raise csv.Error
            if text[0] == "\ufeff":  # Files that were joined with `cat` each bring this mark.
                text, self.marked_line = text[1:], self._line
            taken.append(text)
            yield text
            if taken:  # `__iter__` has not cleared it, so the row goes on in the next line.
                yield from self._rest_of_row()

    def _rest_of_row(self) -> Iterator[str]:
        # Lines that are being read again were inside quotes once already, and led to the last
        # error. To follow them to that error for each row would take quadratic time.
        if self._again:
            raise csv.Error(self._error)
        taken = self._taken
        fed, size, size_beyond_limit = 1, len(taken[0]), 0
        for text in self._source:
            if isinstance(text, Broken):
                raise self._endless()
            size += len(text)
            if size > self._limit + 2:
                self._passed_over += 1
            else:
                taken.append(text)
            # Lines are held back until the quote closes, as csv takes four bytes a character.
            if self._stays_in_quotes(text):
                continue
            if self._passed_over:
                size_beyond_limit += len(text)
                if size_beyond_limit > self._limit:
                    raise self._endless()
                yield text
            else:
                yield from taken[fed:]
            if not taken:  # The row has ended.
                return
            fed = len(taken)
        raise csv.Error("unexpected end of data")

    def _keeping_plain_escapes(self, text: str) -> str:
        """Doubles the backslashes of C:\\data, which Spark leaves single and csv would drop."""
        return self._escapes.sub(lambda found: found[0] if found[1] else found[0] * 2, text)

    def _mismatch(self) -> str:
        message = f"The row's quotes do not match ({self._error})."
        if not self._dialect.escape and f"\\{self._dialect.quote}" in "".join(self._taken[:20]):
            message += " If a backslash escapes them, use --set 'input.escape=\\'."
        return f"{message} {_PLAIN_QUOTES}"

    def _endless(self) -> InputError:
        return InputError(
            f"line {self._line}: {too_large(self._limit)} Is a quote left open? {_PLAIN_QUOTES}"
        )


def stray_quote_check(
    delimiter: str, width: int, note: Callable[[str], None]
) -> Callable[[int, list[str]], None]:
    """Two stray quotes join all the lines between them into one valid row.

    The returned function notices a row whose lines look like rows of their own.
    """
    warned = False

    def check(line: int, lines: list[str]) -> None:
        nonlocal warned
        sample = [text.rstrip("\r\n").split(delimiter) for text in lines[:1000] if text.strip()]
        rows = [cells for cells in sample if len(cells) == width]
        if width < 2 or len(rows) < max(2, 0.75 * len(sample)):
            return
        has_ids = any(map(_are_numbered_alike, zip(*rows, strict=True)))
        if not has_ids and sum(bool(cells[0]) for cells in rows) <= len(rows) / 2:
            return  # Text that is indented with tabs.
        doubt = (
            f"line {line} opens a quote that closes on line {line + len(lines) - 1}, but those "
            f"lines look like rows of their own. {_PLAIN_QUOTES} and if they are one row, "
            """--set 'input.quote="'"""
        )
        # Prose has commas too, so commas alone are not enough to refuse the file.
        if delimiter == "\t" or (has_ids and len(rows) > 2):
            raise InputError(doubt)
        if not warned and (has_ids or len(rows) > 2):
            warned = True
            note(doubt)

    return check


def _are_numbered_alike(cells: tuple[str, ...]) -> bool:
    shapes = {re.sub(r"\d+", "0", cell) for cell in cells}
    return len(shapes) == 1 and "0" in shapes.pop()
