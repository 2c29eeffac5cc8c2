"""The consumer of a GPU or the CPU: it pools items, cuts batches, and runs them on lanes."""

import contextlib
import math
import sys
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.core.errors import RetryLater
from pipeline.definition.built_in import built_in_of
from pipeline.policy.batching import Batch, Entry
from pipeline.policy.blame import split
from pipeline.policy.recovery import Fault, Remedy
from pipeline.policy.turns import PriorityWindows
from pipeline.protocol.messages import Cores, Credit, Drain, Instruction, Task
from pipeline.protocol.stages import Priority
from pipeline.workers.assignment import Assignment
from pipeline.workers.consumers.base import Consumer
from pipeline.workers.consumers.batches import BatchRunner
from pipeline.workers.consumers.model import Model
from pipeline.workers.consumers.pace import Pace
from pipeline.workers.context import Context

# A built-in network sorts each batch and bounds its own memory, so a chunk this large can stay in
# order, and be handled in slices.
_ENOUGH_FOR_A_MEAN = 1024


class Turn(NamedTuple):
    """A batch that a lane is to run."""

    batch: Batch
    asked: int = 0  # The budget that it was cut by. A retry has none.
    alone: bool = False  # No other lane runs meanwhile.
    priority: Priority = Priority.BULK
    is_short: bool = False  # It was cut short for urgent work, so it says nothing of the budget.


