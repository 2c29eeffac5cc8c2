"""Sources that are staged whole, since only at their end is the last record of each key known."""

import itertools
import json
import os
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator

from pipeline.core import log
from pipeline.host.loop import SOON, Steps
from pipeline.inputs import sources
from pipeline.inputs.records import Broken
from pipeline.inputs.staging import Stager
from pipeline.protocol.messages import Store
from pipeline.protocol.orders import (
    Block,
    Deduplicate,
    Identify,
    Read,
    ReadThrough,
    Recall,
    Replaced,
    Staging,
    Walk,
)
from pipeline.protocol.stages import Priority
from pipeline.runs.sources.base import Place, RecordSource, Settled
from pipeline.scheduler.feed import Feed
from pipeline.scheduler.outcomes import Found, Reply
from pipeline.state import spool
from pipeline.state.ledger import Request

# An input with more blocks than this gives that many early, so the model starts while it is read.
_EARLY_BLOCKS = 6
_MOST_IDENTIFYING = 64
_RECORDS_A_TURN = 1000


class StagedSource(RecordSource):
    """Blocks are identified while later ones are still being read."""

    is_settled = False

    def __init__(self, place: Place, request: Request) -> None:
        super().__init__(place, request)
        self._gap = ""
        self._found: list[Block] = []
        self._unidentified: deque[Block] = deque()
        self._identified: dict[int, Block] = {}  # By their first rows.
        self._identifying = 0
        self._is_reading = False

    def blocks(self, eager: bool) -> Generator[Block | Settled | float, None, None]:
        feed = self.place.session.scheduler.open(Priority.BULK, Store())
        early: list[Block] = []
        try:
            reading = self._read(feed)
            while (seconds := next(reading, None)) is not None or self._is_under_way:
                self._identify(feed)
                yield SOON if seconds is None else seconds
                self._take_replies(feed)
                while eager and len(self._found) > _EARLY_BLOCKS and len(early) < _EARLY_BLOCKS:
                    if not (block := self._identified.get(self._found[len(early)].first_row)):
                        break
                    early.append(block)
                    yield block
        finally:
            feed.cancel()
        blocks = [self._identified[block.first_row] for block in self._found]
        self.records, self.is_counted = sum(block.count for block in blocks), True
        afresh = early != blocks[: len(early)]  # The reader died, and began again.
        rest = blocks if afresh else blocks[len(early) :]
        replaced: list[int] = []
        if not _keys_ascend(blocks):
            begun = rest[0].first_row if rest else self.records
            answer = yield from self.place.session.ask(Deduplicate(blocks, begun))
            assert isinstance(answer, Replaced)
            replaced = answer.rows
        self.is_settled = True
        yield Settled(replaced, afresh)
        if self.sweeper:
            yield from self.sweeper.judge(self, blocks, self.records)
        yield from rest
        if self.sweeper:
            yield from self.sweeper.leftovers(self, self._gap)
        elif self._gap:
            log.warn(self._gap)

    @property
    def _is_under_way(self) -> bool:
        return bool(self._is_reading or self._unidentified or self._identifying)

    def _read(self, feed: Feed) -> Iterator[float]:
        """A subclass either calls `_add` with each block, or has a worker read, with `_ask`."""
        raise NotImplementedError

    def _ask(self, feed: Feed, question: Staging) -> None:
        self._is_reading = True
        feed.ask(question)

    def _add(self, block: Block) -> None:
        if block.first_row == 0:  # A reader that died begins again, so earlier blocks are void.
            self._found, self._identified = [], {}
            self._unidentified.clear()
        self._found.append(block)
        self._unidentified.append(block)

    def _identify(self, feed: Feed) -> None:
        while self._unidentified and self._identifying < _MOST_IDENTIFYING:
            self._identifying += 1
            feed.ask(Identify(self._unidentified.popleft()))

    def _take_replies(self, feed: Feed) -> None:
        for outcome in feed.take():
            match outcome:
                case Found(block):
                    self._add(block)
                case Reply(Identify(), Block() as block):
                    self._identifying -= 1
                    if block.records.file == self._found[0].records.file:
                        self._identified[block.first_row] = block
                case Reply(_, ReadThrough(gap)):
                    self._is_reading, self._gap = False, gap


class FileSource(StagedSource):
    def _read(self, feed: Feed) -> Steps[None]:
        scratch, started = self.place.presence.scratch, time.monotonic()
        files = []
        for number, file in enumerate(spool.sources_of(self.place.ledger.state, self.request)):
            if sources.is_stream(file):
                file = sources.copy(file, scratch / f"stream-{number}")
            files.append(file)
        self.reading_seconds += time.monotonic() - started
        self._ask(feed, Read(files, self.request.input, str(scratch), self.request.limit))
        yield SOON


class FolderSource(StagedSource):
    def _read(self, feed: Feed) -> Steps[None]:
        _, ledger, presence = self.place
        request, only = self.request, None
        if request.retry is not None:
            keys = ledger.failed_keys(presence.target, request.retry or None)
            only = frozenset(key for key in map(json.loads, keys) if isinstance(key, str))
        folder, scratch = request.sources[0].path, str(presence.scratch)
        self._ask(feed, Walk(folder, request.input, scratch, presence.target, request.limit, only))
        yield SOON


class OpenFailures(StagedSource):
    def _read(self, feed: Feed) -> Steps[None]:
        presence = self.place.presence
        self._ask(feed, Recall(self.request.retry or None, presence.target, str(presence.scratch)))
        yield SOON


class IterableSource(StagedSource):
    """A Python caller's records, which only this process can iterate."""

    def __init__(self, place: Place, request: Request, records: Iterable[object]) -> None:
        super().__init__(place, request)
        self._records = itertools.islice(records, request.limit)

    def _read(self, feed: Feed) -> Steps[None]:
        stager = Stager(self.place.presence.scratch / "records", self._add)
        numbered = (
            (number, record if isinstance(record, dict) else _not_a_dict(record))
            for number, record in enumerate(self._records, 1)
        )
        for first in numbered:
            started = time.monotonic()
            more = itertools.islice(numbered, _RECORDS_A_TURN - 1)
            stager.add("records", os.getcwd(), itertools.chain([first], more))
            self.reading_seconds += time.monotonic() - started
            yield 0
        stager.finish()


def _keys_ascend(blocks: list[Block]) -> bool:
    spans = [block.span for block in blocks if block.span]
    return len(spans) == len(blocks) and all(
        type(last) is type(first) and last < first
        for (_, last), (first, _) in itertools.pairwise(spans)
    )


def _not_a_dict(record: object) -> Broken:
    return Broken(f"A record must be a dict, not {type(record).__name__}.")
