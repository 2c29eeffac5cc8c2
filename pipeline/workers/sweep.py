"""Finds the results, and the open failures, whose keys a source does not hold."""

from collections import defaultdict
from collections.abc import Iterator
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
            # In place, a result goes with its document.
            if isinstance(records, list) or records.where or not records.in_place:
                for keys, source in self._stored_keys():
                    swept.shares[source or b""].results += len(keys)
                    for key in keys if failed and source in order.sources else ():
                        failed.pop(comparable(key), None)
                    yield keys, source
            rest = list(failed.values())
            for start in range(0, len(rest), MOST_RECORDS):
                yield rest[start : start + MOST_RECORDS], None

        absent: Iterator[Keys]
        if isinstance(records, Query):
            absent = ((self._collections.absent(records, keys), of) for keys, of in candidates())
        else:
            errors = (len(staging.load_index(block).errors) for block in records)
            if order.needs_every_key and (keyless := sum(errors)):
                return Swept({}, [], keyless)
            absent = not_among(candidates(), records, order.scratch)
        row = order.first_row
        for gone, source in absent:
            if gone:
                block, row = gone_block(file, row, gone), row + len(gone)
                if source is None:
                    swept.failed.append(block)
                else:
                    swept.shares[source].gone += len(gone)
                    swept.shares[source].blocks.append(block)
        return Swept(dict(swept.shares), swept.failed)

    def _stored_keys(self) -> Iterator[Keys]:
        database, info = self._database, self._context.info
        after: list[Any] = []
        last: dict[Any, Any] = {}  # A record's parts may span pages.
        while True:
            page, after = database.with_retries(
                lambda: progress.stored_keys(database.own, info, after, MOST_RECORDS)  # noqa: B023
            )
            distinct = {comparable(each[0]): each for each in page}
            by_source = defaultdict(list)
            for identity, (key, source) in distinct.items():
                if identity not in last:
                    by_source[source].append(key)
            yield from ((keys, source) for source, keys in by_source.items())
            if not after:
                return
            last = distinct
