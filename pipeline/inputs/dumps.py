"""mongodump's BSON. A record's line is its document, counted from 1."""

from collections.abc import Iterator
from itertools import count
from typing import IO

import bson

from pipeline.core.errors import InputError
from pipeline.inputs.records import Broken, Numbered, Raw, too_large
from pipeline.mongo.reading import decoded

_SIZES = range(5, 2**25)  # From an empty document to well past MongoDB's largest.


def read_bson(stream: IO[bytes], limit: int) -> Iterator[Numbered]:
    for number in count(1):
        if not (data := stream.read(4)):
            return
        size = int.from_bytes(data, "little")
        if size in _SIZES:
            data += stream.read(size - 4)
        if size not in _SIZES or len(data) < size or not data.endswith(b"\0"):
            raise InputError(f"document {number}: it is not BSON, or is cut short. Dump it again.")
        yield number, Broken(too_large(limit)) if size > limit else _decoded(data)


def _decoded(data: bytes) -> Raw:
    try:
        return decoded(data)
    except bson.errors.InvalidBSON as error:
        return Broken(f"Not valid BSON: {error}")
