"""Follows a run's blocks from their Check until each of their records has an outcome."""

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import assert_never

from msgspec import Struct
from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.summary import TOKEN_KINDS, Summary
from pipeline.inputs.staging import load_index
from pipeline.protocol.messages import Ending, JoinTallies
from pipeline.protocol.orders import Check
from pipeline.records.texts import CUT_TEXTS, LACKING, TEXTS
from pipeline.runs.failures import Failures
from pipeline.scheduler import outcomes as heard
from pipeline.scheduler.feed import Feed
from pipeline.state.drops import remember_drops


class _UnderWay(Struct):
    check: Check
    left: int  # How many of the block's records have no outcome yet.


class Tracker:
    """Updates the summary's counts and the ledger's failures, in whatever order outcomes come."""

    def __init__(self, summary: Summary, failures: Failures) -> None:
        self.summary, self.failures = summary, failures
        self._blocks: list[_UnderWay] = []  # In the order of their rows.
        self._joins: JoinTallies = {}
        self._counts: Counter[str] = Counter()
        self.failed_removals = 0  # Records that have left the source, but whose results remain.

    @property
    def is_idle(self) -> bool:
        return not self._blocks

    @property
    def has_records_under_way(self) -> bool:
        """As opposed to removals."""
        return not all(each.check.block.gone for each in self._blocks)

    @property
    def unfinished(self) -> int:
        return sum(each.left for each in self._blocks)

    def put(self, feed: Feed, check: Check) -> None:
        bisect.insort(self._blocks, _UnderWay(check, check.block.count), key=_first_row)
        feed.check(check)

    def forget(self) -> None:
        self._blocks.clear()

    def follow(self, feed: Feed) -> list[Check]:
        """Take the feed's outcomes. Returns the checks whose records have all ended."""
        if not (outcomes := feed.take()):
            return []
        self._hear(feed, outcomes)
        self.failures.save()
        done = [each.check for each in self._blocks if not each.left]
        self._blocks = [each for each in self._blocks if each.left]
        return done

    def warn_of_empty_joins(self) -> None:
        for label, (asked, matched, hint) in self._joins.items():
            if asked and not matched:
                items = log.amount(asked, "item")
                log.warn(f"nothing matched in the join of {label}, for {items}. {hint}")
        self._joins.clear()

    def warn_of_unread_text(self) -> None:
        counts, self._counts = self._counts, Counter()
        if cut := counts[CUT_TEXTS]:
            log.warn(
                f"the model read only the start of {log.amount(cut, 'long text')}. With embed, "
                "--option passage_tokens=N has all of a text read."
            )
        for name, count in counts.items():
            if name.startswith(LACKING) and count >= counts[TEXTS]:
                log.warn(f"no record that was run has the field {name.removeprefix(LACKING)!r}.")

    def _hear(self, feed: Feed, outcomes: Iterable[heard.Outcome]) -> None:
        for outcome in outcomes:
            match outcome:
                case heard.Ended(Ending.FAILED_BEFORE, rows):
                    self._count("failed", rows)
                    self.failures.carry_over(rows)
                case heard.Ended(Ending.DELETED, rows):
                    self._count(Ending.DROPPED, rows)
                    self.failures.ended(rows, tried=True)
                case heard.Ended(how, rows):
                    if how is Ending.DROPPED:
                        _remember_drops(self._holder(rows[0]).check, rows)
                    self._count(how, rows)
                    self.failures.ended(rows, tried=how in (Ending.STORED, Ending.DROPPED))
                case heard.Failed(failures):
                    rows = [failure.row for failure in failures]
                    self.failures.failed(self._holder(rows[0]).check.block, failures)
                    self._count("failed", rows)
                case heard.FailedBefore(digests):
                    self.failures.earlier |= digests
                case heard.Lost(rows):
                    check = self._holder(rows[0]).check
                    # Some of these may have been written since the collection was surveyed.
                    survey = replace(check.survey, empty=False, parts=True)
                    feed.check(replace(check, survey=survey, force=True, rows=rows))
                case heard.Joined(tallies):
                    for label, (asked, matched, hint) in tallies.items():
                        asked_before, matched_before, _ = self._joins.get(label, (0, 0, ""))
                        self._joins[label] = asked_before + asked, matched_before + matched, hint
                case heard.Counted(counts):
                    self._counts += counts
                    self.summary.reused += counts["reused"]
                    if counts.keys() & TOKEN_KINDS:
                        self.summary.add_tokens(counts)
                case heard.Returned() | heard.Reply() | heard.Found():
                    raise AssertionError(f"A feed of checks heard {outcome}")
                case _:
                    assert_never(outcome)

    def _count(self, name: str, rows: Sequence[int]) -> None:
        """Add the rows to a count. In a block of records that are gone, a drop is a removal."""
        first = self._holder(rows[0])
        if not first.check.block.gone:
            setattr(self.summary, name, getattr(self.summary, name) + len(rows))
        elif name == Ending.DROPPED:
            self.summary.removed += len(rows)
        elif name == "failed":
            self.summary.failed += len(rows)
            self.summary.records += len(rows)
            self.failed_removals += len(rows)
        if rows[-1] in first.check.block.rows:
            first.left -= len(rows)
        else:  # The duplicates among the early blocks come in one outcome that spans blocks.
            for row in rows:
                self._holder(row).left -= 1

    def _holder(self, row: int) -> _UnderWay:
        """The block that the row is in."""
        return self._blocks[bisect.bisect_right(self._blocks, row, key=_first_row) - 1]


def _remember_drops(check: Check, rows: Sequence[int]) -> None:
    if check.drops and not check.block.gone:
        index = load_index(check.block)
        places = [row - check.block.first_row for row in rows]
        remember_drops(check.drops, ((index.digest(at), index.fingerprints[at]) for at in places))


def _first_row(each: _UnderWay) -> int:
    return each.check.block.first_row
