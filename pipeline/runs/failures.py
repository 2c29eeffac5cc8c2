"""Keeps a run's failures in the ledger, and stops a run in which everything fails."""

import os
from collections.abc import Sequence
from typing import Any

from pipeline.core import log
from pipeline.core.errors import StoppedEarly
from pipeline.inputs import staging
from pipeline.protocol.messages import Failure
from pipeline.protocol.orders import Block
from pipeline.state.ledger import FailedRecord, Ledger

FIRST_TRIED = 100
_SHOWN = 3
_UNKNOWN, _SKIPPED, _PASSED, _FAILED = range(4)


class Failures:
    """An earlier failure stays open until its record has a new outcome."""

    def __init__(self, ledger: Ledger, run: int, target: str, base_row: int = 0) -> None:
        """A sync lists the failures of many passes under one run, each from its `base_row`."""
        self._ledger, self._run, self._target, self._base_row = ledger, run, target, base_row
        self._standing: dict[int, bytes] = {}
        self.standing = 0
        self.before: dict[int, bytes] = {}  # Of the rows under way that failed in an earlier try.
        self._closing: list[bytes] = []
        self._failed: dict[Block, list[Failure]] = {}
        self._shown = 0
        # What became of each row from the first whose fate is unknown. None once one has passed.
        self._fates: bytearray | None = bytearray()
        self._first_unknown = self._failed_in_a_row = 0
        self._first_failed: int | None = None

    def ended(self, rows: Sequence[int], tried: bool) -> None:
        self._note(rows, _PASSED if tried else _SKIPPED)

    def stand(self, rows: Sequence[int]) -> None:
        """These were not tried, as they are what failed before."""
        self._standing |= {self._base_row + row: self.before.pop(row) for row in rows}
        self.standing += len(rows)
        self._note(rows, _SKIPPED)

    def failed(self, block: Block, failures: Sequence[Failure]) -> None:
        self._failed.setdefault(block, []).extend(failures)
        for failure in failures:  # A folder that is away for a moment must not end the run.
            if failure.is_passing:
                self.before.pop(failure.row, None)
                self._note([failure.row], _SKIPPED)
        if rows := [failure.row for failure in failures if not failure.is_passing]:
            self._note(rows, _FAILED)

    def go_on_regardless(self) -> None:
        self._fates = None

    def save(self) -> None:
        """Raises if the first records that were tried have all failed."""
        if self._closing:
            self._ledger.close_failures(self._target, self._closing)
        if self._standing:
            self._ledger.adopt_failures(self._target, self._run, self._standing)
        for block, failures in self._failed.items():
            self._ledger.add_failures(records := self._described(block, failures))
            for record in records[: _SHOWN - self._shown]:
                self._shown += 1
                log.warn(
                    f"{record.subject} failed in {record.stage}: {record.error.splitlines()[0]}"
                )
        self._closing, self._failed, self._standing = [], {}, {}
        if self._all_fail():
            row = self._base_row + (self._first_failed or 0)
            first = next(each for each in self._ledger.failures(self._run) if each.row == row)
            raise StoppedEarly(
                f"Stopped early: the first {FIRST_TRIED} records tried all failed. The first, "
                f"{first.subject}, failed in {first.stage}: {first.error}\n{first.traceback}"
            )

    def _note(self, rows: Sequence[int], fate: int) -> None:
        again = (
            {row: self.before.pop(row) for row in rows if row in self.before} if self.before else {}
        )
        if fate != _FAILED:
            self._closing += again.values()
        if (fates := self._fates) is not None:
            base = self._first_unknown
            fates += bytes(max(0, max(rows) - base + 1 - len(fates)))
            for row in rows:
                fates[row - base] = _SKIPPED if row in again else fate

    def _all_fail(self) -> bool:
        if self._fates is None:
            return False
        known = self._fates.partition(bytes([_UNKNOWN]))[0]
        if self._first_failed is None and _FAILED in known:
            self._first_failed = self._first_unknown + known.index(_FAILED)
        tried = known.replace(bytes([_SKIPPED]), b"")[: FIRST_TRIED - self._failed_in_a_row]
        del self._fates[: len(known)]
        self._first_unknown += len(known)
        if _PASSED in tried:
            self.go_on_regardless()
            return False
        self._failed_in_a_row += len(tried)
        return self._failed_in_a_row == FIRST_TRIED

    def _described(self, block: Block, failures: list[Failure]) -> list[FailedRecord]:
        staged, index = staging.load_records(block), staging.load_index(block)
        return [
            FailedRecord(
                run=self._run,
                row=self._base_row + failure.row,
                target=self._target,
                digest=index.digest(at := failure.row - block.first_row),
                file=staged.files[at],
                line=staged.lines[at],
                key=_extended_json(index.keys[at]),
                stage=failure.stage,
                error=log.hide_passwords(failure.error) or "(no message)",
                traceback=log.hide_passwords(failure.traceback),
                folder=os.fsencode(block.folder),
                record=staged.for_retry(at, index),
                fingerprint=None if failure.is_passing else index.fingerprints[at],
            )
            for failure in sorted(failures, key=lambda each: each.row)
        ]


def _extended_json(key: Any) -> str:
    from bson import json_util

    options = json_util.RELAXED_JSON_OPTIONS.with_options(uuid_representation=4)
    return json_util.dumps(key, json_options=options)
