"""Finds the keys that have a result or an open failure, and no record any more."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.inputs.duplicates import Duplicates, Marks
from pipeline.inputs.staging import load_index
from pipeline.protocol.orders import Block
from pipeline.records.identity import stand_ins

# Some keys, and the source that made their results. None for keys that only have failures.
Keys = tuple[list[Any], bytes | None]


def not_among(pages: Iterable[Keys], blocks: list[Block], folder: str) -> Iterator[Keys]:
    """In bounded memory: a key is present if a later one, a record's, repeats it."""
    with (
        tempfile.TemporaryDirectory(dir=folder) as own,
        tempfile.TemporaryFile(dir=own) as kept,
        contextlib.closing(Marks(f"{own}/present")) as present,
    ):
        repeats, row, count = Duplicates(own), 0, 0

        def add(keys: list[Any]) -> None:
            nonlocal row
            for repeated in repeats.add(stand_ins(keys), range(row, row := row + len(keys))):
                present.set(repeated)

        for count, page in enumerate(pages, 1):  # noqa: B007
            pickle.dump((row, page), kept)
            add(page[0])
        for block in blocks if row else ():
            add(load_index(block).keys)
        for repeated in repeats.finish():
            present.set(repeated)
        kept.seek(0)
        for _ in range(count):
            first, (keys, source) = pickle.load(kept)
            marks = present.read(first, len(keys))
            yield [key for key, mark in zip(keys, marks, strict=True) if not mark], source
