"""Writes a run's failures into the ledger, and stops a run in which everything fails."""

import bisect
import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from pipeline.core import log
from pipeline.core.errors import StoppedEarly
from pipeline.inputs import staging
from pipeline.protocol.messages import Failure
from pipeline.protocol.orders import Block
from pipeline.records.codec import encode_record
from pipeline.state.ledger import FailedRecord, Ledger

FIRST_TRIED = 100
_SHOWN = 3


class Failures:
    """An earlier failure stays open until its record has a new outcome."""

    def __init__(
        self, ledger: Ledger, run: int, target: str, blocks: list[Block], before: dict[int, bytes]
    ) -> None:
        self._ledger, self._run, self._target = ledger, run, target
        self._blocks, self._before = blocks, before  # The digests of the rows that failed before.
        self._load = lru_cache(4)(self._load_block)
        self._count = 0
        self._tried: dict[int, list[int]] = {}  # By a block's first row, until its turn comes.
        self._next_row = 0
        self._first_tried: list[int] = []
        self._failed_early: set[int] = set()

    def starting(self, block: Block) -> None:
        """Whatever happens from here on, a retry must not bring back an older version."""
        rows = range(block.first_row, block.first_row + block.count)
        if again := self._before and [row for row in rows if row in self._before]:
            newer = (self._described(Failure(row, "", "")) for row in again)
            self._ledger.renew_failures(
                self._target, ((f.file, f.line, f.folder, f.record, f.digest) for f in newer)
            )

    def ended(self, rows: Iterable[int]) -> None:
        if digests := self._before and [self._before[row] for row in rows if row in self._before]:
            self._ledger.close_failures(self._target, digests, except_of=self._run)

    def block_of(self, row: int) -> Block:
        return self._blocks[self._number_of(row)]

    def tried(self, block: Block, rows: Sequence[int], failures: list[Failure]) -> None:
        """Note which of a block's records need work. Blocks may come in any order."""
        if len(self._first_tried) < FIRST_TRIED:
            tried = sorted({*rows, *(failure.row for failure in failures)})
            tried = [row for row in tried if row not in self._before]
            self._tried[block.first_row] = tried[:FIRST_TRIED]
            while self._next_row in self._tried:
                self._first_tried += self._tried.pop(self._next_row)
                self._next_row += self.block_of(self._next_row).count
            del self._first_tried[FIRST_TRIED:]

    def record(self, failures: list[Failure]) -> None:
        records = [
            self._described(failure) for failure in sorted(failures, key=lambda each: each.row)
        ]
        self._ledger.add_failures(records)
        for record in records:
            self._count += 1
            if self._count <= _SHOWN:
                log.warn(
                    f"{_place(record)} failed in {record.stage}: {record.error.splitlines()[0]}"
                )
            early = len(self._first_tried) < FIRST_TRIED or record.row <= self._first_tried[-1]
            if early and record.row not in self._before:
                self._failed_early.add(record.row)

    def stop_if_all_fail(self) -> None:
        tried = self._first_tried
        if len(tried) == FIRST_TRIED and self._failed_early.issuperset(tried):
            first = next(each for each in self._ledger.failures(self._run) if each.row == tried[0])
            raise StoppedEarly(
                f"Stopped early: the first {FIRST_TRIED} records tried all failed. The first, "
                f"{_place(first)}, failed in {first.stage}: {first.error}\n{first.traceback}"
            )

    def _number_of(self, row: int) -> int:
        return bisect.bisect_right(self._blocks, row, key=lambda block: block.first_row) - 1

    def _load_block(self, number: int) -> tuple[staging.Staged, staging.Index]:
        return staging.load_records(self._blocks[number]), staging.load_index(self._blocks[number])

    def _described(self, failure: Failure) -> FailedRecord:
        block = self.block_of(failure.row)
        staged, index = self._load(self._number_of(failure.row))
        at = failure.row - block.first_row
        return FailedRecord(
            run=self._run,
            row=failure.row,
            target=self._target,
            digest=index.digest(at),
            file=staged.files[at],
            line=staged.lines[at],
            key=_extended_json(index.keys[at]),
            stage=failure.stage,
            error=log.hide_passwords(failure.error) or "(no message)",
            traceback=log.hide_passwords(failure.traceback),
            folder=os.fsencode(block.folder),
            record=None if at in index.errors else encode_record(staged.raw(at)),
        )


def _place(record: FailedRecord) -> str:
    return f"{record.file} line {record.line}"


def _extended_json(key: Any) -> str:
    from bson import json_util

    options = json_util.RELAXED_JSON_OPTIONS.with_options(uuid_representation=4)
    return json_util.dumps(key, json_options=options)
