"""Parquet, a batch at a time. A record's line is its row, counted from 1."""

import datetime as dt
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as arrow
import pyarrow.parquet

from pipeline.core.errors import InputError
from pipeline.core.log import size
from pipeline.inputs.parquet_pages import largest_page
from pipeline.inputs.records import Broken, Numbered, Raw, too_large

_BATCH_BYTES = 4 * 2**20
_MOST_ROWS = 1024
_MEMORY_PER_PAGE_BYTE = 6  # Decoding makes up to four copies, and other workers need room too.
_MILLISECONDS = {"s": 1000, "ms": 1}


def read_parquet(
    stream: Any, limit: int, memory_bytes: float, note: Callable[[str], None]
) -> Iterator[Numbered]:
    try:
        file = _opened(stream)
        _refuse_joined(stream, file.metadata)
        schema = arrow.schema(field.with_type(_portable(field.type)) for field in file.schema_arrow)
        has_maps = "map<" in schema.to_string()
        index = _pandas_index(file, note)
        texts = {at for at, each in enumerate(file.schema) if each.physical_type == "BYTE_ARRAY"}
        undecoded = _opened(stream, metadata=file.metadata, read_dictionary=texts).reader
        row = 0
        for group in range(file.metadata.num_row_groups):
            shape = file.metadata.row_group(group)
            span = f"rows {row + 1:,} to {row + shape.num_rows:,}"
            if too_much := _page_beyond_memory(stream, shape, memory_bytes):
                column, page = too_much
                if shape.num_rows == 1 and page > limit:  # Only a whole row group can be skipped.
                    row += 1
                    yield row, Broken(too_large(limit))
                    continue
                raise InputError(
                    f"{span} have a page of {size(page)} in the column {column!r}, probably for "
                    f"one huge value. To decode it, limits.memory_bytes must be at least "
                    f"{size(_MEMORY_PER_PAGE_BYTE * page)}, and there is {size(memory_bytes)}. "
                    "Allow more memory, or save the file without that value."
                )
            if shape.total_byte_size > max(limit, _BATCH_BYTES * shape.num_rows):
                stored = size(shape.total_byte_size)
                note(f"{span} take {stored}, and may need four times that memory to decode.")
            rows = _batch_rows(undecoded, texts, group)
            if shape.total_byte_size > limit:  # The allocator may still hold a huge dictionary.
                arrow.default_memory_pool().release_unused()
            for batch in file.iter_batches(rows, row_groups=[group], use_threads=False):
                if not batch.schema.equals(schema):
                    batch = batch.cast(schema, safe=False)
                _refuse_repeated_columns(batch)
                for record in _records(batch, has_maps, limit):
                    if index and isinstance(record, dict):
                        record = {name: values[row] for name, values in index.items()} | record
                    row += 1
                    yield row, record
    except (arrow.ArrowException, OSError) as error:
        raise InputError(
            f"it is not valid Parquet, or is damaged or cut short: {error}. Fetch it again."
        ) from None


def _opened(stream: Any, **options: Any) -> Any:
    return pyarrow.parquet.ParquetFile(
        stream,
        buffer_size=2**20,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",  # As nanoseconds, Spark's dates wrap after 2262.
        **options,
    )


