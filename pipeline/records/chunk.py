"""Records in transit."""

import marshal
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from pipeline.records.columns import Columns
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
    # In place, the fields of its document:
    read: tuple[str, ...] = ()  # Those that had a value in the record.
    removable: tuple[str, ...] = ()  # Those that this job alone had set.
    nulls: tuple[str, ...] = ()  # Those that the application had left null.
    chain: tuple[bytes, int] | None = None  # If it read other jobs' fields: see `inputs/chains.py`.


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
    table: Sequence[Columns] = ()  # A result that is an int is that row of these pieces.
    # What a consumer seldom needs, as a pickled Chunk. Meanwhile `keys` are places in that one.
    sealed: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Marshal writes small containers three times as fast as pickle, but takes arrays for bytes.
        values: Any = self.values
        breadth = _FIELDS_WORTH_CHECKING * len(values)
        if values and type(values[0]) in (dict, tuple) and is_plain(values, _DEPTH, breadth):
            values = _Marshalled(values)
        sealed = self.sealed and pickle.PickleBuffer(self.sealed)  # It can stay in the arena.
        return Chunk, (
            self.rows,
            self.keys,
            self.fingerprints,
            self.stored,
            values,
            self.table,
            sealed,
        )

    def pick(self, indices: Sequence[int]) -> "Chunk":
        columns: Any = self.rows, self.keys, self.fingerprints, self.stored, self.values
        if isinstance(indices, range):
            columns = [column[indices.start : indices.stop] for column in columns]
        else:
            columns = [[column[index] for index in indices] for column in columns]
        return Chunk(*columns, self.table, self.sealed)  # type: ignore[call-arg]

    def seal(self, pickled: bytes) -> "Chunk":
        blanks: list[Any] = [None] * len(self.rows)
        return Chunk(self.rows, list(range(len(blanks))), blanks, blanks, self.values, (), pickled)

    def unsealed(self) -> "Chunk":
        """The same records, with their keys. Its values are those that were sealed."""
        inner: Chunk = pickle.loads(self.sealed)
        return inner.pick(compact(self.keys))


def compact(numbers: Sequence[int]) -> Sequence[int]:
    """Ascending numbers as a range where they have no gap."""
    if numbers and numbers[-1] - numbers[0] == len(numbers) - 1:
        return range(numbers[0], numbers[-1] + 1)
    return numbers
