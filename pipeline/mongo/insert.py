"""Inserts encoded documents without the driver's work for each, which cost more than encoding."""

from collections.abc import Iterator, Sequence
from typing import Any

from bson.raw_bson import RawBSONDocument
from pymongo.collection import Collection
from pymongo.errors import BulkWriteError, OperationFailure

# A command may carry 48 MB and 100,000 documents.
_MOST_BYTES = 32 * 2**20
_MOST_DOCUMENTS = 50_000


class _Sequence(RawBSONDocument):
    """On the wire, an insert's documents simply follow one another, as they do here."""

    def __init__(self, documents: Sequence[bytes]) -> None:
        super().__init__(documents[0])
        self._joined = b"".join(documents)

    @property
    def raw(self) -> bytes:
        return self._joined


def insert(collection: Collection[Any], documents: Sequence[bytes]) -> None:
    """As `insert_many` with `ordered=False`."""
    refused, unconfirmed, start = [], [], 0
    for some in _commands(documents):
        reply = collection.database.command(
            "insert",
            collection.name,
            documents=[_Sequence(some)],
            ordered=False,
            writeConcern=collection.write_concern.document,
        )
        errors = reply.get("writeErrors", [])
        refused += [{**each, "index": start + each["index"]} for each in errors]
        unconfirmed += [reply["writeConcernError"]] if "writeConcernError" in reply else []
        if reply["n"] + len(errors) != len(some):  # After some errors the server stops short.
            last: Any = (
                errors[-1] if errors else {"errmsg": "it did not account for every document"}
            )
            raise OperationFailure(last["errmsg"], last.get("code"))
        start += len(some)
    if refused or unconfirmed:
        raise BulkWriteError({"writeErrors": refused, "writeConcernErrors": unconfirmed})


def _commands(documents: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    if len(documents) <= _MOST_DOCUMENTS and sum(map(len, documents)) <= _MOST_BYTES:
        yield documents
    else:
        yield from _commands(documents[: len(documents) // 2])
        yield from _commands(documents[len(documents) // 2 :])
