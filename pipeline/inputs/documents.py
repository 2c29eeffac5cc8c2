"""Turns a page of a collection into a block that is already identified."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from pipeline.definition.spec import JobInfo
from pipeline.inputs import staging
from pipeline.inputs.chains import next_chain
from pipeline.inputs.readiness import Marks, Readiness
from pipeline.inputs.records import Broken, too_large
from pipeline.mongo.documents import (
    BOOKKEEPING,
    FINGERPRINT,
    FORMAT,
    FORMER_NULLS,
    SOURCE,
    VERSION,
    added_by,
    check_format,
    is_of_revision,
    marks_in,
    removable_by,
)
from pipeline.mongo.reading import Page, encoded, id_of, take_bookkeeping
from pipeline.mongo.values import members_of
from pipeline.protocol.orders import Block, Fetch, Query
from pipeline.records.chunk import Stored
from pipeline.records.identity import fingerprint, mixed


class Sifted:
    """The documents of a page that may need work. Their fingerprints are hashes of their BSON."""

    def __init__(
        self,
        order: Fetch,
        page: Page,
        info: JobInfo,
        limit: int,
        readiness_of: Callable[[list[Any], list[Marks]], list[Readiness]],
    ) -> None:
        self._order, self._info, self._documents = order, info, page.documents
        self._records: list[Any] = []
        self.index = staging.Index([], [], {}, [] if order.query.in_place else None)
        self.unchanged, self.waiting = page.sieved, 0
        self.orphaned: list[Any] = []
        self.own_fields: set[str] = set()
        self._interned: dict[Stored, Stored] = {}  # Equal values share an object, pickled once.
        documents, query = page.documents, order.query
        self._marks = [take_bookkeeping(each, info.name, query.is_results) for each in documents]
        data = members_of(encoded({"": documents}), len(documents))
        fingerprints = [fingerprint(info.salt + each) for each in data]
        oversized = (at for at, each in enumerate(data) if len(each) > limit)
        errors = page.errors | dict.fromkeys(oversized, too_large(limit))

        places: Sequence[int] = range(len(documents))
        if order.busy:
            places = [at for at in places if id_of(documents[at]["_id"]) not in order.busy]
        unchanged: set[int] = set()
        if query.in_place:
            wanted = mixed(info.hidden_state, fingerprints)
            unchanged = {at for at in places if self._is_unchanged(at, wanted[at])} - errors.keys()
            if order.only_changed:
                self.unchanged += len(unchanged)
                places = [at for at in places if at not in unchanged]
            if order.standing.upstream and places:
                places = self._those_ready(places, unchanged, readiness_of)
        for at in places:
            if self.index.known is not None:
                self.index.known.append(self._known(at, at in unchanged))
            if error := errors.get(at):
                self.index.errors[len(self._records)] = error
            self._records.append(Broken(error) if error else bytearray(data[at]))
            self.index.keys.append(documents[at]["_id"])
            self.index.fingerprints.append(fingerprints[at])

    def block(self, folder: str) -> Block:
        names = [self._order.query.collection] * len(self._records)
        staged = staging.StagedRecords(names, [0] * len(names), self._records)
        return staging.save(self._order.file, self._order.first_row, folder, staged, self.index)

    def _is_unchanged(self, at: int, wanted: bytes) -> bool:
        if type(mark := self._marks[at].get(self._info.name)) is not dict:
            return False
        is_same = mark.get(FINGERPRINT) == wanted and mark.get(VERSION) == FORMAT
        # For speed, only the first of the up-to-date marks is asked which fields the job has set.
        if mark and not (is_same and self.own_fields):
            check_format(mark, self._order.query.collection)
            self.own_fields |= added_by(mark)
        return is_same and is_of_revision(mark, self._order.standing.revisions)

    def _those_ready(
        self,
        places: Sequence[int],
        unchanged: set[int],
        readiness_of: Callable[[list[Any], list[Marks]], list[Readiness]],
    ) -> list[int]:
        keys = [self._documents[at]["_id"] for at in places]
        states = readiness_of(keys, [marks_in({BOOKKEEPING: self._marks[at]}) for at in places])
        ready = []
        for at, key, state in zip(places, keys, states, strict=True):
            if state is Readiness.READY:
                ready.append(at)
            elif at in unchanged:
                self.unchanged += 1
            elif state is Readiness.ORPHANED:
                self.orphaned.append(key)
            else:
                self.waiting += 1
        return ready

    def _known(self, at: int, is_unchanged: bool) -> staging.Known:
        record, name = self._documents[at], self._info.name
        read = tuple(record)
        nulls: tuple[str, ...] = ()
        if None in record.values():
            read = tuple(field for field, value in record.items() if value is not None)
            nulls = tuple(field for field, value in record.items() if value is None)
        if not self._marks[at]:
            stored, source = Stored(False, (), read, (), nulls), b""
        else:
            marks = marks_in({BOOKKEEPING: self._marks[at]})
            mark = marks.get(name, {})
            removable = tuple(sorted(removable_by(name, marks)))
            nulls = tuple(sorted({*nulls, *mark.get(FORMER_NULLS, ())}))
            chain = None if is_unchanged else next_chain(self._info, record, marks)
            stored = Stored(bool(mark), (), read, removable, nulls, chain)
            source = mark.get(SOURCE, b"")
        return self._interned.setdefault(stored, stored), is_unchanged, source


def gone_block(file: str, first_row: int, keys: Sequence[Any]) -> Block:
    """A block that holds only the keys of records which have left the source."""
    count = len(keys)
    staged = staging.StagedRecords([""] * count, [0] * count, [Broken("It is gone.")] * count)
    index = staging.Index(list(keys), [b""] * count, {})
    return replace(staging.save(file, first_row, "", staged, index), gone=True)


def read_documents(
    pages: Callable[[list[Any]], Page], query: Query, job: str
) -> Iterator[tuple[int, Any]]:
    """Yields every record as BSON. `pages([id])` is the page after `id`; `pages([])` the first."""
    after: list[Any] = []
    while True:
        documents, errors, is_all, _ = pages(after)
        after = [each["_id"] for each in documents[-1:]]
        for at, document in enumerate(documents):
            take_bookkeeping(document, job, query.is_results)
            if at in errors:
                yield 0, Broken(f"_id {document['_id']!r}: {errors[at]}")
            else:
                yield 0, bytearray(encoded(document))
        if is_all:
            return
