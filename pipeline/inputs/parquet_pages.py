"""The sizes of a Parquet column's pages, which pyarrow does not report.

A page is decoded whole, so its size says how much memory the column needs. Each page starts with
a header in Thrift's compact encoding.
"""

from typing import IO, Any

_UNCOMPRESSED_SIZE, _COMPRESSED_SIZE = 2, 3  # The numbers of a header's fields.
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12  # Thrift's types.


def largest_page(stream: IO[bytes], chunk: Any) -> int:
    """The uncompressed size of a column chunk's largest page, among those that can be read."""
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    position, largest = start, 0
    while position < start + chunk.total_compressed_size:
        stream.seek(position)
        try:
            header = _integer_fields(stream)
            largest = max(largest, header[_UNCOMPRESSED_SIZE])
            position = stream.tell() + abs(header[_COMPRESSED_SIZE])
        except (LookupError, ValueError, OverflowError, RecursionError):
            break  # If the file is damaged, pyarrow will say so.
    return largest


def _integer_fields(stream: IO[bytes]) -> dict[int, int]:
    """Reads past a struct, and returns its integers by the numbers of their fields."""
    fields, number = {}, 0
    while tag := stream.read(1)[0]:
        step, kind = divmod(tag, 16)
        number = number + step if step else _signed(stream)
        if kind in _INTEGERS:
            fields[number] = _signed(stream)
        elif kind == _BINARY:
            length = _unsigned(stream)
            stream.seek(stream.tell() + length)
        elif kind == _STRUCT:
            _integer_fields(stream)
        elif kind not in _BOOLEANS:
            raise ValueError(f"A page header has no field of the type {kind}.")
    return fields


def _signed(stream: IO[bytes]) -> int:
    magnitude, is_negative = divmod(_unsigned(stream), 2)
    return -magnitude - 1 if is_negative else magnitude


def _unsigned(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        has_more, bits = divmod(stream.read(1)[0], 128)
        value |= bits << shift
        if not has_more:
            return value
    raise ValueError("An integer is longer than 64 bits.")
