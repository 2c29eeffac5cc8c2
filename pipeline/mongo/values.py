"""Turns what jobs return into what BSON can hold."""

import datetime as dt
import decimal
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import bson
from bson import Binary, Decimal128, UuidRepresentation
from bson.codec_options import CodecOptions, TypeRegistry

from pipeline.core.errors import BadRecord
from pipeline.core.log import size
from pipeline.records.identity import bson_scalar

DOCUMENT_BYTES = 16 * 2**20
VECTOR_SUBTYPE = 9
FLOAT32_HEADER = b"\x27\x00"
_FIRST_MEMBER = 10  # Where the array's first member starts in the BSON of {"": [...]}.
_length_at = struct.Struct("<i").unpack_from
_PLAIN = {str, int, float, bool, bytes, type(None)}
_PANDAS_MISSING = {"NAType", "NaTType"}  # By name, since pandas is slow to import, or absent.


class BsonEncoder:
    def __init__(self, vectors: str) -> None:
        self._binary_vectors = vectors == "binary"
        self._options: CodecOptions[Any] = CodecOptions(
            uuid_representation=UuidRepresentation.STANDARD,
            type_registry=TypeRegistry(fallback_encoder=self._converted),
        )

    def encode(self, document: Mapping[str, Any]) -> bytes:
        try:
            data = bson.encode(document, False, self._options)
        except RecursionError:
            raise BadRecord("The result is nested too deeply; MongoDB allows 100 levels.") from None
        except Exception as error:
            if _holds_missing(document):  # bson takes NaT for a datetime, and fails on it.
                return self.encode(self.storable(document))
            raise BadRecord(next(self._faults(document, ""), f"Cannot store: {error}")) from None
        if len(data) > DOCUMENT_BYTES:
            largest = max(document, key=lambda name: len(self._alone(document[name])))
            raise BadRecord(
                f"The result takes {size(len(data))}, over MongoDB's limit of 16 MiB for a "
                f"document. Its largest field is {largest!r}: shrink it, or split the record."
            )
        return data

    def unchecked(self, document: Mapping[str, Any]) -> bytes:
        return bson.encode(document, False, self._options)

    def encode_all(self, documents: list[dict[str, Any]]) -> list[bytes] | None:
        """Encodes in one call, as a call costs as much as a small document. None if any fails."""
        try:
            data = bson.encode({"": documents}, False, self._options)
        except Exception:
            return None
        encoded = members_of(data, len(documents))
        return encoded if max(map(len, encoded), default=0) <= DOCUMENT_BYTES else None

    def storable(self, value: Any) -> Any:
        """The value in types that pymongo accepts, for a custom `write`."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Mapping):
            return {name: self.storable(inner) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.storable(inner) for inner in value]
        return self._converted(value)

    def column(self, column: Any) -> Iterable[Any]:
        """The column's rows. An array of numbers is converted all at once."""
        if type(column).__name__ != "ndarray" or column.dtype.kind not in "biuf":
            return column  # type: ignore[no-any-return]
        if column.ndim != 2 or not self._is_binary(column):
            return column.tolist()  # type: ignore[no-any-return]
        rows = column.astype("<f4", copy=False)
        return [Binary(FLOAT32_HEADER + row.tobytes(), VECTOR_SUBTYPE) for row in rows]

    def _is_binary(self, array: Any) -> bool:
        return bool(self._binary_vectors and array.dtype.kind == "f" and array.dtype.itemsize <= 4)

    def _converted(self, value: Any) -> Any:
        if type(value).__name__ in _PANDAS_MISSING:
            return None
        if isinstance(value, decimal.Decimal):
            return Decimal128(value)
        if isinstance(value, dt.date):
            return bson_scalar(value)
        if isinstance(value, dt.time):
            return value.isoformat()
        if isinstance(value, bytearray | memoryview):
            return bytes(value)
        if not hasattr(value, "__array__"):
            return value
        from pipeline.records.stacking import as_array  # NumPy is slow to import.

        array = as_array(value)
        if array.dtype.kind == "M":
            return array.astype("datetime64[ms]").tolist()
        if array.ndim == 1 and self._is_binary(array):
            numbers = array.astype("<f4", copy=False).tobytes()
            return Binary(FLOAT32_HEADER + numbers, VECTOR_SUBTYPE)
        return self.storable(array.tolist()) if array.dtype.hasobject else array.tolist()

    def _alone(self, value: Any) -> bytes:
        return bson.encode({"": value}, False, self._options)

    def _faults(self, value: Any, path: str) -> Iterator[str]:
        if isinstance(value, Mapping | list | tuple):
            named = isinstance(value, Mapping)
            members = value.items() if isinstance(value, Mapping) else enumerate(value)
            for name, inner in members:
                if named and (not isinstance(name, str) or "\0" in name):
                    yield f"Cannot store {path or 'the result'!r}: {name!r} is no name for a field."
                yield from self._faults(inner, f"{path}.{name}".lstrip("."))
            return
        try:
            self._alone(value)
        except OverflowError:
            yield f"Cannot store the field {path!r}: integers must fit in 64 bits. Use a string."
        except UnicodeError:
            yield f"Cannot store the field {path!r}: its text holds half of a surrogate pair."
        except decimal.DecimalException:
            yield f"Cannot store the field {path!r}: a decimal may have at most 34 digits."
        except Exception:
            yield (
                f"Cannot store the field {path!r}: MongoDB has no type for "
                f"{type(value).__name__}. Convert it to a list, a dict, a number or a string."
            )


def members_of(data: bytes, count: int) -> list[bytes]:
    """Each document in the BSON of {"": [...]}."""
    members, end = [], _FIRST_MEMBER
    for _ in range(count):
        start = data.index(0, end) + 1  # After the member's type and number.
        end = start + _length_at(data, start)[0]
        members.append(data[start:end])
    return members


def document_bounds(data: bytes) -> list[int]:
    """Where each document of a raw batch starts, followed by where the last one ends."""
    bounds, end = [0], 0
    while end < len(data):
        end += _length_at(data, end)[0]
        bounds.append(end)
    return bounds


def _holds_missing(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_missing, value.values() if isinstance(value, Mapping) else value))
    return type(value).__name__ in _PANDAS_MISSING


def vectors_as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: vectors_as_lists(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [vectors_as_lists(inner) for inner in value]
    if isinstance(value, Binary) and value.subtype == VECTOR_SUBTYPE:
        return value.as_vector().data
    return value
