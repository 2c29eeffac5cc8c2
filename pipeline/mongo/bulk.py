"""Writes many documents in few commands, and finds out which of them the server refuses.

The commands are built here, since the driver's work for each document costs more than encoding it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from bson.raw_bson import RawBSONDocument
from pymongo.collection import Collection
from pymongo.errors import DocumentTooLarge, OperationFailure, WriteConcernError

from pipeline.mongo.client import as_fatal, brief, is_outage
from pipeline.policy.blame import split

DUPLICATE_KEY = 11000
NEW = "$$new"  # In the `replacement` of `update_each`: the new document for the same key.
# A statement is one document, of at most 16 MiB, and a command holds at most 100,000 of them.
_MOST_BYTES = 12 * 2**20
_MOST_DOCUMENTS = 20_000
_MOST_STATEMENTS = 5_000
_KEYS_IN_A_QUERY = 10_000
_KEYS_A_STATEMENT = 400  # At ten times as many, each costs the server nearly twice as much.

Refusal = dict[str, Any]  # The server's `code` and `errmsg`.
Retrying = Callable[[Callable[[], Any]], Any]  # Repeats a call until no outage interrupts it.


class Written(NamedTuple):
    matched: int
    refusals: dict[int, Refusal]  # By position.


class _Sequence(RawBSONDocument):
    """On the wire, an insert's documents simply follow one another, as they do here."""

    def __init__(self, documents: Sequence[bytes]) -> None:
        super().__init__(documents[0])
        self._joined = b"".join(documents)

    @property
    def raw(self) -> bytes:
        return self._joined


