"""Turns a page of a collection into a block that is already identified."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from pipeline.definition.spec import JobInfo
from pipeline.inputs import staging
from pipeline.inputs.records import Broken, Numbered, too_large
from pipeline.mongo.documents import FINGERPRINT, added_by, check_format, removable_by
from pipeline.mongo.reading import Page, encoded, id_of, take_bookkeeping
from pipeline.protocol.orders import Block, Fetch, Query
from pipeline.records.chunk import Stored
from pipeline.records.identity import fingerprint, mixed


class Sifted:
    """The documents of a page that may need work. A fingerprint here is of a record's BSON."""

    def __init__(self, order: Fetch, page: Page, info: JobInfo, limit: int) -> None:
        self._order, self._info = order, info
        self._records: list[Any] = []
        self.index = staging.Index([], [], {}, [] if order.query.in_place else None)
        self.unchanged = 0
        self.own_fields: set[str] = set()
        self._shared: dict[Stored, Stored] = {}  # Equal ones are then pickled once.
        for at, document in enumerate(page.documents):
            if not (order.busy and id_of(document["_id"]) in order.busy):
                self._add(document, page.errors.get(at), limit)

    def block(self, folder: str) -> Block:
        names = [self._order.query.collection] * len(self._records)
        staged = staging.Staged(names, [0] * len(names), self._records)
        return staging.save(self._order.file, self._order.first_row, folder, staged, self.index)

    def _add(self, document: dict[str, Any], error: str | None, limit: int) -> None:
        info, order, index = self._info, self._order, self.index
        marks = take_bookkeeping(document, info.name, order.query.is_results)
        data = encoded(document)
        own = fingerprint(info.salt + data)
        error = error or (too_large(limit) if len(data) > limit else None)
        if index.known is not None:
            if mark := marks.get(info.name, {}):
                check_format(mark, order.query.collection)
            is_unchanged = [mark.get(FINGERPRINT)] == mixed(info.hidden_state, [own])
            if mark and not (is_unchanged and self.own_fields):
                self.own_fields |= added_by(mark)
            if is_unchanged and order.only_changed and not error:
                self.unchanged += 1
                return
            removable = tuple(sorted(removable_by(info.name, marks))) if mark else ()
            stored = Stored(bool(mark), (), tuple(document), removable)
            index.known.append((self._shared.setdefault(stored, stored), is_unchanged))
        if error:
            index.errors[len(self._records)] = error
        self._records.append(Broken(error) if error else bytearray(data))
        index.keys.append(document["_id"])
        index.fingerprints.append(own)


def gone_block(file: str, first_row: int, keys: Sequence[Any]) -> Block:
    count = len(keys)
    staged = staging.Staged([""] * count, [0] * count, [Broken("It is gone.")] * count)
    index = staging.Index(list(keys), [b""] * count, {})
    return replace(staging.save(file, first_row, "", staged, index), gone=True)


def read_documents(
    pages: Callable[[list[Any]], Page], query: Query, job: str
) -> Iterator[Numbered]:
    """Every record. `pages` gives the page after an `_id`, or the first."""
    after: list[Any] = []
    while True:
        documents, errors, is_all = pages(after)
        after = [each["_id"] for each in documents[-1:]]
        for at, document in enumerate(documents):
            take_bookkeeping(document, job, query.is_results)
            yield 0, Broken(f"_id {document['_id']!r}: {errors[at]}") if at in errors else document
        if is_all:
            return
