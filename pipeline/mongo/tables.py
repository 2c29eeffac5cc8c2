"""Documents as a Parquet or CSV file."""

import codecs
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import bson
import pyarrow as pa
from pyarrow import csv, parquet

from pipeline.mongo.extended_json import EXTENDED_JSON, as_json
from pipeline.mongo.shapes import Column, Shape

# A batch is a row group, and is all that is in memory. A missing value takes room too.
_BATCH_BYTES = 8 * 2**20
_BATCH_CELLS = 500_000
# Spreadsheets may skip spaces, and some take the full-width signs for the plain ones.
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@－＝＋＠]")


def write_table(
    documents: Iterable[dict[str, Any]], file: Path, as_csv: bool, for_excel: bool
) -> int:
    """Returns how many documents there were. They wait on disk, as the last may add a column."""
    whole = Shape()
    with tempfile.TemporaryFile(dir=file.parent) as waiting, file.open("wb") as out:
        for document in documents:
            whole.add(document)
            waiting.write(bson.encode(document, codec_options=EXTENDED_JSON))
        shapes = whole.fields or {"_id": Shape()}
        columns = {name: shape.column() for name, shape in shapes.items()}
        if as_csv:
            columns = {name: _for_csv(column) for name, column in columns.items()}
            schema = pa.schema((_defused(name), column.type) for name, column in columns.items())
        else:
            schema = pa.schema((name, column.type) for name, column in columns.items())
            schema = _with_hint_for_pandas(schema, whole)
        if for_excel:  # Without this mark, Excel takes the file to be in a local encoding.
            out.write(codecs.BOM_UTF8)
        writer_class = csv.CSVWriter if as_csv else parquet.ParquetWriter
        with writer_class(out, schema) as writer:
            for batch in _batches(waiting, _BATCH_CELLS // len(columns)):
                arrays = [
                    pa.array([column.cell(each.get(name)) for each in batch], column.type)
                    for name, column in columns.items()
                ]
                writer.write_table(pa.table(arrays, schema=schema))
    return whole.count


def _batches(waiting: IO[bytes], most_rows: int) -> Iterator[list[Any]]:
    waiting.seek(0)
    batch, start = [], 0
    for document in bson.decode_file_iter(waiting, EXTENDED_JSON):
        batch.append(document)
        if len(batch) >= most_rows or waiting.tell() - start >= _BATCH_BYTES:
            yield batch
            batch, start = [], waiting.tell()
    if batch:
        yield batch


def _with_hint_for_pandas(schema: pa.Schema, whole: Shape) -> pa.Schema:
    """Without the hint, pandas reads integers with gaps as floats, and rounds the large ones."""
    gappy = [
        {"name": field.name, "pandas_type": "int64", "numpy_type": "Int64", "metadata": None}
        for field in schema
        if field.type == pa.int64() and whole.fields[field.name].count < whole.count
    ]
    return schema.with_metadata({"pandas": json.dumps({"index_columns": [], "columns": gappy})})


def _for_csv(column: Column) -> Column:
    if column.type == pa.string():
        return Column(pa.string(), lambda value: _defused(column.convert(value)))
    if pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
        return column
    return Column(pa.string(), _as_text)


def _as_text(value: Any) -> str:
    return _defused(value) if type(value) is str else as_json(value, ensure_ascii=False)


def _defused(text: str) -> str:
    """Keeps a spreadsheet from running the text as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text
