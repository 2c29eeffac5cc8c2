"""A run's first pass: stage its records, identify them, and mark the duplicates."""

import itertools
import os
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from pipeline.core.errors import PipelineError
from pipeline.inputs import sources
from pipeline.inputs.records import Broken, Numbered
from pipeline.inputs.staging import Stager
from pipeline.protocol.orders import Block, Deduplicate, Extent, Identify, Read
from pipeline.records.codec import decode_record
from pipeline.runs.report import Report
from pipeline.runs.session import Session
from pipeline.scheduler.stage import Work
from pipeline.state import spool
from pipeline.state.ledger import Ledger, Request

_MOST_IDENTIFIERS = 16
Batches = Iterator[tuple[str, str, Iterable[Numbered]]]  # With their file's name and folder.


class Intake:
    """Blocks are identified while later ones are still being read."""

    def __init__(self, session: Session, report: Report, scratch: Path) -> None:
        self._session, self._report, self._scratch = session, report, scratch
        self._stage = session.supervisor.stages["input"]
        self._cores = min(session.supervisor.cores, len(os.sched_getaffinity(0)), _MOST_IDENTIFIERS)
        self._identified: dict[Extent, Block] = {}
        self._staged = 0

    def of_files(self, ledger: Ledger, request: Request) -> Generator[None, None, list[Block]]:
        with self._report.reading():
            files = [
                sources.copy(source, Path(self._scratch, f"stream-{number}"))
                if sources.is_stream(source)
                else source
                for number, source in enumerate(spool.sources_of(ledger.state, request))
            ]
        blocks = yield from self._carry_out(Read(files, request.input, str(self._scratch)))
        return [self._identified[block.records] for block in blocks]

    def of_records(self, batches: Batches) -> Generator[None, None, list[Block]]:
        stager = Stager(self._scratch / "records", self._identify)
        for name, folder, some in batches:
            with self._report.reading():
                stager.add(name, folder, some)
            yield
        blocks = stager.finish()
        yield from self._carry_out(None)
        return [self._identified[block.records] for block in blocks]

    def deduplicate(
        self, blocks: list[Block], watched: set[bytes]
    ) -> Generator[None, None, dict[int, bytes]]:
        """Returns the rows of the records whose keys' digests are watched for."""
        if not blocks or (not watched and _keys_ascend(blocks)):
            return {}
        rows: dict[int, bytes] = yield from self._carry_out(Deduplicate(blocks, watched))
        return rows

    def _carry_out(self, order: object) -> Generator[None, None, Any]:
        """Returns the order's answer, once the input stage has nothing left to do."""
        answer = None
        if order:
            self._stage.queue.append(Work(order))
        while self._stage.has_work:
            for _, work, done in self._session.step():
                assert done is not None
                if isinstance(done.answer, PipelineError):
                    raise done.answer
                if isinstance(work.payload, Identify):
                    self._identified[done.answer.records] = done.answer
                elif isinstance(done.answer, Block):
                    self._identify(done.answer)
                else:
                    answer = done.answer
            yield
        return answer

    def _identify(self, block: Block) -> None:
        stage = self._stage
        self._staged += 1
        stage.thread_processes = min(self._cores, 1 + self._staged // 3)
        stage.slots = max(stage.slots, 2 * stage.thread_processes)
        stage.queue.append(Work(Identify(block)))


def _keys_ascend(blocks: list[Block]) -> bool:
    spans = [block.span for block in blocks if block.span]
    return len(spans) == len(blocks) and all(
        type(last) is type(first) and last < first
        for (_, last), (first, _) in itertools.pairwise(spans)
    )


def from_python(records: Iterable[Any]) -> Batches:
    numbered = (
        (number, record if isinstance(record, dict) else _not_a_dict(record))
        for number, record in enumerate(records, 1)
    )
    for first in numbered:
        yield "records", os.getcwd(), itertools.chain([first], itertools.islice(numbered, 999))


def from_ledger(ledger: Ledger, run: int | None, target: str) -> Batches:
    for failure in ledger.failures(run, target):
        if failure.record is not None:
            record = decode_record(failure.record)
            yield failure.file, os.fsdecode(failure.folder), [(failure.line, record)]


def _not_a_dict(record: Any) -> Broken:
    return Broken(f"A record must be a dict, not {type(record).__name__}.")
