"""A collection as a source."""

import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence

from msgspec.structs import replace

from pipeline.core.errors import UsageError
from pipeline.core.settings import InputSettings, Settings
from pipeline.definition.spec import JobInfo
from pipeline.host.loop import SOON, Steps
from pipeline.inputs.staging import load_index
from pipeline.policy.chunking import MOST_RECORDS
from pipeline.protocol.messages import Store
from pipeline.protocol.orders import Block, Copy, Fetch, Fetched, Id, Inspect, Inspected, Query
from pipeline.runs.session import Session
from pipeline.runs.sources.base import Place, Settled, Source
from pipeline.runs.sources.staged import Staged
from pipeline.runs.traffic import Traffic
from pipeline.scheduler.feed import Feed
from pipeline.state.ledger import Request

# A change to a record that a pass holds must wait for it, so a pass beside changes holds few.
_HELD_SECONDS = 4.0
_FEWEST_HELD = 512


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
    keys = [info.key or "_id"] if not isinstance(info.key, tuple) else list(info.key)
    read = input.fields or info.reads
    fields = None if read is None else (*read, *keys)
    return Query(
        database, input.collection, input.where, fields, is_results, info.key in (None, "_id")
    )


def inspected(session: Session, query: Query) -> Steps[Inspected]:
    answer = yield from session.ask(Inspect(query))
    assert isinstance(answer, Inspected)
    return answer


class Collection(Source):
    """It is read a page at a time, as there is room, and each page is deleted when it is done."""

    needs_server = True

    def __init__(self, place: Place, request: Request, query: Query) -> None:
        super().__init__(place, request)
        self._query, self.traffic = query, Traffic()
        self.destination = Store(query if query.in_place else None)
        self._row = self._held = 0
        self._finishes: deque[tuple[float, int]] = deque()

    def share(self, traffic: Traffic) -> None:
        """Take turns with a feed of changes."""
        self.traffic, self.is_shared = traffic, True

    def blocks(self, eager: bool) -> Generator[Block | Settled | float, None, None]:
        (session, ledger, presence), request = self.place, self.request
        found = yield from inspected(session, self._query)
        self._query = replace(self._query, since=found.now)
        if request.retry is not None:
            from pipeline.mongo.extended_json import from_json
            from pipeline.mongo.reading import id_of

            keys = ledger.failed_keys(
                presence.target, request.retry or None, self._query.collection
            )
            yield from self._those([id_of(from_json(key)) for key in keys])
            return
        self.expected = min(found.documents, request.limit or found.documents)
        after: Sequence[Id | None] = [None]
        while after and self.records != request.limit:
            while self.is_shared and self._held >= self._room():
                yield SOON
            size = min(MOST_RECORDS, self._room() // 4) if self.is_shared else MOST_RECORDS
            size = min(size, request.limit - self.records) if request.limit else size
            after = yield from self._fetched(after=after[0], limit=size)
        self.is_counted, self.expected = True, 0
        while request.mirror and self._held:
            yield SOON
        for block in (yield from self._gone(self._query, 0)) if request.mirror else ():
            from pipeline.mongo.reading import id_of

            yield from self._those(list(map(id_of, load_index(block).keys)))

    def done(self, block: Block) -> None:
        self.traffic.leave(block)
        self._held -= block.count
        self._finishes.append((time.monotonic(), block.count))

    def _room(self) -> int:
        while self._finishes and self._finishes[0][0] < time.monotonic() - _HELD_SECONDS:
            self._finishes.popleft()
        return max(_FEWEST_HELD, sum(count for _, count in self._finishes))

    def _those(self, ids: list[Id]) -> Iterator[Block | float]:
        while ids:
            left = yield from self._fetched(ids=ids[:MOST_RECORDS])
            ids = [*left, *ids[MOST_RECORDS:]]

    def _fetched(
        self, ids: list[Id] | None = None, after: Id | None = None, limit: int = 0
    ) -> Generator[Block | float, None, Sequence[Id]]:
        (session, ledger, presence), request = self.place, self.request
        only_changed = not (request.force or ledger.has_failures(presence.target))
        file = str(presence.scratch / f"page-{self._row}")
        with (yield from self.traffic.turn(self)):
            busy = self.traffic.held_by_others(self) if self.is_shared else None
            order = Fetch(self._query, file, self._row, ids, after, limit, busy, only_changed)
            fetched = yield from session.ask(order)
            assert isinstance(fetched, Fetched)
            self.traffic.enter(self, fetched)
        self._finishes.append((time.monotonic(), fetched.unchanged))
        self.unchanged += fetched.unchanged
        self.records += fetched.unchanged + sum(b.count for b in fetched.blocks if not b.gone)
        for block in fetched.blocks:
            self._row, self._held = block.rows.stop, self._held + block.count
            yield block
        return fetched.go_on


class RekeyedCollection(Staged):
    """With a key other than `_id`, only the end shows which document is the last of each."""

    needs_server = True

    def __init__(self, place: Place, request: Request, query: Query) -> None:
        super().__init__(place, request)
        self._query = query

    def _read(self, feed: Feed) -> Steps[None]:
        found = yield from inspected(self.place.session, self._query)
        query = replace(self._query, since=found.now)
        self._ask(feed, Copy(query, str(self.place.presence.scratch), self.request.limit))
        yield SOON
