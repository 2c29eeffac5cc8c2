"""A run's records on disk, in blocks.

Once they are staged, any worker can read any block again, and the source may change or vanish.
"""

import os
import pickle
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.inputs.records import Broken, Numbered, Raw
from pipeline.policy.chunking import MOST_RECORDS
from pipeline.protocol.orders import Block, Extent
from pipeline.records.chunk import Stored
from pipeline.records.codec import encode_record
from pipeline.records.identity import key_digest

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_BLOCK_BYTES = 2 * 2**20
_UNCOMPRESSED_BYTES = 128 * 2**20  # Only a large input is worth the time that compression takes.

# What is stored for a record, whether that is up to date, and the source that made it.
Known = tuple[Stored, bool, bytes]


class StagedRecords(NamedTuple):
    files: list[str]
    lines: list[int]
    records: list[Any]  # JSON as str, a pickle as bytes, BSON as bytearray, or Broken.

    def for_retry(self, at: int, index: "Index") -> bytes | None:
        """The record as the ledger keeps it. JSON stays text, which is not worth parsing."""
        record = self.records[at]
        is_sound = at not in index.errors and type(record) is not Broken
        return encode_record(unpacked(record)) if is_sound else None


class Index(NamedTuple):
    """The keys and fingerprints of a block's records.

    A record that has no key is in `errors`, and its fingerprint is a hash of its text.
    """

    keys: list[Any]
    fingerprints: list[bytes]
    errors: dict[int, str]
    known: list[Known] | None = None  # Only an in-place job reads its marks with its records.

    def digest(self, at: int) -> bytes:
        """What the ledger knows a record by."""
        return self.fingerprints[at] if self.is_keyless(at) else key_digest(self.keys[at])

    def is_keyless(self, at: int) -> bool:
        return at in self.errors and self.keys[at] is None


class Stager:
    def __init__(self, file: Path, on_block: Callable[[Block], None] = lambda block: None) -> None:
        self._file, self._on_block = str(file), on_block
        self._blocks: list[Block] = []
        self._folder = ""
        self._open = StagedRecords([], [], [])
        self._bytes = 0

    @property
    def count(self) -> int:
        return (self._blocks[-1].rows.stop if self._blocks else 0) + len(self._open.records)

    def add(self, name: str, folder: str, records: Iterable[Numbered]) -> None:
        if folder != self._folder:
            self._close_block()
            self._folder = folder
        files, lines, packed = self._open
        for line, raw in records:
            record: Any = raw if type(raw) in (str, bytearray) else pack(raw)
            files.append(name)
            lines.append(line)
            packed.append(record)
            self._bytes += 0 if type(record) is Broken else len(record)
            if self._bytes >= _BLOCK_BYTES or len(packed) >= MOST_RECORDS:
                self._close_block()
                files, lines, packed = self._open

    def finish(self) -> list[Block]:
        self._close_block()
        return self._blocks

    def _close_block(self) -> None:
        if count := len(self._open.records):
            last = self._blocks[-1] if self._blocks else None
            data = pickle.dumps(self._open, protocol=5)
            if last and last.records.offset >= _UNCOMPRESSED_BYTES:
                data = zstd.compress(data, level=-3)
            first_row = last.rows.stop if last else 0
            self._blocks.append(Block(first_row, count, self._folder, append(self._file, data)))
            self._on_block(self._blocks[-1])
        self._open, self._bytes = StagedRecords([], [], []), 0


def save(file: str, first_row: int, folder: str, staged: StagedRecords, index: Index) -> Block:
    """Writes a whole block whose records are already identified."""
    records_extent = append(file, pickle.dumps(staged, protocol=5))
    index_extent = append(file, pickle.dumps(index, protocol=5))
    return Block(first_row, len(staged.records), folder, records_extent, index_extent)


def unpacked(record: Any) -> Raw:
    if type(record) is bytearray:
        from pipeline.mongo.reading import decoded

        return decoded(record)
    return pickle.loads(record) if type(record) is bytes else record  # type: ignore[no-any-return]


def load_records(block: Block) -> StagedRecords:
    data = _read(block.records)
    if not data.startswith(pickle.PROTO):
        data = zstd.decompress(data)
    staged: StagedRecords = pickle.loads(data)
    return staged


def save_index(block: Block, index: Index) -> Extent:
    return append(f"{block.records.file}.{os.getpid()}", pickle.dumps(index, protocol=5))


def load_index(block: Block) -> Index:
    assert block.index is not None
    index: Index = pickle.loads(_read(block.index))
    return index


def append(file: str, data: bytes) -> Extent:
    with open(file, "ab", buffering=0) as stream:
        # The data goes in one write, so that threads cannot interleave. A short write means that
        # the disk is full, and then the next one raises the error.
        while stream.write(data) != len(data):
            pass
        return Extent(file, stream.tell() - len(data), len(data))


def _read(extent: Extent) -> bytes:
    with open(extent.file, "rb") as stream:
        stream.seek(extent.offset)
        return stream.read(extent.length)


def pack(raw: Any) -> bytes | Broken:
    from pipeline.definition.shipping import dump_items

    if isinstance(raw, Broken):
        return raw
    try:
        return pickle.dumps(raw, protocol=5) if _is_flat(raw) else dump_items(raw)
    except Exception as error:
        return Broken(f"The record cannot be sent to the workers: {error}")


def _is_flat(raw: Any) -> bool:
    return type(raw) is dict and {str, int, float, bool}.issuperset(map(type, raw.values()))
