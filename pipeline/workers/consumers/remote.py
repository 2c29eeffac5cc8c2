"""The consumer of an async `infer`: it keeps a sliding window of calls to a remote model."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

from pipeline.core.errors import BadRecord, RetryLater, Surroundings
from pipeline.definition.built_in import built_in_of
from pipeline.mongo.client import as_fatal
from pipeline.policy.batching import Entry
from pipeline.policy.blame import split
from pipeline.policy.concurrency.limiter import REASONS, Limiter, Ticket
from pipeline.protocol.messages import Choice, Credit, Instruction, RemoteFigures, Task, Withdraw
from pipeline.workers.assignment import Assignment
from pipeline.workers.attempts import Attempts, blame_for, one_each
from pipeline.workers.consumers.base import Consumer
from pipeline.workers.consumers.blocking import BlockingWatch
from pipeline.workers.consumers.early import FinishedRecords
from pipeline.workers.consumers.entries import assignment_of, fail_entry, hand_back, runs_of
from pipeline.workers.consumers.model import Model
from pipeline.workers.consumers.refusals import Refusals
from pipeline.workers.consumers.waiting import WaitingEntries
from pipeline.workers.context import Context

_FLUSH_SECONDS = 0.25
_STARTS_A_TURN = 64  # Then the loop reads what has been answered, which may be refusals.
_SPARE_ITEMS = 256


class RemoteConsumer(Consumer):
    """One thread runs the event loop. The lock guards the queues and the limiter."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        limits, size = context.settings.limits, context.settings.device.batch_size
        most = None if limits.calls_at_once == "auto" else limits.calls_at_once
        self._limiter = Limiter(
            time.monotonic(), most, limits.calls_per_minute, limits.call_seconds
        )
        self._items_a_call = 1 if size == "auto" or self.info.lean or self.info.writes_raw else size
        self._waiting, self._finished_records = (
            WaitingEntries(self._items_a_call),
            FinishedRecords(),
        )
        self._timed_out: set[Entry] = set()
        self._refusals = Refusals()
        self._started_at: dict[asyncio.Task[None], float] = {}  # The oldest call comes first.
        self._is_wanted: dict[int, bool] = {}  # For each task in hand.
        self._calls: dict[asyncio.Task[None], Sequence[Entry]] = {}
        self._refused_since: float | None = None
        self._cause = ""
        self._is_starved = True
        self._built_in = built_in_of(self.job)
        surroundings = Surroundings(blame_for, context.notice_once)
        self._attempts = Attempts(self.job, "infer", surroundings, context.patience)
        is_loaded: queue.SimpleQueue[bool] = queue.SimpleQueue()
        context.start_thread(lambda: asyncio.run(self._serve(is_loaded)))
        is_loaded.get()
        self.start()

    @property
    def items_to_hold(self) -> int:
        return self._items_a_call * (2 * self._limiter.planned + _SPARE_ITEMS)

    @property
    def busy_share(self) -> float:
        limiter = self._limiter
        return min(1.0, limiter.in_flight / int(limiter.limit)) if self._is_starved else 1.0

    def figures(self, is_due: bool) -> Credit:
        limiter, at_once = self._limiter, int(self._limiter.limit)
        return Credit(
            batch_size=self._items_a_call,
            streams=at_once,
            choices=[Choice("calls at once", at_once, REASONS[limiter.bound])],
            remote=RemoteFigures(at_once, limiter.in_flight, limiter.refusals, limiter.bound),
        )

    def accept(self, message: Instruction) -> None:
        with self.lock:
            if isinstance(message, Task):
                self._is_wanted[message.id] = True
            elif isinstance(message, Withdraw):
                self._is_wanted |= dict.fromkeys(message.tasks & self._is_wanted.keys(), False)
                self._loop.call_soon_threadsafe(self._withdraw, message)
        super().accept(message)

    def enqueue(self, task: Task, entries: list[Entry]) -> None:
        self._waiting.add(task.priority, entries)
        self._loop.call_soon_threadsafe(self._changed.set)

    def admitted(self, assignment: Assignment, waiting: Iterable[Entry]) -> None:
        self._finished_records.admit(assignment, waiting)
        if not assignment.left:
            del self._is_wanted[assignment.task.id]

    def have_ended(self, entries: list[Entry]) -> None:
        self._finished_records.have_ended(entries)

    async def _serve(self, is_loaded: "queue.SimpleQueue[bool]") -> None:
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        Model(self.context)  # It is loaded here, as a client may bind itself to a loop.
        watch = BlockingWatch(self.context, self._loop, threading.get_ident(), self._calls)
        self.context.start_thread(watch.watch_forever)
        is_loaded.put(True)
        flush_at = 0.0
        while True:
            self._changed.clear()
            with self.lock:
                now = time.monotonic()
                self._drop_what_is_withdrawn()
                wait = self._start_calls(now)
                if now >= flush_at:
                    flush_at = now + _FLUSH_SECONDS
                    self._flush(now)
            watch.has_calls(bool(self._calls))
            if self._finished_records.has_unsent or self._refused_since:
                wait = min(wait, flush_at - now)
            timer = None if math.isinf(wait) else self._loop.call_later(wait, self._changed.set)
            await self._changed.wait()
            if timer:
                timer.cancel()

    def _start_calls(self, now: float) -> float:
        """Returns the most seconds until it should be asked again."""
        self.count_busy_time()
        for _ in range(_STARTS_A_TURN):
            due_in = self._waiting.seconds_until_due(now)
            self._is_starved = due_in > 0
            if wait := self._limiter.seconds_until_start(now):
                return wait if self._calls else max(wait, due_in)
            if self._is_starved:
                self._limiter.starved(now)
                self.report(is_idle=not self._calls)
                return due_in
            entries = self._waiting.take(now)
            call = self._loop.create_task(self._call(entries, self._limiter.start(now)))
            self._calls[call], self._started_at[call] = entries, now
            call.add_done_callback(self._forget)
        return 0.0

    def _forget(self, call: "asyncio.Task[None]") -> None:
        entries = self._calls.pop(call)
        del self._started_at[call]
        if call.cancelled():
            with self.lock:
                self._limiter.abandoned()
                self._waiting.retry(entries, 0.0)
        self._changed.set()

    def _withdraw(self, message: Withdraw) -> None:
        for call, entries in self._calls.items() if message.with_calls_in_flight else ():
            if any(assignment_of(each).task.id in message.tasks for each in entries):
                call.cancel()
        self._changed.set()

    def _drop_what_is_withdrawn(self) -> None:
        def is_withdrawn(entry: Entry) -> bool:
            return not self._is_wanted[assignment_of(entry).task.id]

        while not all(self._is_wanted.values()) and (entries := self._waiting.remove(is_withdrawn)):
            for _, _, assignment, position in entries:
                assignment.withdraw(position)
            self._end(entries)  # An equal item may take the lead, and be withdrawn in turn.

    async def _call(self, entries: Sequence[Entry], ticket: Ticket) -> None:
        with self.context.fatal_errors():
            items = [item for owner, run in runs_of(entries) for item in owner.take(run)]
        try:
            async with asyncio.timeout(self.context.settings.limits.call_seconds) as deadline:
                returned = await self._attempts.infer_async(items)
            outcomes = one_each("infer", returned, len(entries))
        except BaseException as error:
            is_withdrawn = (call := asyncio.current_task()) and call.cancelling()
            if is_withdrawn and isinstance(error, asyncio.CancelledError):
                raise
            outcomes = [self._overdue(entries, ticket) if deadline.expired() else error]
        with self.context.fatal_errors(), self.lock:
            self._take(entries, outcomes, ticket)

    def _overdue(self, entries: Sequence[Entry], ticket: Ticket) -> Exception:
        if ticket.company > 1 and self._timed_out.isdisjoint(entries):
            self._timed_out.update(entries)  # It may only have queued behind our other calls.
            return RetryLater(0)
        seconds = self.context.settings.limits.call_seconds
        return BadRecord(f"infer did not return within limits.call_seconds, {seconds:g} s.")

    def _take(self, entries: Sequence[Entry], outcomes: list[Any], ticket: Ticket) -> None:
        """There is an outcome for each entry, or else one error for them all."""
        now = time.monotonic()
        for outcome in outcomes:
            if isinstance(outcome, BaseException) and (fatal := as_fatal(outcome)):
                raise fatal
        if self._built_in:
            assignment_of(entries[0]).counts += self._built_in.take_counts()
        if all(isinstance(each, RetryLater) for each in outcomes):
            self._refused(entries, outcomes[0], ticket, now)
            return
        self._limiter.answered(ticket, now)
        self._refusals.answered()
        self._stop_waiting()
        if len(outcomes) < len(entries):
            for half in split(entries):
                self._waiting.retry(half, now)
            return
        ended, finished, results = [], [], []
        for entry, outcome in zip(entries, outcomes, strict=True):
            if isinstance(outcome, RetryLater):
                delay = self._refusals.refused(entry).delay
                self._waiting.retry([entry], now + max(delay, outcome.seconds or 0))
                continue
            ended.append(entry)
            if isinstance(outcome, BaseException):
                fail_entry(entry, outcome)
            else:
                finished.append(entry)
                results.append(outcome)
        self._keep(finished, results)
        self._end(ended)

    def _refused(
        self, entries: Sequence[Entry], later: RetryLater, ticket: Ticket, now: float
    ) -> None:
        delay, is_its_own = self._refusals.refused(entries[0])
        if is_its_own:
            self._limiter.abandoned()
        else:
            self._limiter.refused(ticket, now)
        self._refused_since, self._cause = self._refused_since or now, later.cause
        for group in split(entries) if is_its_own else [entries]:
            self._waiting.retry(group, now + max(delay, later.seconds or 0))

    def _end(self, entries: list[Entry]) -> None:
        self._refusals.forget(entries)
        self._timed_out.difference_update(entries)
        for assignment in self.count_ended(entries):
            del self._is_wanted[assignment.task.id]
            self.context.channel.send(assignment.send_on())
        if not self._is_wanted:
            self._stop_waiting()
        self.context.board.slot.clear()
        self.report()

    def _stop_waiting(self) -> None:
        if self._refused_since:
            self._refused_since = None
            self.context.tell_of_refusals(0.0, "")

    def _keep(self, entries: list[Entry], results: list[Any]) -> None:
        self.reuse.computed(entries, results)
        if self.info.lean and results:  # Its record's kept fields are added as it is encoded.
            columns = {name: [value] for name, value in results[0].items()}
            hand_back(runs_of(entries), [columns], in_columns=True)
        else:
            hand_back(runs_of(entries), results, in_columns=False)

    def _flush(self, now: float) -> None:
        for early in self._finished_records.take():
            self.context.channel.send(early)
        # An older call that is still under way was accepted, and may only be slow.
        oldest = next(iter(self._started_at.values()), now)
        if self._refused_since and oldest >= self._refused_since:
            self.context.tell_of_refusals(now - self._refused_since, self._cause)
