"""Runs one batch on the device, and finds out what is to happen if that fails."""

import contextlib
import threading
import time
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from pipeline.core.errors import Blame, RetryLater, Surroundings, describe, user_traceback
from pipeline.mongo.client import as_fatal
from pipeline.policy.batching import Entry
from pipeline.policy.blame import split
from pipeline.policy.recovery import Fault, Remedy, remedy_for
from pipeline.protocol.messages import Poisoned
from pipeline.records.columns import BatchItems, checked_columns, rows_of
from pipeline.workers.attempts import Attempts, blame_for, one_each
from pipeline.workers.consumers.entries import fail_entry, hand_back, runs_of
from pipeline.workers.consumers.model import Model
from pipeline.workers.consumers.reuse import Reuse
from pipeline.workers.context import Context
from pipeline.workers.runtimes import faults


class Called(NamedTuple):
    seconds: float = 0.0
    fault: Fault | None = None
    not_run: Sequence[Entry] = ()


class BatchRunner:
    def __init__(self, context: Context, model: Model, reuse: Reuse) -> None:
        self._context, self._model, self._reuse = context, model, reuse
        surroundings = Surroundings(self._blame, context.notice_once)
        self.attempts = Attempts(context.job, context.role.stage, surroundings, context.patience)
        self._takes_turns = not context.info.thread_safe
        self.one_call = threading.Lock() if self._takes_turns else contextlib.nullcontext()
        self.may_overlap = True  # Whether another call may start before this one's results are in.
        self.stacks_in_place = False  # Whether `pipeline.stack` has spared a batch a large copy.

    def call(self, entries: Sequence[Entry]) -> Called:
        runtime, slot = self._model.runtime, self._context.board.slot
        runs = runs_of(entries)
        try:
            with self.one_call, self._context.patience.turn():
                started = time.monotonic()
                slot.show(chain.from_iterable(owner.marks_of(run) for owner, run in runs))
                items = BatchItems(chain.from_iterable(owner.take(run) for owner, run in runs))
                runtime.before_infer(self._takes_turns)
                try:
                    returned = self.attempts.infer(items, self._context.role.stores)
                    finished, not_run, fetch = self._collect(entries, returned)
                except BaseException:
                    runtime.settle()
                    raise
            runs = runs if len(finished) == len(entries) else runs_of(finished)
            fetched, in_columns = fetch(), isinstance(returned, Mapping)
            if any(owner.digests for owner, _ in runs):
                self._reuse.computed(finished, rows_of(fetched[0]) if in_columns else fetched)
            hand_back(runs, fetched, in_columns)
        except RetryLater as later:
            self._context.patience.refused(later)
            return Called(not_run=entries)
        except BaseException as error:
            self.exit_if_poisoned(error)
            if fatal := as_fatal(error):
                raise fatal from None
            slot.clear()
            text = describe(error)
            is_memory, is_doubtful = faults.is_out_of_memory(error), faults.is_doubtful(text)
            return Called(fault=Fault(text, user_traceback(error), is_memory, is_doubtful))
        self.stacks_in_place |= items.was_stacked_in_place
        self.attempts.passed(len(entries) - len(not_run))
        return Called(time.monotonic() - started, not_run=not_run)

    def recover(
        self, entries: Sequence[Entry], fault: Fault, was_alone: bool, was_crowded: bool
    ) -> tuple[Remedy, list[Sequence[Entry]]]:
        """The remedy, and the groups to try next. There are none once a record has been failed."""
        model = self._model
        may_fit_later = False
        if fault.is_out_of_memory:
            model.runtime.release_cache()
            is_crowded = len(entries) == 1 and (was_crowded or bool(model.taken_by_others()))
            may_fit_later = is_crowded and model.could_ever_fit(fault.error)
        remedy = remedy_for(fault, len(entries), was_alone, may_fit_later)
        if remedy is Remedy.SHRINK:
            return remedy, split(entries)
        if remedy is Remedy.WAIT_FOR_ROOM:
            model.wait_for_room()
        if remedy in (Remedy.WAIT_FOR_ROOM, Remedy.RETRY_ALONE):
            return remedy, [entries]
        if remedy is not Remedy.NARROW_DOWN:
            _, _, assignment, position = entries[0]
            error = fault.error
            if remedy is Remedy.FAIL_AS_TOO_LARGE:
                error = faults.too_large(model.device.label, error)
            assignment.fail_record(assignment.owners[position], error, fault.traceback)
        return remedy, self.attempts.failed(entries, fault.error)

    def exit_if_poisoned(self, error: BaseException) -> None:
        if self._model.runtime.is_ruined(error):
            self._context.last_words(Poisoned(describe(error), user_traceback(error)))

    def _collect(
        self, entries: Sequence[Entry], returned: Any
    ) -> tuple[Sequence[Entry], Sequence[Entry], Any]:
        """The entries that have results, those that were not run, and what fetches the results."""
        runtime = self._model.runtime
        if isinstance(returned, Mapping):
            # Columns wait for the rest of their chunks. A built-in job's are new each time.
            columns = checked_columns(returned, len(entries))
            return entries, (), runtime.collect([columns], reused=not self._context.info.lean)
        results = one_each("infer", returned, len(entries))
        finished, results, not_run = self.attempts.sort_out(entries, results, fail_entry)
        return finished, not_run, runtime.collect(results, self._takes_turns and self.may_overlap)

    def _blame(self, error: BaseException) -> Blame:
        return Blame.FATAL if self._model.runtime.is_ruined(error) else blame_for(error)
