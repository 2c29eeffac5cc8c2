"""Reads files in this process, as the input stage does."""

import bz2
import gzip
import lzma
from typing import NamedTuple

from pipeline.core.errors import BadRecord
from pipeline.core.settings import InputSettings
from pipeline.inputs.files import read_records
from pipeline.inputs.records import checked
from pipeline.inputs.sources import find_sources
from pipeline.inputs.staging import zstd

COMPRESSORS = {
    ".gz": gzip.compress,
    ".zst": zstd.compress,
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
}


class Reading(NamedTuple):
    records: list
    lines: list
    failures: dict  # The message for each line.
    notes: list


def raw_records(path, limit=2**26, note=print, memory_bytes=2**32, **settings):
    for source in find_sources([path]):
        yield from read_records(source, InputSettings(**settings), limit, note, memory_bytes)


def read_path(path, **settings):
    reading = Reading([], [], {}, [])
    for line, raw in raw_records(path, note=reading.notes.append, **settings):
        try:
            reading.records.append(checked(raw)[0])
            reading.lines.append(line)
        except BadRecord as error:
            reading.failures[line] = str(error)
    return reading