class DeviceConsumer(Consumer):
    """The lock also guards the pace, the windows and the lanes' state."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._model = Model(context)
        self._runner = BatchRunner(context, self._model, self.reuse)
        self._attempts = self._runner.attempts
        self._pace = Pace(context.role, self._attempts.one_at_a_time, time.monotonic())
        self._runner.may_overlap = self._model.on_gpu or self._pace.lanes > 1
        self._turns = PriorityWindows()
        self._first: deque[Turn] = deque()  # Retries, and batches that must run alone.
        self._lanes = self._running = 0
        self._is_draining = self._is_exclusive = False
        self._slow_figures = Credit()
        sys.setswitchinterval(0.001)  # A lane that the device has answered should not wait long.
        self.start()

    @property
    def items_to_hold(self) -> int:
        return self._pace.items_to_hold

    @property
    def busy_share(self) -> float:
        at_once = self._pace.lanes if self.info.thread_safe and not self._model.on_gpu else 1
        return min(1, self._running / at_once)

    def figures(self, is_due: bool) -> Credit:
        if is_due:
            room, free_bytes = self._model.room_bytes()
            self._pace.room_is(room)
            held_bytes, load = self._model.footprint()
            self._slow_figures = Credit(
                free_bytes=free_bytes,
                held_bytes=held_bytes,
                device_load=load,
                choices=self._pace.choices,
            )
        pace = self._pace
        return replace(self._slow_figures, batch_size=pace.batch_items, streams=pace.lanes)

    def report(self, is_idle: bool = False, at_once: bool = False) -> None:
        while self._lanes < self._pace.lanes:
            self.context.start_thread(partial(self._lane, self._lanes))
            self._lanes += 1
        super().report(is_idle, at_once)

    def accept(self, message: Instruction) -> None:
        if isinstance(message, Task):
            return super().accept(message)
        with self.lock:
            if isinstance(message, Drain):
                self._is_draining = message.on
            elif isinstance(message, Cores):
                self._pace.cores = message.count
            self.lock.notify_all()

    def admit(self, first: Task | Assignment) -> None:
        # `length` may use what `infer` uses, such as a tokenizer.
        with self._runner.one_call if "length" in self.info.hooks else contextlib.nullcontext():
            super().admit(first)

    def entries_of(self, assignment: Assignment, now: float) -> list[Entry]:
        count = len(assignment.items)
        if self.info.lean and (built_in := built_in_of(self.job)):
            sizes = built_in.lengths(assignment.items)
            if self._model.on_gpu and count >= _ENOUGH_FOR_A_MEAN:
                sizes = [math.ceil(sum(sizes) / count)] * count
            return list(zip(sizes, repeat(now), repeat(assignment), range(count)))
        if "length" not in self.info.hooks:
            return super().entries_of(assignment, now)
        lengths = (self._length(assignment, position) for position in range(count))
        return [(length, now, assignment, at) for at, length in enumerate(lengths) if length]

    def enqueue(self, task: Task, entries: list[Entry]) -> None:
        if entries:
            self._pace.arrived(entries)
        if task.isolated:
            groups = self._attempts.groups(entries, task.singly)
            self._first.extend(Turn(Batch(list(group)), alone=True) for group in groups)
        else:
            self._turns.windows[task.priority].add(entries)

    def _length(self, assignment: Assignment, position: int) -> int:
        """0 for an item whose `length` raises, which fails it."""
        slot, item = self.context.board.slot, assignment.items[position]

        def call() -> int:
            slot.show_one(assignment.mark_of(position))
            return max(1, math.ceil(self.job.length(item)))

        try:
            try:
                return call()
            except RetryLater as later:
                self.context.patience.refused(later)
                return self.context.patience.call(call)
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
            self._runner.exit_if_poisoned(error)
            raise

    def _next_turn(self, lane: int) -> Turn:
        with self.lock:
            while True:
                turn, wait = None, None
                if lane < self._pace.lanes and not self._is_exclusive:
                    turn, wait = self._available_turn()
                if turn:
                    self.count_busy_time()
                    self._running += 1
                    self._is_exclusive = turn.alone
                    self.report()
                    return turn
                self.lock.wait(wait)

    def _available_turn(self) -> tuple[Turn | None, float | None]:
        """A turn, or else the most seconds to wait before looking again."""
        if not self._first:
            turn, wait = self._cut(now := time.monotonic())
            if turn is None:
                self._pace.starved(now)
                self.report(is_idle=not self._running and not len(self._turns))
            if turn is None or not self._pace.needs_measuring(turn.batch):
                return turn, wait
            self._first.append(turn._replace(alone=True))
        must_wait = self._first[0].alone and self._running
        return None if must_wait else self._first.popleft(), None

    def _cut(self, now: float) -> tuple[Turn | None, float | None]:
        """A batch, or else the seconds until a short one is due."""
        pace, turns, takes_turns = self._pace, self._turns, not self.info.thread_safe
        window = turns.windows[priority := turns.next(now)]
        if takes_turns and self._running and turns.patience(now):
            return None, None  # The batch would only wait for the running one, ahead of any call.
        asked, by_count = pace.budget, bool(pace.fixed_items)
        window.keeps_chunks_apart = self._runner.stacks_in_place and not (by_count or pace.is_mixed)
        budget = asked if by_count else turns.budget(priority, asked, now)
        is_urgent = priority is not Priority.BULK or len(window) < len(turns)
        batch, wait = window.take(budget, pace.span, self._is_draining or is_urgent, by_count), None
        is_device_taken = self._running and (self._model.on_gpu or takes_turns)
        if not batch and len(window) and not is_device_taken:
            wait = window.oldest() + self.context.settings.device.flush_seconds - now
            batch = window.take(budget, pace.span, True, by_count) if wait <= 0 else None
        if not batch:
            return None, wait
        turns.begin(priority)
        return Turn(batch, asked, priority=priority, is_short=budget < asked), None

    def _take_turn(self, turn: Turn) -> None:
        model = self._model
        is_measured = turn.alone and turn.asked and model.on_gpu
        if is_measured:
            model.runtime.start_measuring()
        seconds, is_clean = 0.0, True
        retries: list[Turn] = []
        ended: list[Entry] = []
        for entries in self._attempts.groups(turn.batch.entries, singly=False):
            was_crowded = turn.alone and bool(model.taken_by_others())
            called = self._runner.call(entries)
            seconds += called.seconds
            is_clean = is_clean and not (called.fault or called.not_run)
            if called.fault and (again := self._retries(entries, called.fault, turn, was_crowded)):
                retries += again
            elif called.not_run:
                # If none ran, the whole batch may be over a server's limit.
                ways = 2 if len(called.not_run) == len(entries) else 1
                retries += [Turn(Batch(list(each))) for each in split(called.not_run, ways=ways)]
                ended += set(entries).difference(called.not_run)
            else:
                ended += entries
        if turn.alone and not retries:
            model.stop_waiting()
        peak_bytes = model.runtime.peak_bytes() if is_measured and is_clean else None
        with self.lock:
            complete = self.count_ended(ended)
            self._end_turn(turn, seconds if is_clean else None, peak_bytes, retries)
        for assignment in complete:
            self.context.channel.send(assignment.send_on())
        self.context.board.slot.clear()

    def _retries(
        self, entries: Sequence[Entry], fault: Fault, turn: Turn, was_crowded: bool
    ) -> list[Turn]:
        was_alone = turn.alone and not turn.asked
        remedy, groups = self._runner.recover(entries, fault, was_alone, was_crowded)
        if remedy is Remedy.SHRINK and turn.asked:
            with self.lock:
                self._pace.overflowed(turn.batch)
        if remedy is Remedy.SHRINK and self._pace.fixed_items:
            self.context.notice_once("device.batch_size runs out of memory, so batches are split.")
        alone = remedy in (Remedy.RETRY_ALONE, Remedy.WAIT_FOR_ROOM)
        return [Turn(Batch(list(group)), alone=alone) for group in groups]

    def _end_turn(
        self, turn: Turn, seconds: float | None, peak_bytes: int | None, retries: list[Turn]
    ) -> None:
        """`seconds` is None if some call did not go through, so that its time tells nothing."""
        if peak_bytes is not None:
            self._pace.measured(turn.batch.padded, peak_bytes)
        if seconds is not None and turn.asked:
            self._turns.finished(turn.priority, turn.batch, seconds)
            batch = turn.batch._replace(full=False) if turn.is_short else turn.batch
            self._pace.finished(batch, turn.asked, seconds, time.monotonic())
        self._pace.one_at_a_time = self._attempts.one_at_a_time
        self._first.extendleft(reversed(retries))
        self.count_busy_time()
        self._running -= 1
        self._is_exclusive = False
        self.report(at_once=peak_bytes is not None)
        self.lock.notify_all()
