"""The input stage's work for a source that is a collection, and its search for leftover results."""

import itertools
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from pipeline.inputs import staging
from pipeline.inputs.documents import Sifted, gone_block, read_documents
from pipeline.inputs.leftovers import Keys, not_among
from pipeline.inputs.records import Numbered
from pipeline.inputs.sieve import without_unchanged
from pipeline.mongo import progress, reading
from pipeline.mongo.changes import Stream
from pipeline.mongo.extended_json import from_json
from pipeline.mongo.reading import Page, Sieve, id_of, keys_in
from pipeline.policy.chunking import MOST_RECORDS
from pipeline.protocol import orders
from pipeline.protocol.orders import Block, Query
from pipeline.records.identity import comparable
from pipeline.workers.check import open_ledger
from pipeline.workers.context import Context
from pipeline.workers.database import Database


class Collections:
    def __init__(self, context: Context, database: Database) -> None:
        self._context, self._info, self._database = context, context.info, database
        self._retrying = database.with_retries
        self._streams = [Stream()]  # A Listen that nobody wants any more may still hold one.

    def inspect(self, order: orders.Inspect) -> orders.Inspected:
        return self._retrying(lambda: reading.inspect(self._database.own, order.query, self._info))

    def listen(self, order: orders.Listen) -> orders.Heard:
        stream = self._streams.pop() if self._streams else Stream()
        heard = self._retrying(lambda: stream.listen(self._database.own, order))
        self._streams.append(stream)
        return heard

    def records(self, query: Query) -> Iterator[Numbered]:
        pages = partial(self._page_after, query, limit=MOST_RECORDS)
        return read_documents(pages, query, self._info.name)

    def fetch(self, order: orders.Fetch) -> orders.Fetched:
        query, gone = order.query, list[Any]()
        if order.ids is None:
            can_sieve = query.in_place and order.only_changed and query.fields is not None
            sieve = partial(without_unchanged, self._info) if can_sieve else None
            page = self._page_after(query, keys_in([order.after or b""]), order.limit, sieve)
            go_on = [] if page.is_all else [id_of(page.documents[-1]["_id"])]
        else:
            keys = keys_in([each for each in order.ids if each not in (order.busy or ())])
            page, missing = self._page_of(query, keys)
            gone, go_on = (missing, []) if page.is_all else ([], list(map(id_of, missing)))
        is_empty = bool(gone) and not page.documents and self._is_empty(query)
        sifted = Sifted(order, page, self._info, self._context.settings.limits.record_bytes)
        blocks, keys_of_blocks = [], []
        if keys := sifted.index.keys:
            blocks, keys_of_blocks = [sifted.block(os.getcwd())], [keys]
        if gone and not is_empty:
            blocks.append(gone_block(f"{order.file}.gone", order.first_row + len(keys), gone))
            keys_of_blocks.append(gone)
        ids = [[] if order.busy is None else list(map(id_of, each)) for each in keys_of_blocks]
        own_fields = frozenset(sifted.own_fields)
        return orders.Fetched(blocks, ids, sifted.unchanged, go_on, own_fields, is_empty)

    def sweep(self, order: orders.Sweep, file: str) -> orders.Swept:
        records, results = order.records, 0

        def candidates() -> Iterator[Keys]:
            nonlocal results
            yield from self._failed_keys(order.target)
            # In place, a result goes with its document.
            if isinstance(records, list) or records.where or not records.in_place:
                for keys in self._stored_keys():
                    results += len(keys)
                    yield keys, True

        if isinstance(records, Query):
            absent: Iterator[Keys] = (
                (self._absent(records, keys), stored) for keys, stored in candidates()
            )
        elif order.heeds_keyless and (keyless := _keyless(records)):
            return orders.Swept([], 0, 0, keyless)
        else:
            absent = not_among(candidates(), records, order.scratch)
        blocks: list[Block] = []
        row, gone = order.first_row, 0
        for keys, are_results in absent:
            if keys:
                blocks.append(gone_block(file, row, keys))
                row, gone = row + len(keys), gone + len(keys) * are_results
        return orders.Swept(blocks, results, gone)

    def _page_after(
        self, query: Query, after: list[Any], limit: int, sieve: Sieve | None = None
    ) -> Page:
        read = partial(reading.page_after, query=query, after=after, limit=limit, sieve=sieve)
        return self._retrying(lambda: read(self._database.own))

    def _page_of(self, query: Query, keys: list[Any]) -> tuple[Page, list[Any]]:
        """With the keys that it lacks."""
        page = self._retrying(lambda: reading.page_of(self._database.own, query, keys))
        if len(page.documents) == len(keys):
            return page, []
        found = {comparable(each["_id"]) for each in page.documents}
        return page, [key for key in keys if comparable(key) not in found]

    def _absent(self, query: Query, keys: list[Any]) -> list[Any]:
        return self._page_of(replace(query, fields=(), is_results=False), keys)[1]

    def _is_empty(self, query: Query) -> bool:
        return not self._page_after(replace(query, where=None, fields=()), [], 1).documents

    def _stored_keys(self) -> Iterator[list[Any]]:
        after: list[Any] = []
        last: dict[Any, Any] = {}  # A record's parts may span pages.
        while True:
            keys, after = self._retrying(
                lambda: progress.stored_keys(self._database.own, self._info, after, MOST_RECORDS)  # noqa: B023
            )
            distinct = dict(zip(map(comparable, keys), keys, strict=True))
            yield [key for identity, key in distinct.items() if identity not in last]
            if not after:
                return
            last = distinct

    def _failed_keys(self, target: str) -> Iterator[Keys]:
        with open_ledger(self._context) as ledger:
            keys = map(from_json, ledger.failed_keys(target))
            while some := list(itertools.islice(keys, MOST_RECORDS)):
                yield some, False


def _keyless(blocks: list[Block]) -> int:
    return sum(len(staging.load_index(block).errors) for block in blocks)
