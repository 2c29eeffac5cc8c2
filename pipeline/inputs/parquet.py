"""Parquet, a batch at a time. A record's line is its row, counted from 1."""

from collections.abc import Iterator
from typing import Any

import pyarrow as arrow
import pyarrow.parquet

from pipeline.core.errors import InputError
from pipeline.inputs.records import Numbered

_BATCH_BYTES = 4 * 2**20


def read_parquet(stream: Any) -> Iterator[Numbered]:
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        schema = arrow.schema(field.with_type(_portable(field.type)) for field in file.schema_arrow)
        has_maps = "map<" in schema.to_string()
        row = 0
        for group in range(file.num_row_groups):
            shape = file.metadata.row_group(group)
            rows = max(1, min(1024, _BATCH_BYTES * shape.num_rows // max(1, shape.total_byte_size)))
            for batch in file.iter_batches(rows, row_groups=[group], use_threads=False):
                if not batch.schema.equals(schema):
                    batch = batch.cast(schema, safe=False)
                for record in batch.to_pylist(maps_as_pydicts="strict" if has_maps else None):
                    row += 1
                    yield row, _with_text_names(record) if has_maps else record
    except (arrow.ArrowException, KeyError, OverflowError) as error:
        raise InputError(f"it is not valid Parquet, or is cut short: {error}") from None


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
    """A map may have any keys, and a document only text."""
    if isinstance(value, dict):
        return {str(name): _with_text_names(inner) for name, inner in value.items()}
    return [_with_text_names(inner) for inner in value] if isinstance(value, list) else value
