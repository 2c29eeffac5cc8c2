"""Records in transit."""

import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from pipeline.records.plain import is_plain

_DEPTH = 8
_FIELDS_WORTH_CHECKING = 48


class Parts(list[Any]):
    """The items or results of a record that was split. A dropped record has none."""


def is_dropped(value: Any) -> bool:
    return type(value) is Parts and not value


class Stored(NamedTuple):
    """What the job has in MongoDB for a record, from an earlier run."""

    whole: bool = False
    parts: tuple[int, ...] = ()


class _Marshalled(Struct):
    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return marshal.loads, (marshal.dumps(self.value),)


class Chunk(Struct):
    """Records in columns, which pickle far faster than an object each."""

    rows: list[int]  # Positions in the run's input, from 0.
    keys: list[Any]
    fingerprints: list[bytes]
    stored: list[Stored | None]
    values: list[Any]  # Records, then items, then results, as the stages go.

    def __reduce__(self) -> tuple[Any, ...]:
        # Marshal writes small containers three times as fast as pickle, but takes arrays for bytes.
        values: Any = self.values
        breadth = _FIELDS_WORTH_CHECKING * len(values)
        if values and type(values[0]) in (dict, tuple) and is_plain(values, _DEPTH, breadth):
            values = _Marshalled(values)
        return Chunk, (self.rows, self.keys, self.fingerprints, self.stored, values)

    def pick(self, indices: Sequence[int]) -> "Chunk":
        columns: Any = self.rows, self.keys, self.fingerprints, self.stored, self.values
        if isinstance(indices, range):
            return Chunk(*(column[indices.start : indices.stop] for column in columns))
        return Chunk(*([column[index] for index in indices] for column in columns))


def compact(numbers: Sequence[int]) -> Sequence[int]:
    """Ascending numbers as a range where they have no gap."""
    if numbers and numbers[-1] - numbers[0] == len(numbers) - 1:
        return range(numbers[0], numbers[-1] + 1)
    return numbers