class Bulk:
    """Every write here is durable once it returns, and may be repeated."""

    def __init__(self, collection: Collection[Any], with_retries: Retrying) -> None:
        self.collection, self.with_retries = collection, with_retries

    def fetch(self, ids: Sequence[Any], fields: Any = None) -> list[dict[str, Any]]:
        documents = []
        for start in range(0, len(ids), _KEYS_IN_A_QUERY):
            query = {"_id": {"$in": ids[start : start + _KEYS_IN_A_QUERY]}}
            documents += self.with_retries(partial(self._find, query, fields))
        return documents

    def insert(self, documents: Sequence[bytes]) -> dict[int, Refusal]:
        def send(some: Sequence[int]) -> Written:
            sequence = _Sequence(documents[some[0] : some[-1] + 1])
            written = self._command("insert", documents=[sequence])
            if written.matched + len(written.refusals) != len(some):  # The server stopped early.
                raise OperationFailure("it did not account for every document")
            return written

        return self._narrowing(documents, send).refusals

    def update_each(
        self, keys: Sequence[Any], documents: Sequence[bytes], guard: Any, replacement: Any
    ) -> Written:
        """Replaces each key's document that passes `guard` by the expression `replacement`.

        One statement serves hundreds of keys, so the server plans once. That is several times as
        fast as a statement for each, and the guard is still atomic.
        """

        def statement(some: Sequence[int]) -> dict[str, Any]:
            ids = list(keys[some[0] : some[-1] + 1])
            new = {"$literal": [RawBSONDocument(documents[at]) for at in some]}
            own = {"$arrayElemAt": [new, {"$indexOfArray": [{"$literal": ids}, "$_id"]}]}
            stage = {"$replaceWith": {"$let": {"vars": {"new": own}, "in": replacement}}}
            return {"q": {"_id": {"$in": ids}, **guard}, "u": [stage], "multi": True}

        def send(some: Sequence[int]) -> Written:
            starts = range(0, len(some), _KEYS_A_STATEMENT)
            statements = [statement(some[at : at + _KEYS_A_STATEMENT]) for at in starts]
            written = self._command("update", updates=statements)
            # A statement stops at the first document that is refused, and does not say which.
            if written.refusals and len(some) > 1:
                raise OperationFailure(written.refusals[0]["errmsg"])
            return written

        return self._narrowing(documents, send)

    def update(self, statements: list[Any]) -> None:
        """For changes to bookkeeping, which no server should refuse."""
        _raise_any(self._send_all("update", statements))

    def update_or_refuse(self, statements: list[Any]) -> dict[int, Refusal]:
        """For changes to a user's fields, which a validator may refuse."""
        return self._send_all("update", statements)

    def delete(self, ids: Sequence[Any], guard: Any) -> None:
        starts = range(0, len(ids), 100)  # A key may take 64 KiB.
        queries = ({"_id": {"$in": ids[at : at + 100]}, **guard} for at in starts)
        _raise_any(self._send_all("delete", [{"q": query, "limit": 0} for query in queries]))

    def _find(self, query: Any, fields: Any) -> list[dict[str, Any]]:
        return self.collection.find(query, fields, batch_size=_KEYS_IN_A_QUERY).to_list()

    def _send_all(self, verb: str, statements: list[Any]) -> dict[int, Refusal]:
        refusals: dict[int, Refusal] = {}
        for start in range(0, len(statements), _MOST_STATEMENTS):
            some = statements[start : start + _MOST_STATEMENTS]
            written = self._command(verb, **{f"{verb}s": some})
            refusals |= {start + at: each for at, each in written.refusals.items()}
        return refusals

    def _narrowing(
        self, documents: Sequence[bytes], send: Callable[[Sequence[int]], Written]
    ) -> Written:
        """Sends the documents in groups, and splits a refused group until the bad one is alone."""
        matched = 0
        refusals: dict[int, Refusal] = {}
        groups = list(_fitting(documents, range(len(documents))))[::-1]
        while groups:
            group = groups.pop()
            try:
                written = send(group)
            except (OperationFailure, DocumentTooLarge) as error:
                if is_outage(error) or as_fatal(error) or isinstance(error, WriteConcernError):
                    raise
                if len(group) > 1:  # One document made the server refuse the whole command.
                    groups += split(group, ways=8)[::-1]
                    continue
                written = Written(0, {0: {"errmsg": brief(error)}})
            matched += written.matched
            refusals |= {group[at]: refusal for at, refusal in written.refusals.items()}
        return Written(matched, refusals)

    def _command(self, verb: str, **arguments: Any) -> Written:
        collection = self.collection
        arguments |= {"ordered": False, "writeConcern": collection.write_concern.document}

        def send() -> Written:
            reply = collection.database.command(
                verb, collection.name, codec_options=collection.codec_options, **arguments
            )
            if unconfirmed := reply.get("writeConcernError"):
                raise WriteConcernError(unconfirmed["errmsg"], unconfirmed["code"], unconfirmed)
            refusals = {each["index"]: each for each in reply.get("writeErrors", ())}
            for each in refusals.values():
                if each["code"] != DUPLICATE_KEY:
                    error = OperationFailure(each["errmsg"], each["code"], each)
                    if is_outage(error) or as_fatal(error):
                        raise error
            return Written(reply["n"], refusals)

        return self.with_retries(send)  # type: ignore[no-any-return]


def explained(refusal: Refusal, what: str = "the result") -> str:
    details = f" {refusal['errInfo'].get('details', '')}" if "errInfo" in refusal else ""
    return f"MongoDB refused {what}: {refusal['errmsg']}{details}"[:1000]


def _raise_any(refusals: dict[int, Refusal]) -> None:
    for refusal in refusals.values():
        raise OperationFailure(refusal["errmsg"], refusal.get("code"))


def _fitting(documents: Sequence[bytes], some: Sequence[int]) -> Iterator[Sequence[int]]:
    """Halves a range of documents until each group fits in one command."""
    if not some:
        return
    # An update holds each key twice more, and a key may be nearly all of its document.
    nbytes = 3 * sum(map(len, documents[some[0] : some[-1] + 1]))
    if len(some) > 1 and (len(some) > _MOST_DOCUMENTS or nbytes > _MOST_BYTES):
        for half in split(some):
            yield from _fitting(documents, half)
    else:
        yield some