def _refuse_joined(stream: Any, metadata: Any) -> None:
    """Refuses files joined with `cat`: the last one's footer would be used for the first's rows."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(at) for group in groups for at in range(group.num_columns))
    rows_end = sum(chunk.total_compressed_size for chunk in chunks)
    footer = stream.seek(0, 2) - metadata.serialized_size
    for offset in range(rows_end, footer, _BATCH_BYTES):
        stream.seek(offset)
        if b"\0PAR1PAR1" in stream.read(min(_BATCH_BYTES + 8, footer - offset)):
            raise InputError("it is several Parquet files joined. Name each as an input.")


def _refuse_repeated_columns(batch: Any) -> None:
    """Equal columns of one name are accepted, since a join may leave its key twice."""
    first: dict[str, Any] = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if first.setdefault(name, column) is not column and not first[name].equals(column):
            raise InputError(f"two different columns have the name {name!r}. Rename one.")


def _pandas_index(file: Any, note: Callable[[str], None]) -> dict[str, range]:
    """pandas saves an index of evenly spaced numbers as metadata, and not as a column."""
    for index in (file.schema_arrow.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] not in (None, *file.schema_arrow.names):
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == file.metadata.num_rows:
                return {str(index["name"]): values}
            note(f"pandas' index {index['name']!r} does not fit the rows, and is left out.")
    return {}


def _page_beyond_memory(stream: Any, shape: Any, memory_bytes: float) -> tuple[str, int] | None:
    """The column and the size of a page in this row group that is too large to decode."""
    most = memory_bytes / _MEMORY_PER_PAGE_BYTE
    for chunk in map(shape.column, range(shape.num_columns)):
        if chunk.total_uncompressed_size > most and (page := largest_page(stream, chunk)) > most:
            return chunk.path_in_schema, page
    return None


def _batch_rows(undecoded: Any, texts: set[int], group: int) -> int:
    """How many rows to decode at once. A value that is stored once is decoded for each row."""
    shape, schema = undecoded.metadata.row_group(group), undecoded.metadata.schema
    decoded = shape.total_byte_size
    for at in range(shape.num_columns):
        chunk = shape.column(at)
        longest = max(8, schema.column(at).length or 0)
        if at in texts:
            longest = chunk.total_uncompressed_size
            if "DELTA_BYTE_ARRAY" in chunk.encodings:  # Its values share their starts.
                longest = min(longest, 2**16)
            elif not chunk.has_dictionary_page:
                longest = 0
            elif longest * len(texts) > _BATCH_BYTES // _MOST_ROWS:
                few = min(32, _rows_per_batch(shape, shape.total_byte_size))
                batches = undecoded.iter_batches(few, [group], [at], use_threads=False)
                lengths = (_longest_in_dictionary(batch.column(0)) for batch in batches)
                longest = next(filter(None, lengths), 0)
        decoded += longest * chunk.num_values
    return _rows_per_batch(shape, decoded)


def _rows_per_batch(shape: Any, decoded: int) -> int:
    return max(1, min(_MOST_ROWS, _BATCH_BYTES * int(shape.num_rows) // max(1, decoded)))


def _longest_in_dictionary(column: Any) -> int:
    """A batch that has any value at all comes with the whole dictionary."""
    while column.type.num_fields:
        column = column.field(0) if arrow.types.is_struct(column.type) else column.values
    if not arrow.types.is_dictionary(column.type):
        return column.nbytes  # type: ignore[no-any-return]
    from pyarrow import compute

    return compute.max(compute.binary_length(column.dictionary)).as_py() or 0


def _records(batch: Any, has_maps: bool, limit: int) -> Iterator[Raw]:
    if batch.get_total_buffer_size() <= limit:
        try:
            records = batch.to_pylist(maps_as_pydicts="strict" if has_maps else None)
            return map(_with_text_names, records) if has_maps else iter(records)
        except (OverflowError, ValueError, KeyError):
            pass
    return (_record(batch.slice(row, 1), limit) for row in range(batch.num_rows))


def _record(row: Any, limit: int) -> Raw:
    """Converts a row value by value, for a batch that holds something unusual."""
    record = {}
    for name, column in zip(row.schema.names, row.columns, strict=True):
        cell = column[0]
        if cell.is_valid and hasattr(cell, "as_buffer") and cell.as_buffer().size > limit:
            return Broken(too_large(limit))
        try:
            record[name] = _with_text_names(_value(cell))
        except (OverflowError, ValueError, KeyError) as error:
            return Broken(f"The column {name!r} holds a value that cannot be read: {error}")
    return record


def _value(cell: Any) -> Any:
    try:
        return cell.as_py(maps_as_pydicts="strict")
    except (OverflowError, ValueError):
        kind, types = cell.type, arrow.types
        if types.is_timestamp(kind) or types.is_date(kind):
            return _far_date(cell)
        if types.is_map(kind):
            return {_value(pair[0]): _value(pair[1]) for pair in cell.values}
        if types.is_struct(kind) and len(set(cell)) == len(cell):
            return {name: _value(inner) for name, inner in cell.items()}
        if isinstance(cell, arrow.ListScalar):
            return list(map(_value, cell.values))
        raise


def _far_date(cell: Any) -> Any:
    """A date that datetime cannot hold. It may fit in UTC, and otherwise becomes a DatetimeMS."""
    from bson import DatetimeMS

    if arrow.types.is_date(cell.type):
        return DatetimeMS(cell.value * (86_400_000 if arrow.types.is_date32(cell.type) else 1))
    unit = cell.type.unit
    microseconds = cell.value * (1 if unit == "us" else 1000 * _MILLISECONDS[unit])
    try:
        return dt.datetime.fromtimestamp(0, dt.UTC) + dt.timedelta(microseconds=microseconds)
    except OverflowError:
        return DatetimeMS(microseconds // 1000)


def _portable(kind: Any) -> Any:
    """Nanoseconds become microseconds, which is all that Python's datetime holds."""
    types = arrow.types
    if getattr(kind, "unit", None) == "ns":
        if types.is_timestamp(kind):
            return arrow.timestamp("us", kind.tz)
        return arrow.time64("us") if types.is_time(kind) else arrow.duration("us")
    if "[ns" not in str(kind):
        return kind
    if types.is_struct(kind):
        return arrow.struct([field.with_type(_portable(field.type)) for field in kind])
    if types.is_map(kind):
        return arrow.map_(_portable(kind.key_type), _portable(kind.item_type))
    return arrow.large_list(_portable(kind.value_type))


def _with_text_names(value: Any) -> Any:
    """Turns a map's keys into text, since a document's field names must be text."""
    if isinstance(value, dict):
        return {str(name): _with_text_names(inner) for name, inner in value.items()}
    return [_with_text_names(inner) for inner in value] if isinstance(value, list) else value
