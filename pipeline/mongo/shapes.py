"""Finds the one Arrow type that holds every value of a field, and loses none of them."""

import datetime as dt
import uuid
from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from bson import Binary, Decimal128, Int64, ObjectId

from pipeline.mongo.extended_json import as_json
from pipeline.mongo.values import FLOAT32_HEADER, VECTOR_SUBTYPE

_MOST_FIELDS = 1_000  # With more, the names are probably data, such as words, and never end.
_DEEPEST = 24  # Parquet's readers refuse a schema that is nested as deeply as MongoDB allows.
_EXACT_IN_A_FLOAT = 2**53
_DECIMAL_DIGITS = 38


class Column(NamedTuple):
    type: pa.DataType
    convert: Callable[[Any], Any] = lambda value: value

    def cell(self, value: Any) -> Any:
        return None if value is None else self.convert(value)


_JSON = Column(pa.json_(), lambda value: as_json(value, ensure_ascii=False))
_SIMPLE: dict[type, Column] = {
    bool: Column(pa.bool_()),
    int: Column(pa.int64()),
    float: Column(pa.float64()),
    str: Column(pa.string()),
    bytes: Column(pa.binary()),
    dt.datetime: Column(pa.timestamp("ms", "UTC")),
    ObjectId: Column(pa.string(), str),
    uuid.UUID: Column(pa.string(), str),
}


class Shape:
    """What the values that were added have in common. Its size does not grow with their number."""

    def __init__(self, depth: int = 0) -> None:
        self.count = 0  # How many values were not null.
        self.fields: defaultdict[str, Shape] = defaultdict(lambda: Shape(depth + 1))
        self._depth = depth
        self._kinds: set[type] = set()  # ndarray stands for a vector, and object for any JSON.
        self._members: Shape | None = None
        self._vector_lengths: set[int] = set()
        self._has_huge_integer = False
        self._whole_digits = self._decimal_places = 0

    def add(self, value: Any) -> None:
        if value is None:
            return
        self.count += 1
        value = _unpacked(value)
        kind = int if type(value) is Int64 else type(value)
        if self._depth > _DEEPEST or object in self._kinds:
            kind = object
        elif kind is int:
            self._has_huge_integer |= abs(value) > _EXACT_IN_A_FLOAT
        elif kind is Decimal128:
            kind = self._add_decimal(value)
        elif kind is dict:
            kind = self._add_document(value)
        elif kind is np.ndarray or (kind is list and _is_float32(value)):
            kind = np.ndarray
            self._vector_lengths.add(len(value))
            self._member_shape().add(0.0)  # Other documents may have plain lists in this field.
        elif kind is list:
            members = self._member_shape()
            for member in value:
                members.add(member)
        self._kinds.add(kind)

    def column(self) -> Column:
        kinds, digits = self._kinds, self._whole_digits + self._decimal_places
        if not kinds:
            return _SIMPLE[str]
        if len(kinds) == 1 and (simple := _SIMPLE.get(next(iter(kinds)))):
            return simple
        if kinds == {int, float} and not self._has_huge_integer:
            return Column(pa.float64(), float)
        if kinds == {Decimal128} and digits <= _DECIMAL_DIGITS:
            decimal = pa.decimal128(_DECIMAL_DIGITS, self._decimal_places)
            return Column(decimal, Decimal128.to_decimal)
        if kinds == {np.ndarray}:
            length, *others = self._vector_lengths
            is_fixed = length and not others
            return Column(pa.list_(pa.float32(), length if is_fixed else -1), _unpacked)
        if kinds <= {np.ndarray, list}:
            return _list_of(self._member_shape().column())
        if kinds == {dict} and self.fields:
            return _struct_of({name: shape.column() for name, shape in self.fields.items()})
        return _JSON

    def _member_shape(self) -> "Shape":
        self._members = self._members or Shape(self._depth + 1)
        return self._members

    def _add_document(self, document: dict[str, Any]) -> type:
        for name, value in document.items():
            self.fields[name].add(value)
        return object if self._depth and len(self.fields) > _MOST_FIELDS else dict

    def _add_decimal(self, value: Decimal128) -> type:
        _, digits, exponent = value.to_decimal().as_tuple()
        if not isinstance(exponent, int):  # NaN, or infinite.
            return object
        self._whole_digits = max(self._whole_digits, len(digits) + exponent)
        self._decimal_places = max(self._decimal_places, -exponent)
        return Decimal128


def _list_of(member: Column) -> Column:
    def convert(value: Any) -> list[Any]:
        listed = value if type(value) is list else value.as_vector().data
        return [member.cell(each) for each in listed]

    return Column(pa.list_(_storage(member)), convert)


def _struct_of(fields: dict[str, Column]) -> Column:
    return Column(
        pa.struct({name: _storage(column) for name, column in fields.items()}),
        lambda document: {name: fields[name].cell(value) for name, value in document.items()},
    )


def _storage(column: Column) -> pa.DataType:
    """pyarrow builds no extension type inside another type, so JSON is plain text there."""
    return pa.string() if column is _JSON else column.type


def _unpacked(value: Any) -> Any:
    if type(value) is not Binary or value.subtype != VECTOR_SUBTYPE:
        return value
    if value.startswith(FLOAT32_HEADER):
        return np.frombuffer(value, "<f4", offset=len(FLOAT32_HEADER))
    return value.as_vector().data


def _is_float32(values: list[Any]) -> bool:
    """Whether float32 holds them exactly, as it does the vectors of `vectors = "array"`."""
    return set(map(type, values)) == {float} and array("f", values).tolist() == values
