"""The infer stage: one consumer per device, which gathers items and runs batches on lanes."""

import contextlib
import math
import queue
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

from pipeline.core.errors import describe, user_traceback
from pipeline.definition.batched.joiner import sort_out
from pipeline.mongo.client import as_fatal
from pipeline.policy.batching import Batch, Entry
from pipeline.policy.blame import split
from pipeline.policy.turns import PriorityWindows
from pipeline.protocol.messages import Cores, Credit, Drain, Instruction, Poisoned, Task
from pipeline.protocol.stages import Priority
from pipeline.records.columns import as_tensors, checked_columns, has_spared_a_copy
from pipeline.workers.assignment import Assignment
from pipeline.workers.attempts import Attempts, is_no_records_fault, one_each
from pipeline.workers.context import Context, Handler
from pipeline.workers.entries import assignment_of, fail_entry, hand_back, runs_of
from pipeline.workers.model import Model
from pipeline.workers.pace import Pace
from pipeline.workers.runtimes import faults

_REPORT_SECONDS = 0.25
# A built-in network sorts each batch and bounds its own memory, so a chunk this large can stay in
# order, and be handled in slices.
_ENOUGH_FOR_A_MEAN = 1024


class Turn(NamedTuple):
    batch: Batch
    asked: int = 0  # The budget it was cut by; 0 for a retry.
    alone: bool = False  # No other lane runs meanwhile.
    priority: Priority = Priority.BULK
    is_short: bool = False  # For urgent work's sake, so it says nothing of the budget.


class Fault(NamedTuple):
    """An error as text alone: the exception would keep its batch's tensors alive."""

    error: str
    traceback: str
    out_of_memory: bool


