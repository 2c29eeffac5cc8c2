import datetime as dt

import bson
import numpy
import pytest

from pipeline.mongo.values import BsonEncoder


class NAType:
    """As pandas defines it."""


class NaTType(dt.datetime):
    def utcoffset(self):
        raise ValueError("NaTType does not support utcoffset")


@pytest.mark.parametrize("missing", [NAType(), NaTType(1, 1, 1)], ids=["NA", "NaT"])
def test_pandas_missing_values_are_null_for_either_write(missing):
    encoder = BsonEncoder("array")
    result = {"a": missing, "b": [{"c": missing}], "d": numpy.array([1, missing], object)}
    for name, value in {"a": None, "b": [{"c": None}], "d": [1, None]}.items():
        assert bson.decode(encoder.encode({name: result[name]})) == {name: value}
        assert encoder.storable({name: result[name]}) == {name: value}
