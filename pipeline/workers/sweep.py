"""Finds the results, and the open failures, whose keys a source does not hold."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from pipeline.inputs import staging
from pipeline.inputs.documents import gone_block
from pipeline.inputs.leftovers import Keys, not_among
from pipeline.mongo import progress
from pipeline.mongo.extended_json import from_json
from pipeline.policy.chunking import MOST_RECORDS
from pipeline.protocol.orders import Query, Share, Sweep, Swept
from pipeline.records.identity import comparable
from pipeline.workers.check import open_ledger
from pipeline.workers.collections import Collections
from pipeline.workers.context import Context
from pipeline.workers.database import Database


class Sweeping:
    def __init__(self, context: Context, database: Database, collections: Collections) -> None:
        self._context, self._database, self._collections = context, database, collections

    def sweep(self, order: Sweep, file: str) -> Swept:
        records, swept = order.records, Swept(defaultdict(Share), [])
        with open_ledger(self._context) as ledger:
            sources = [each.hex() for each in order.sources | {b""}]
            keys = map(from_json, ledger.failed_keys_of_sources(order.target, sources))
            failed = {comparable(key): key for key in keys}

        def candidates() -> Iterator[Keys]:
            # In place and with no filter, a result can only go together with its document.
            if isinstance(records, list) or records.where or not records.in_place:
                for keys, source in self._stored_keys():
                    swept.shares[source or b""].results += len(keys)
                    if failed and source in order.sources:
                        for key in keys:
                            failed.pop(comparable(key), None)
                    yield keys, source
            rest = list(failed.values())
            for start in range(0, len(rest), MOST_RECORDS):
                yield rest[start : start + MOST_RECORDS], None

        absent: Iterator[Keys]
        if isinstance(records, Query):
            lacking = self._collections.absent
            absent = ((lacking(records, keys), source) for keys, source in candidates())
        else:
            errors = (len(staging.load_index(block).errors) for block in records)
            if order.needs_every_key and (keyless := sum(errors)):
                return Swept({}, [], keyless)
            absent = not_among(candidates(), records, order.scratch)
        row = order.first_row
        for gone, source in absent:
            if gone:
                block = gone_block(file, row, gone)
                row += len(gone)
                if source is None:
                    swept.failed.append(block)
                else:
                    swept.shares[source].gone += len(gone)
                    swept.shares[source].blocks.append(block)
        return Swept(dict(swept.shares), swept.failed)

    def _stored_keys(self) -> Iterator[Keys]:
        after: list[Any] = []
        last: dict[Any, Any] = {}  # A record's parts may span pages.
        while True:
            read = partial(self._page_after, after)
            page, after = self._database.with_retries(read)
            distinct = {comparable(each[0]): each for each in page}
            by_source = defaultdict(list)
            for identity, (key, source) in distinct.items():
                if identity not in last:
                    by_source[source].append(key)
            for source, keys in by_source.items():
                yield keys, source
            if not after:
                return
            last = distinct

    def _page_after(self, after: list[Any]) -> tuple[list[tuple[Any, bytes]], list[Any]]:
        return progress.stored_keys(self._database.own, self._context.info, after, MOST_RECORDS)
