"""What every consumer does: it admits tasks, and tells the supervisor how many more it wants."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Iterable
from itertools import chain, repeat

from msgspec.structs import replace

from pipeline.policy.batching import Entry
from pipeline.policy.reusing import ReuseGate
from pipeline.protocol.messages import Credit, Instruction, Store, Task
from pipeline.workers.assignment import Assignment
from pipeline.workers.consumers.entries import assignment_of
from pipeline.workers.consumers.reuse import Reuse
from pipeline.workers.context import Context, Handler

_REPORT_SECONDS = 0.25


class Consumer(Handler):
    """An entry is one item that waits for its result. `lock` guards the counts of entries."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.lock = threading.Condition()
        self.reuse, self._gate = Reuse(context), ReuseGate()
        # Looking up may wait for MongoDB, so it has a thread of its own, which calls go around.
        self._to_look_up: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._arrivals: queue.SimpleQueue[Task | Assignment] = queue.SimpleQueue()
        self._received = self._held = self._finished = self._computed = 0
        self._busy_seconds = self._busy_at = self._reported_at = 0.0
        self._reported = Credit()

    @property
    def items_to_hold(self) -> int:
        raise NotImplementedError

    @property
    def busy_share(self) -> float:
        """How much of its capacity is in use at this moment."""
        raise NotImplementedError

    def figures(self, is_due: bool) -> Credit:
        """Its own part of a report. What is slow to find out need be fresh only if `is_due`."""
        raise NotImplementedError

    def enqueue(self, task: Task, entries: list[Entry]) -> None:
        """It is called with the lock held."""
        raise NotImplementedError

    def admitted(self, assignment: Assignment, waiting: Iterable[Entry]) -> None:
        """These of its entries have no results yet. It is called with the lock held."""

    def have_ended(self, entries: list[Entry]) -> None:
        """It is called with the lock held."""

    def entries_of(self, assignment: Assignment, now: float) -> list[Entry]:
        return list(zip(repeat(1), repeat(now), repeat(assignment), range(len(assignment.items))))

    def start(self) -> None:
        self.context.start_thread(self._admit_forever)
        self.context.start_thread(self._look_up_forever)
        with self.lock:
            self.report()

    def accept(self, message: Instruction) -> None:
        if isinstance(message, Task):
            reuses = isinstance(message.destination, Store) and message.destination.reusing
            (self._to_look_up if reuses else self._arrivals).put(message)

    def admit(self, first: Task | Assignment) -> None:
        """Admit this task, and any others that have arrived."""
        for each in [first, *(self._arrivals.get() for _ in range(self._arrivals.qsize()))]:
            assignment = each if isinstance(each, Assignment) else Assignment(self.context, each)
            entries = self.entries_of(assignment, time.monotonic())
            with self.lock:  # Or an item could end before its followers have been counted.
                followers: list[Entry] = []
                if assignment.digests:
                    entries, followers = self.reuse.leaders_among(entries)
                assignment.left = left = len(entries) + len(followers)
                self.admitted(assignment, chain(entries, followers))
                self._received += assignment.task.items
                self._held += left
                self.enqueue(assignment.task, entries)
                self.report()
                self.lock.notify_all()
            if not left:
                self.context.channel.send(assignment.send_on())

    def count_ended(self, ended: list[Entry]) -> list[Assignment]:
        """These have results or have failed. Returns the assignments that are now complete.

        Hold the lock.
        """
        self._computed += len(ended)
        if self.reuse.has_flights:
            followers, new_leaders = self.reuse.after(ended)
            ended = ended + followers
            for entry in new_leaders:
                self.enqueue(assignment_of(entry).task, [entry])
        self.have_ended(ended)
        complete = []
        for assignment, count in Counter(map(assignment_of, ended)).items():
            assignment.left -= count
            self._finished += count
            self._held -= count
            if not assignment.left:
                complete.append(assignment)
        return complete

    def count_busy_time(self) -> None:
        """Call this just before `busy_share` changes."""
        now = time.monotonic()
        self._busy_seconds += (now - self._busy_at) * self.busy_share
        self._busy_at = now

    def report(self, is_idle: bool = False, at_once: bool = False) -> None:
        """Send a credit if one is due, or if the last one is used up. Hold the lock."""
        last, now = self._reported, time.monotonic()
        is_due = at_once or now - self._reported_at > _REPORT_SECONDS
        wanted = max(0, self.items_to_hold - self._held)
        is_used_up = last.items <= self._received - last.received
        if not (is_due or (wanted and is_used_up) or (is_idle and last.finished != self._finished)):
            return
        self._reported_at = now if is_due else self._reported_at
        self.count_busy_time()
        self._reported = replace(
            self.figures(is_due),
            items=wanted,
            received=self._received,
            busy_seconds=self._busy_seconds,
            finished=self._finished,
        )
        self.context.channel.send(self._reported)

    def _look_up_forever(self) -> None:
        gate, reuse = self._gate, self.reuse
        while True:
            task = self._to_look_up.get()
            assert isinstance(task.destination, Store) and task.destination.reusing
            gate.timed(self._busy_seconds, self._computed)
            may_pause = task.destination.reusing.may_pause
            if may_pause and not gate.lets_in(reuse.looked_for, reuse.found, time.monotonic()):
                self._arrivals.put(task)
                continue
            reuse.look_up(assignment := Assignment(self.context, task))
            self._arrivals.put(assignment)

    def _admit_forever(self) -> None:
        while True:
            try:
                task = self._arrivals.get(timeout=_REPORT_SECONDS if self._held else None)
            except queue.Empty:
                with self.lock:  # A long call's time is reported while it lasts.
                    self.report()
            else:
                self.admit(task)
                self.context.board.slot.clear()
