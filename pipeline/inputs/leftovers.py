"""Finds the keys that have a result or an open failure, and no record any more."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.inputs.duplicates import Duplicates, RowFlags
from pipeline.inputs.staging import load_index
from pipeline.protocol.orders import Block
from pipeline.records.identity import stand_ins

# Some keys, and the source that made their results. None for keys that only have failures.
Keys = tuple[list[Any], bytes | None]


def not_among(pages: Iterable[Keys], blocks: list[Block], folder: str) -> Iterator[Keys]:
    """Yields each page with only the keys that no record of the blocks has, in bounded memory.

    It searches for duplicates among the pages' keys followed by the records' keys. A page's key
    that a later one repeats is still present.
    """
    with (
        tempfile.TemporaryDirectory(dir=folder) as own,
        tempfile.TemporaryFile(dir=own) as kept,
        contextlib.closing(RowFlags(f"{own}/present")) as present,
    ):
        duplicates, row, page_count = Duplicates(own), 0, 0

        def add(keys: list[Any]) -> None:
            nonlocal row
            for repeated in duplicates.add(stand_ins(keys), range(row, row + len(keys))):
                present.set(repeated)
            row += len(keys)

        for keys, source in pages:
            pickle.dump((row, keys, source), kept)
            page_count += 1
            add(keys)
        if row:  # With no keys to look for, the blocks need not be read.
            for block in blocks:
                add(load_index(block).keys)
        for repeated in duplicates.finish():
            present.set(repeated)
        kept.seek(0)
        for _ in range(page_count):
            first_row, keys, source = pickle.load(kept)
            flags = present.read(first_row, len(keys))
            yield [key for key, flag in zip(keys, flags, strict=True) if not flag], source
