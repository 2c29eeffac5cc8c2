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
_UNKNOWN, _SKIPPED, _PASSED, _FAILED = range(4)  # A row's fate, which is kept in one byte.


class _FirstTries:
    """Tells whether the first records that were tried all failed, in the order of the input.

    Outcomes come in any order, so a row counts only once the fates of all earlier rows are known.
    """

    def __init__(self) -> None:
        self._fates = bytearray()  # One for each row, starting at `_first_unknown`.
        self._first_unknown = self._failed = 0
        self.first_failed_row: int | None = None
        self.has_one_passed = False

    def note(self, rows: Sequence[int], fate: int) -> None:
        fates, base = self._fates, self._first_unknown
        missing = max(rows, default=-1) + 1 - base - len(fates)
        fates += bytes(max(0, missing))
        for row in rows:
            fates[row - base] = fate

    def have_all_failed(self) -> bool:
        known = self._fates.partition(bytes([_UNKNOWN]))[0]
        if self.first_failed_row is None and _FAILED in known:
            self.first_failed_row = self._first_unknown + known.index(_FAILED)
        del self._fates[: len(known)]
        self._first_unknown += len(known)
        tried = known.replace(bytes([_SKIPPED]), b"")[: FIRST_TRIED - self._failed]
        self.has_one_passed = _PASSED in tried
        self._failed += tried.count(_FAILED)
        return self._failed == FIRST_TRIED


class Failures:
    """An earlier failure stays open until its record has a new outcome."""

    def __init__(
        self, ledger: Ledger, run: int, target: str, base_row: int, may_stop_early: bool
    ) -> None:
        """A sync lists the failures of many passes under one run, each from its `base_row`."""
        self._ledger, self._run, self._target, self._base_row = ledger, run, target, base_row
        self.earlier: dict[int, bytes] = {}  # The rows under way with open failures: their digests.
        self.carried_over = 0
        self._first_tries = _FirstTries() if may_stop_early else None
        self._shown = 0
        # `save` writes these three to the ledger.
        self._to_close: list[bytes] = []
        self._to_adopt: dict[int, bytes] = {}
        self._to_add: dict[Block, list[Failure]] = {}

    def ended(self, rows: Sequence[int], tried: bool) -> None:
        self._note(rows, _PASSED if tried else _SKIPPED)

    def carry_over(self, rows: Sequence[int]) -> None:
        """List earlier failures under this run. Their records are unchanged, and were not tried."""
        self._to_adopt |= {self._base_row + row: self.earlier.pop(row) for row in rows}
        self.carried_over += len(rows)
        self._note(rows, _SKIPPED)

    def failed(self, block: Block, failures: Sequence[Failure]) -> None:
        self._to_add.setdefault(block, []).extend(failures)
        for failure in failures:
            if failure.is_passing:  # A folder that is away for a moment must not end the run.
                self.earlier.pop(failure.row, None)
                self._note([failure.row], _SKIPPED)
            else:
                self._note([failure.row], _FAILED)

    def save(self) -> None:
        """Raises `StoppedEarly` if the first records that were tried have all failed."""
        if self._to_close:
            self._ledger.close_failures(self._target, self._to_close)
        if self._to_adopt:
            self._ledger.adopt_failures(self._target, self._run, self._to_adopt)
        for block, failures in self._to_add.items():
            records = self._described(block, failures)
            self._ledger.add_failures(records)
            for record in records[: _SHOWN - self._shown]:
                self._shown += 1
                log.warn(
                    f"{record.subject} failed in {record.stage}: {record.error.splitlines()[0]}"
                )
        self._to_close, self._to_adopt, self._to_add = [], {}, {}
        if (tries := self._first_tries) is None:
            return
        if tries.have_all_failed():
            row = self._base_row + (tries.first_failed_row or 0)
            first = next(each for each in self._ledger.failures(self._run) if each.row == row)
            raise StoppedEarly(
                f"Stopped early: the first {FIRST_TRIED} records tried all failed. The first, "
                f"{first.subject}, failed in {first.stage}: {first.error}\n{first.traceback}"
            )
        if tries.has_one_passed:
            self._first_tries = None

    def _note(self, rows: Sequence[int], fate: int) -> None:
        retried = {}
        if self.earlier:
            retried = {row: self.earlier.pop(row) for row in rows if row in self.earlier}
        if fate != _FAILED:
            self._to_close += retried.values()
        if self._first_tries:
            self._first_tries.note(rows, fate)
            # A record that failed in an earlier run says nothing of whether the job works now.
            self._first_tries.note(list(retried), _SKIPPED)

    def _described(self, block: Block, failures: list[Failure]) -> list[FailedRecord]:
        staged, index = staging.load_records(block), staging.load_index(block)
        records = []
        for failure in sorted(failures, key=lambda each: each.row):
            at = failure.row - block.first_row
            record = FailedRecord(
                run=self._run,
                row=self._base_row + failure.row,
                target=self._target,
                digest=index.digest(at),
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
            records.append(record)
        return records


def _extended_json(key: Any) -> str:
    from bson import json_util

    options = json_util.RELAXED_JSON_OPTIONS.with_options(uuid_representation=4)
    return json_util.dumps(key, json_options=options)