class Infer(Handler):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._model = Model(context)
        self._attempts = Attempts(
            context,
            lambda error: is_no_records_fault(error) or self._model.runtime.is_ruined(error),
        )
        self._pace = Pace(context.role, self._attempts.one_at_a_time, time.monotonic())
        self._infer: Callable[[list[Any]], Any] = self.job.infer
        if self.info.lean and context.role.stores:
            self._infer = self.job._columns
        elif self.info.lean:
            self._infer = lambda inputs: as_tensors(self.job._columns(inputs))
        self._one_call = contextlib.nullcontext() if self.info.thread_safe else threading.Lock()
        self._may_overlap = self._model.on_gpu or self._pace.lanes > 1
        self._arrivals: queue.SimpleQueue[Task] = queue.SimpleQueue()

        self._changed = threading.Condition()  # Guards all that follows, and the pace.
        self._turns = PriorityWindows()
        self._first: deque[Turn] = deque()  # Retries, and batches that must run alone.
        self._lanes = self._running = self._received = self._held = self._finished = 0
        self._draining = self._exclusive = False
        self._busy_seconds = self._busy_at = self._reported_at = 0.0
        self._reported = Credit()
        self._free_bytes, self._footprint = 0, (0, 1.0)

        sys.setswitchinterval(0.001)  # A lane that the device has answered should not wait long.
        context.start_thread(self._admit_forever)
        with self._changed:
            self._report()

    def accept(self, message: Instruction) -> None:
        if isinstance(message, Task):
            self._arrivals.put(message)
            return
        with self._changed:
            if isinstance(message, Drain):
                self._draining = message.on
            elif isinstance(message, Cores):
                self._pace.cores = message.count
            self._changed.notify_all()

    def _admit_forever(self) -> None:
        while True:
            tasks = [self._arrivals.get()]
            # `length` may use what `infer` uses, such as a tokenizer.
            with self._one_call if "length" in self.info.hooks else contextlib.nullcontext():
                tasks += [self._arrivals.get() for _ in range(self._arrivals.qsize())]
                for task in tasks:
                    self._admit(Assignment(self.context, task))
            self.context.board.slot.clear()

    def _admit(self, assignment: Assignment) -> None:
        now, count = time.monotonic(), len(assignment.items)
        if self.info.lean:
            sizes = self.job._lengths(assignment.items)
            if self._model.on_gpu and count >= _ENOUGH_FOR_A_MEAN:
                sizes = [-(-sum(sizes) // count)] * count
            entries = list(zip(sizes, repeat(now), repeat(assignment), range(count)))
        elif "length" in self.info.hooks:
            lengths = (self._length(assignment, position) for position in range(count))
            entries = [(length, now, assignment, at) for at, length in enumerate(lengths) if length]
        else:
            entries = list(zip(repeat(1), repeat(now), repeat(assignment), range(count)))
        assignment.left = len(entries)
        if not entries:
            self.context.channel.send(assignment.send_on())
        with self._changed:
            self._received += assignment.task.items
            self._held += len(entries)
            if entries:
                self._pace.arrived(entries)
            if assignment.task.isolated:
                groups = self._attempts.groups(entries, assignment.task.singly)
                self._first.extend(Turn(Batch(list(group)), alone=True) for group in groups)
            else:
                self._turns.windows[assignment.task.priority].add(entries)
            self._report()
            self._changed.notify_all()

    def _length(self, assignment: Assignment, position: int) -> int:
        self.context.board.slot.show_one(assignment.mark_of(position))
        try:
            return max(1, math.ceil(self.job.length(assignment.items[position])))
        except Exception as error:
            assignment.fail(position, error)
            return 0

    def _lane(self, number: int) -> None:
        runtime, threads = self._model.runtime, 0
        try:
            with runtime.lane():
                while True:
                    turn = self._next_turn(number)
                    if threads != self._pace.threads:
                        runtime.use_threads(threads := self._pace.threads)
                    self._take_turn(turn)
        except Exception as error:  # Another lane's fault can surface in any CUDA call of ours.
            self._exit_if_poisoned(error)
            raise

    def _exit_if_poisoned(self, error: BaseException) -> None:
        if self._model.runtime.is_ruined(error):
            self.context.last_words(Poisoned(describe(error), user_traceback(error)))

    def _next_turn(self, lane: int) -> Turn:
        with self._changed:
            while True:
                wait = None
                if lane >= self._pace.lanes or self._exclusive:
                    pass
                elif self._first:
                    if not (self._first[0].alone and self._running):
                        return self._begin(self._first.popleft())
                else:
                    turn, wait = self._cut(now := time.monotonic())
                    if turn and self._pace.needs_measuring(turn.batch):
                        self._first.append(turn._replace(alone=True))
                        continue
                    if turn:
                        return self._begin(turn)
                    self._pace.starved(now)
                    self._report(idle=not self._running and not len(self._turns))
                self._changed.wait(wait)

    def _cut(self, now: float) -> tuple[Turn | None, float | None]:
        """A batch, or else the seconds until a short one is due."""
        pace, turns, in_turn = self._pace, self._turns, not self.info.thread_safe
        window = turns.windows[priority := turns.next(now)]
        if in_turn and self._running and turns.patience(now):
            return None, None  # It would only wait for the lock, and a call behind it.
        asked, by_count = pace.budget, bool(pace.fixed_items)
        window.keeps_chunks_apart = has_spared_a_copy.is_set() and not (by_count or pace.is_mixed)
        budget = asked if by_count else turns.budget(priority, asked, now)
        at_once = priority is not Priority.BULK or len(window) < len(turns)
        batch, wait = window.take(budget, pace.span, self._draining or at_once, by_count), None
        if not batch and len(window) and not (self._running and (self._model.on_gpu or in_turn)):
            wait = window.oldest() + self.context.settings.device.flush_seconds - now
            batch = window.take(budget, pace.span, True, by_count) if wait <= 0 else None
        if not batch:
            return None, wait
        turns.begin(priority)
        return Turn(batch, asked, priority=priority, is_short=budget < asked), None

    def _begin(self, turn: Turn) -> Turn:
        self._count_busy_time()
        self._running += 1
        self._exclusive = turn.alone
        self._report()
        return turn

    def _take_turn(self, turn: Turn) -> None:
        model, batch = self._model, turn.batch
        measuring = turn.alone and turn.asked and model.on_gpu
        if measuring:
            model.runtime.start_measuring()
        seconds, clean = 0.0, True
        retries: list[Turn] = []
        ended: list[Entry] = []
        for entries in self._attempts.groups(batch.entries, singly=False):
            crowded = turn.alone and bool(model.taken_by_others())
            fault, spent, unfinished = self._call(entries)
            seconds += spent
            clean = clean and fault is None and not unfinished
            if again := self._recover(entries, fault, turn, crowded) if fault else []:
                retries += again
            elif unfinished:
                retries.append(Turn(Batch(unfinished)))
                ended += set(entries).difference(unfinished)
            else:
                ended += entries
        if turn.alone and not retries:
            model.stop_waiting()
        peak_bytes = model.runtime.peak_bytes() if measuring and clean else None
        for assignment in self._end_turn(
            turn, seconds if clean else None, peak_bytes, retries, ended
        ):
            self.context.channel.send(assignment.send_on())
        self.context.board.slot.clear()

    def _end_turn(
        self,
        turn: Turn,
        seconds: float | None,
        peak_bytes: int | None,
        retries: list[Turn],
        ended: list[Entry],
    ) -> list[Assignment]:
        """Returns the assignments that are complete."""
        complete = []
        with self._changed:
            for assignment, count in Counter(map(assignment_of, ended)).items():
                assignment.left -= count
                if not assignment.left:
                    complete.append(assignment)
            self._finished += len(ended)
            self._held -= len(ended)
            if peak_bytes is not None:
                self._pace.measured(turn.batch.padded, peak_bytes)
                self._reported_at = 0.0
            if seconds is not None and turn.asked:
                self._turns.finished(turn.priority, turn.batch, seconds)
                batch = turn.batch._replace(full=False) if turn.is_short else turn.batch
                self._pace.finished(batch, turn.asked, seconds, time.monotonic())
            self._pace.one_at_a_time = self._attempts.one_at_a_time
            self._first.extendleft(reversed(retries))
            self._count_busy_time()
            self._running -= 1
            self._exclusive = False
            self._report()
            self._changed.notify_all()
        return complete

    def _call(self, entries: Sequence[Entry]) -> tuple[Fault | None, float, list[Entry]]:
        """The fault, the seconds, and the entries that must run again through no fault."""
        runtime, slot = self._model.runtime, self.context.board.slot
        in_turn = not self.info.thread_safe
        runs, again = runs_of(entries), list[Entry]()
        returned: Any
        try:
            with self._one_call:
                started = time.monotonic()
                slot.show(chain.from_iterable(owner.marks_of(run) for owner, run in runs))
                items = list(chain.from_iterable(owner.take(run) for owner, run in runs))
                runtime.before_infer(in_turn)
                try:
                    if joiner := self._attempts.joiner:
                        entries, returned, again = sort_out(entries, joiner.run(items), fail_entry)
                        runs = runs if len(entries) == len(items) else runs_of(entries)
                    else:
                        returned = self._infer(items)
                    if in_columns := isinstance(returned, Mapping):
                        # They wait for the rest of their chunks. A lean job's are new each time.
                        columns = checked_columns(returned, len(entries))
                        fetch = runtime.collect([columns], reused=not self.info.lean)
                    else:
                        results = one_each("infer", returned, len(entries))
                        fetch = runtime.collect(results, reused=in_turn and self._may_overlap)
                except BaseException:
                    runtime.settle()
                    raise
            hand_back(runs, fetch(), in_columns)
        except BaseException as error:
            self._exit_if_poisoned(error)
            if fatal := as_fatal(error):
                raise fatal from None
            slot.clear()
            fault = Fault(describe(error), user_traceback(error), faults.is_out_of_memory(error))
            return fault, 0, []
        self._attempts.passed(len(entries))
        return None, time.monotonic() - started, again

    def _recover(
        self, entries: Sequence[Entry], fault: Fault, turn: Turn, crowded: bool
    ) -> list[Turn]:
        """What to try next. Nothing, if one record has been found at fault."""
        model = self._model
        if fault.out_of_memory:
            model.runtime.release_cache()
            if len(entries) > 1:
                if turn.asked:
                    with self._changed:
                        self._pace.overflowed(turn.batch)
                if self._pace.fixed_items:
                    self.context.notice(
                        "device.batch_size runs out of memory, so batches are split.", "size"
                    )
                return [Turn(Batch(list(half))) for half in split(entries)]
            if (
                turn.alone
                and (crowded or model.taken_by_others())
                and model.could_ever_fit(fault.error)
            ):
                model.wait_for_room()
            elif turn.alone and not turn.asked and faults.is_doubtful(fault.error):
                return self._convict(entries, fault)
            elif turn.alone and not turn.asked:
                fault = fault._replace(
                    error=f"It does not fit on {model.device.label} alone. {fault.error}"
                )
                return self._convict(entries, fault)
            return [Turn(Batch(list(entries)), alone=True)]
        if len(entries) == 1:
            return self._convict(entries, fault)
        return [Turn(Batch(list(group))) for group in self._attempts.failed(entries, fault.error)]

    def _convict(self, entries: Sequence[Entry], fault: Fault) -> list[Turn]:
        _, _, assignment, position = entries[0]
        assignment.fail_record(assignment.owners[position], fault.error, fault.traceback)
        self._attempts.failed(entries, fault.error)
        return []

    def _count_busy_time(self) -> None:
        now = time.monotonic()
        at_once = self._pace.lanes if self.info.thread_safe and not self._model.on_gpu else 1
        self._busy_seconds += (now - self._busy_at) * min(1, self._running / at_once)
        self._busy_at = now

    def _report(self, idle: bool = False) -> None:
        """Start lanes as they are needed, and tell the supervisor how much more we want."""
        pace, last, now = self._pace, self._reported, time.monotonic()
        while self._lanes < pace.lanes:
            self.context.start_thread(partial(self._lane, self._lanes))
            self._lanes += 1
        wanted = max(0, pace.items_to_hold - self._held)
        credit = last.items - (self._received - last.received)
        due = now - self._reported_at > _REPORT_SECONDS
        if due:
            room, self._free_bytes = self._model.room_bytes()
            self._footprint = self._model.footprint()
            pace.room_is(room)
            self._reported_at = now
        if due or (wanted > 0 >= credit) or (idle and last.finished != self._finished):
            self._count_busy_time()
            self._reported = Credit(
                wanted,
                self._received,
                self._busy_seconds,
                self._finished,
                pace.batch_items,
                pace.lanes,
                self._free_bytes,
                *self._footprint,
                choices=pace.choices if due else last.choices,
            )
            self.context.channel.send(self._reported)
