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
    # Only an in-place job uses the rest.
    read: tuple[str, ...] = ()  # The fields that had a value in the record.
    removable: tuple[str, ...] = ()  # The fields that only this job has set.
    nulls: tuple[str, ...] = ()  # The fields that the application had left null.
    chain: tuple[bytes, int] | None = None  # See `inputs/chains.py`.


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
    table: Sequence[Columns] = ()  # A result that is an int is a row number in these columns.
    # A pickled Chunk with what a consumer seldom needs. While it is set, `keys` index that chunk.
    sealed: Any = None
    digests: Sequence[bytes] = ()  # With reuse: for each record, those of all its items, joined.

    def __reduce__(self) -> tuple[Any, ...]:
        # marshal writes small containers three times as fast as pickle does. But it would turn an
        # array into bytes, so it gets only built-in types.
        values: Any = self.values
        breadth = _FIELDS_WORTH_CHECKING * len(values)
        if values and type(values[0]) in (dict, tuple) and is_plain(values, _DEPTH, breadth):
            values = _Marshalled(values)
        sealed = self.sealed and pickle.PickleBuffer(self.sealed)  # It can stay in the arena.
        columns = self.rows, self.keys, self.fingerprints, self.stored, values
        return Chunk, (*columns, self.table, sealed, self.digests)

    def pick(self, indices: Sequence[int]) -> "Chunk":
        columns: Any = self.rows, self.keys, self.fingerprints, self.stored, self.values
        if isinstance(indices, range):
            columns = [column[indices.start : indices.stop] for column in columns]
        else:
            columns = [[column[index] for index in indices] for column in columns]
        digests = [self.digests[index] for index in indices] if self.digests else ()
        return Chunk(*columns, self.table, self.sealed, digests)  # type: ignore[call-arg]

    def seal(self, pickled: bytes) -> "Chunk":
        blanks: list[Any] = [None] * len(self.rows)
        return Chunk(self.rows, list(range(len(blanks))), blanks, blanks, self.values, (), pickled)

    def unsealed(self) -> "Chunk":
        """The same records with their real keys, and with the values that were sealed."""
        inner: Chunk = pickle.loads(self.sealed)
        return inner.pick(compact(self.keys))


def compact(numbers: Sequence[int]) -> Sequence[int]:
    """Ascending numbers as a range where they have no gap."""
    if numbers and numbers[-1] - numbers[0] == len(numbers) - 1:
        return range(numbers[0], numbers[-1] + 1)
    return numbers
