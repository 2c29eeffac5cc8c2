"""A collection as a source."""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence

from msgspec.structs import replace

from pipeline.core.errors import UsageError
from pipeline.core.settings import InputSettings, Settings
from pipeline.definition.spec import JobInfo
from pipeline.host.loop import SOON, Steps
from pipeline.inputs.staging import load_index
from pipeline.policy.chunking import MOST_RECORDS
from pipeline.protocol.orders import Block, Copy, Fetch, Fetched, Id, Inspect, Inspected, Query
from pipeline.runs.session import Session
from pipeline.runs.sources.base import Place, RecordSource, Settled
from pipeline.runs.sources.staged import StagedSource
from pipeline.scheduler.feed import Feed
from pipeline.state.ledger import Request


def query_for(input: InputSettings, settings: Settings, info: JobInfo) -> Query:
    assert input.collection
    if input.where:
        from pipeline.mongo.filters import parse_filter

        parse_filter(input.where)
    database = input.database or settings.mongo.database
    is_results = (database, input.collection) == (settings.results.database, info.collection)
    if is_results and info.custom_write:
        raise UsageError(
            f"The job's own write cannot work in {input.collection}, which it reads, as nothing "
            "tells its fields from the others. Choose another --collection, without --in-place."
        )
    if is_results and not info.merge:
        raise UsageError(
            f"The results would go to {input.collection}, which is the source. Pass --in-place to "
            "merge them into its documents, or choose another --collection."
        )
    if input.in_place and not is_results:
        raise UsageError(f"The daemon's results do not go to {database}.{input.collection}.")
    keys = info.key if isinstance(info.key, tuple) else (info.key or "_id",)
    read = input.fields or info.reads
    fields = None if read is None else (*read, *keys)
    is_keyed_by_id = info.key in (None, "_id")
    return Query(
        database, input.collection, input.where, fields, is_results, is_keyed_by_id, info.name
    )


def inspected(
    session: Session, query: Query, input: InputSettings
) -> Steps[tuple[Query, Inspected]]:
    """Checks the collection. Returns the query to read it by from now on, and what was found."""
    # With --after, the upstream job may not have made the field yet.
    needed = () if input.after else session.info.input_fields
    found = yield from session.ask(Inspect(query, needed))
    assert isinstance(found, Inspected)
    return replace(query, since=found.now, ids_may_repeat=found.ids_may_repeat), found


class Collection(RecordSource):
    """Stages a page whenever the feed has room, and deletes the page's file when it is done."""

    needs_server = True

    def __init__(self, place: Place, request: Request, query: Query) -> None:
        super().__init__(place, request)
        self.query = self._query = query
        self._row = 0  # The first row of the next block.
        self._held = 0  # How many records are in blocks that are not done.

    def blocks(self, eager: bool) -> Generator[Block | Settled | float, None, None]:
        session, ledger, presence = self.place
        request = self.request
        self._query, found = yield from inspected(session, self._query, request.input)
        if request.retry is not None:
            from pipeline.mongo.extended_json import from_json

            run = request.retry or None
            keys = ledger.failed_keys(presence.target, run, self._query.collection)
            yield from self._by_key(map(from_json, keys))
            return
        self.expected = min(found.documents, request.limit or found.documents)
        if self.sweeper:
            yield from self.sweeper.judge(self, self._query, 0)
        after: Sequence[Id | None] = [None]
        while after and self.records != request.limit:
            size = yield from self._page_size()
            if request.limit:
                size = min(size, request.limit - self.records)
            after = yield from self._fetched(after=after[0], limit=size)
        self.is_counted, self.expected = True, 0
        if self.sweeper:
            while self._held:
                yield SOON
            # Each leftover is looked up once more, since its document may have come back.
            for block in self.sweeper.leftovers(self, ""):
                yield from self._by_key(load_index(block).keys)

    def done(self, block: Block) -> None:
        os.unlink(block.records.file)
        self._held -= block.count

    def _page_size(self) -> Steps[int]:
        yield from ()  # A subclass may wait here.
        return MOST_RECORDS

    def _ask(self, order: Fetch) -> Steps[Fetched]:
        fetched = yield from self.place.session.ask(order)
        assert isinstance(fetched, Fetched)
        return fetched

    def _by_key(self, keys: Iterable[object]) -> Iterator[Block | float]:
        from pipeline.mongo.reading import id_of

        ids = list(map(id_of, keys))
        while ids:
            left = yield from self._fetched(ids=ids[:MOST_RECORDS])
            ids = [*left, *ids[MOST_RECORDS:]]

    def _fetched(
        self, ids: list[Id] | None = None, after: Id | None = None, limit: int = 0
    ) -> Generator[Block | float, None, Sequence[Id]]:
        """Yields one page's blocks, and returns the `Fetched.go_on` that says what is left."""
        _, ledger, presence = self.place
        order = Fetch(
            self._query,
            str(presence.scratch / f"page-{self._row}"),
            self._row,
            ids=ids,
            after=after,
            limit=limit,
            only_changed=not (
                self.request.runs_every_record or ledger.has_failures(presence.target)
            ),
            standing=self.standing,
        )
        fetched = yield from self._ask(order)
        self.unchanged += fetched.unchanged
        self.waiting += fetched.waiting
        self.records += fetched.unchanged + sum(b.count for b in fetched.blocks if not b.gone)
        for block in fetched.blocks:
            self._row = block.rows.stop
            self._held += block.count
            yield block
        return fetched.go_on


class RekeyedCollection(StagedSource):
    """Has a key other than `_id`, so only its end shows which document is the last of each key."""

    needs_server = True

    def __init__(self, place: Place, request: Request, query: Query) -> None:
        super().__init__(place, request)
        self.query = self._query = query

    def _read(self, feed: Feed) -> Steps[None]:
        query, _ = yield from inspected(self.place.session, self._query, self.request.input)
        self._ask(feed, Copy(query, str(self.place.presence.scratch), self.request.limit))
        yield SOON
