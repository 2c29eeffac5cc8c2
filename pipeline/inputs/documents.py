"""Turns a page of a collection into a block that is already identified."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from pipeline.definition.spec import JobInfo
from pipeline.inputs import staging
from pipeline.inputs.records import Broken, Numbered, too_large
from pipeline.mongo.documents import (
    BOOKKEEPING,
    FINGERPRINT,
    FORMAT,
    VERSION,
    added_by,
    check_format,
    marks_in,
    removable_by,
)
from pipeline.mongo.reading import Page, encoded, id_of, take_bookkeeping
from pipeline.mongo.values import members_of
from pipeline.protocol.orders import Block, Fetch, Query
from pipeline.records.chunk import Stored
from pipeline.records.identity import fingerprint, mixed


class Sifted:
    """The documents of a page that may need work. A fingerprint here is of a record's BSON."""

    def __init__(self, order: Fetch, page: Page, info: JobInfo, limit: int) -> None:
        self._order, self._info = order, info
        self._records: list[Any] = []
        self.index = staging.Index([], [], {}, [] if order.query.in_place else None)
        self.unchanged = page.sieved
        self.own_fields: set[str] = set()
        self._shared: dict[Stored, Stored] = {}  # Equal ones are then pickled once.
        documents, name = page.documents, info.name
        marks = [take_bookkeeping(each, name, order.query.is_results) for each in documents]
        data = members_of(encoded({"": documents}), len(documents))
        own = [fingerprint(info.salt + each) for each in data]
        for at, wanted in enumerate(mixed(info.hidden_state, own)):
            if order.busy and id_of(documents[at]["_id"]) in order.busy:
                continue
            error = page.errors.get(at) or (too_large(limit) if len(data[at]) > limit else None)
            if self.index.known is not None:
                mark = mark if type(mark := marks[at].get(name)) is dict else {}
                is_unchanged = mark.get(FINGERPRINT) == wanted and mark.get(VERSION) == FORMAT
                if mark and not (is_unchanged and self.own_fields):
                    check_format(mark, order.query.collection)
                    self.own_fields |= added_by(mark)
                if is_unchanged and order.only_changed and not error:
                    self.unchanged += 1
                    continue
                stored = self._stored(documents[at], marks[at] if mark else None)
                self.index.known.append((stored, is_unchanged))
            if error:
                self.index.errors[len(self._records)] = error
            self._records.append(Broken(error) if error else bytearray(data[at]))
            self.index.keys.append(documents[at]["_id"])
            self.index.fingerprints.append(own[at])

    def block(self, folder: str) -> Block:
        names = [self._order.query.collection] * len(self._records)
        staged = staging.Staged(names, [0] * len(names), self._records)
        return staging.save(self._order.file, self._order.first_row, folder, staged, self.index)

    def _stored(self, record: dict[str, Any], marks: dict[str, Any] | None) -> Stored:
        removable = removable_by(self._info.name, marks_in({BOOKKEEPING: marks})) if marks else ()
        stored = Stored(bool(marks), (), tuple(record), tuple(sorted(removable)))
        return self._shared.setdefault(stored, stored)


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
        documents, errors, is_all, _ = pages(after)
        after = [each["_id"] for each in documents[-1:]]
        for at, document in enumerate(documents):
            take_bookkeeping(document, job, query.is_results)
            yield 0, Broken(f"_id {document['_id']!r}: {errors[at]}") if at in errors else document
        if is_all:
            return
