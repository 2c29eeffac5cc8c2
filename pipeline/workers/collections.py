"""The input stage's work for a source that is a collection."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from pipeline.inputs.documents import Sifted, gone_block, read_documents
from pipeline.inputs.readiness import readiness_of
from pipeline.inputs.sieve import without_unchanged
from pipeline.mongo import joined, reading
from pipeline.mongo.changes import Stream
from pipeline.mongo.client import Db
from pipeline.mongo.reading import Page, Sieve, id_of, keys_in
from pipeline.policy.chunking import MOST_RECORDS
from pipeline.protocol import orders
from pipeline.protocol.orders import Id, Query
from pipeline.records.identity import comparable, mixed
from pipeline.workers.context import Context
from pipeline.workers.database import Database

_MOST_EXPECTED = 2**16


class Collections:
    def __init__(self, context: Context, database: Database) -> None:
        self._context, self._info, self._database = context, context.info, database
        self._retrying = database.with_retries
        # The fingerprint of each document as it was last read for work, while a stream is followed.
        self._expected: dict[Id, bytes] = {}
        # The idle streams. A cancelled Listen may still be using its own.
        self._streams: list[Stream] = []

    def inspect(self, order: orders.Inspect) -> orders.Inspected:
        return self._retrying(lambda: reading.inspect(self._database.own, order))

    def listen(self, order: orders.Listen) -> orders.StreamEvents:
        stream = self._streams.pop() if self._streams else Stream(self._expected)
        events = self._retrying(lambda: stream.listen(self._database.own, order))
        self._streams.append(stream)
        return events

    def look_at_joined(self, order: orders.LookAtJoined) -> orders.JoinedStates:
        db, states, have_changed = self._database.for_filters, {}, False
        for name, before in order.states.items():
            states[name], has_changed = self._retrying(partial(joined.state_of, db, name, before))
            have_changed |= has_changed
        return orders.JoinedStates(states, have_changed)

    def records(self, query: Query) -> Iterator[tuple[int, Any]]:
        pages = partial(self._page_after, query, limit=MOST_RECORDS)
        return read_documents(pages, query, self._info.name)

    def fetch(self, order: orders.Fetch) -> orders.Fetched:
        query = order.query
        page, gone, go_on = self._read(order)
        spared = 0
        # An empty collection may be in the middle of a reload, so nothing is removed for it.
        if gone and (not order.may_remove or (not page.documents and self._is_empty(query))):
            spared, gone = len(gone), []
        limit = self._context.settings.limits.record_bytes
        readiness = partial(
            readiness_of, query=query, upstream=order.standing.upstream, read=self._documents
        )
        sifted = Sifted(order, page, self._info, limit, readiness)
        keys, gone = sifted.index.keys, gone + sifted.orphaned
        blocks, keys_of_blocks = [], []
        if keys:
            blocks.append(sifted.block(os.getcwd()))
            keys_of_blocks.append(keys)
        if gone:
            blocks.append(gone_block(f"{order.file}.gone", order.first_row + len(keys), gone))
            keys_of_blocks.append(gone)
        is_streaming = order.busy is not None
        ids = [list(map(id_of, each)) if is_streaming else [] for each in keys_of_blocks]
        if keys and is_streaming and query.is_results:
            self._expect(ids[0], mixed(self._info.hidden_state, sifted.index.fingerprints))
        own_fields = frozenset(sifted.own_fields)
        return orders.Fetched(
            blocks, ids, sifted.unchanged, go_on, own_fields, spared, sifted.waiting
        )

    def absent(self, query: Query, keys: list[Any]) -> list[Any]:
        """Those of the keys that the source lacks."""
        return self._page_of(replace(query, fields=(), is_results=query.in_place), keys)[1]

    def _read(self, order: orders.Fetch) -> tuple[Page, list[Any], list[Id]]:
        """Returns the page, the keys that were asked for and are gone, and `Fetched.go_on`."""
        query = order.query
        if order.ids is None:
            sieve = None
            if query.in_place and order.only_changed and query.fields is not None:
                sieve = partial(without_unchanged, self._info, revisions=order.standing.revisions)
            after = keys_in([order.after]) if order.after else []
            page = self._page_after(query, after, order.limit, sieve)
            return page, [], [] if page.is_all else [id_of(page.documents[-1]["_id"])]
        keys = keys_in([each for each in order.ids if each not in (order.busy or ())])
        page, missing = self._page_of(query, keys)
        if page.is_all:
            return page, missing, []
        return page, [], list(map(id_of, missing))  # They may just not have fitted in the reply.

    def _expect(self, ids: list[Id], fingerprints: list[bytes]) -> None:
        if len(self._expected) > _MOST_EXPECTED:
            self._expected.clear()  # A write that is not expected only costs a second reading.
        self._expected.update(zip(ids, fingerprints, strict=True))

    def _documents(self, query: Query, keys: list[Any]) -> list[dict[str, Any]]:
        documents: list[dict[str, Any]] = []
        while keys:
            page, missing = self._page_of(query, keys)
            documents += page.documents
            keys = [] if page.is_all else missing
        return documents

    def _db_for(self, query: Query) -> Db:
        may_be_slow = query.where or query.ids_may_repeat
        return self._database.for_filters if may_be_slow else self._database.own

    def _page_after(
        self, query: Query, after: list[Any], limit: int, sieve: Sieve | None = None
    ) -> Page:
        return self._retrying(
            lambda: reading.page_after(self._db_for(query), query, after, limit, sieve)
        )

    def _page_of(self, query: Query, keys: list[Any]) -> tuple[Page, list[Any]]:
        """Returns the page, and those of the keys that it lacks."""
        page = self._retrying(lambda: reading.page_of(self._db_for(query), query, keys))
        # Counting is enough, unless keys hold text: a collation may match it in another case.
        if len(page.documents) == len(keys) and not {str, dict} & set(map(type, keys)):
            return page, []
        found = {comparable(each["_id"]) for each in page.documents}
        return page, [key for key in keys if comparable(key) not in found]

    def _is_empty(self, query: Query) -> bool:
        return not self._page_after(replace(query, where=None, fields=()), [], 1).documents
