"""Moves work from queue to worker to queue, within the queues' bounds."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from pipeline.core.errors import PipelineError
from pipeline.host.gpus import REMOTE
from pipeline.policy.chunking import chunk_records, queue_fill
from pipeline.pools.pool import Pool
from pipeline.protocol.messages import (
    Drain,
    Early,
    InputTask,
    Passed,
    Processed,
    Store,
    Task,
    Withdraw,
)
from pipeline.protocol.orders import Check, Order
from pipeline.protocol.stages import Priority, Stage
from pipeline.records.chunk import Chunk
from pipeline.scheduler.feed import Feed, FeedState
from pipeline.scheduler.groups import Work, Worker, WorkerGroup, WorkerState
from pipeline.scheduler.outcomes import Counted, Ended, Failed, FailedBefore, Joined, Lost, Returned
from pipeline.scheduler.placement import choose_worker, is_full

_FEWEST_CALLS_A_CHUNK = 8  # Fewer are not worth another worker's round trip.
_MOST_CHUNKS_OF_DROPS = 8  # As many as any queue holds.
_BEFORE_INFER = Stage.INPUT, Stage.PREPROCESS, Stage.LOOKUP


class Flow:
    """It owns every piece of work: each is in one queue, or at one worker, until it is done.

    A priority is held back only by its own full queue, so bulk work never blocks a call.
    """

    def __init__(
        self, pool: Pool, groups: list[WorkerGroup], memory_bytes: int, call_seconds: float
    ):
        self._pool, self._memory_bytes, self._call_seconds = pool, memory_bytes, call_seconds
        self.groups = {group.stage: group for group in groups}
        self.feeds: list[Feed] = []
        self.joined_collections: set[str] = set()
        self.fault: PipelineError | None = None  # It stops every feed.
        self._next = {one.stage: other for one, other in itertools.pairwise(groups)}
        self._task_ids = itertools.count(1)

    def work_of(self, feed: Feed) -> Iterator[Work]:
        for group in self.groups.values():
            everything = itertools.chain(group.under_way(), group.queued())
            yield from (work for work in everything if work.feed is feed)

    def has_room(self, feed: Feed) -> bool:
        first = self.groups[
            Stage.INPUT if isinstance(feed.destination, Store) else Stage.PREPROCESS
        ]
        return sum(work.feed is feed for work in first.queues[feed.priority]) < first.slots

    def order(self, feed: Feed, order: Order) -> None:
        folder = order.block.folder if isinstance(order, Check) else ""
        self._enqueue(self.groups[Stage.INPUT], Work(feed, order, folder=folder))

    def put(self, feed: Feed, rows: list[int], packed: Sequence[bytes | str], folder: str) -> None:
        count, nbytes = len(rows), sum(map(len, packed))
        chunk = Chunk(rows, [None] * count, [b""] * count, [None] * count, list(packed))
        work = Work(feed, None, self._pool.hold(chunk), rows, range(count), folder, count, nbytes)
        self._enqueue(self.groups[Stage.PREPROCESS], work)

    def requeue(self, group: WorkerGroup, work: Work) -> None:
        if not work.is_unwanted_in(group.stage):
            group.queues[work.priority].appendleft(work)

    def let_go(self, feed: Feed) -> None:
        """Drop what waits in the queues, if the feed no longer wants it."""
        for group in self.groups.values():
            for queue in group.queues.values():
                wanted = [work for work in queue if not work.is_unwanted_in(group.stage)]
                queue.clear()
                queue.extend(wanted)
        if feed.state is FeedState.CANCELLED:
            self.feeds.remove(feed)

    def chunk_records(self, in_hand: int = 0) -> int:
        """The size of the next chunk. `in_hand` counts records that have just left the queue."""
        preprocess = self.groups[Stage.PREPROCESS]
        costs = {stage: group.cost for stage, group in self.groups.items()}
        del costs[Stage.INPUT]
        left = in_hand + sum(feed.expected for feed in self.feeds)
        left += sum(len(work.pick) for work in preprocess.queued())
        inputs = self.groups[Stage.INPUT]
        orders = (work.order for work in (*inputs.queued(), *inputs.under_way()))
        left += sum(order.block.count for order in orders if isinstance(order, Check))
        return chunk_records(costs, left, preprocess.slots, self._call_seconds)

    def queue_fill(self, group: WorkerGroup, priority: Priority = Priority.BULK) -> float:
        if not (queue := group.queues[priority]):
            return 0.0
        items, nbytes = sum(work.items for work in queue), sum(work.nbytes for work in queue)
        slots = 0 if group.stage is Stage.PREPROCESS else group.slots
        return queue_fill(len(queue), items, nbytes, slots, self._memory_bytes)

    def dispatch(self) -> None:
        for group in reversed(self.groups.values()):  # Later stages first, as that makes room.
            while group.has_queued and self._dispatch_one(group):
                pass
            group.is_blocked = self._is_blocked(group, Priority.BULK)
        if infer := self.groups.get(Stage.INFER):
            self._tell_consumers(infer)
            for consumer in infer.workers:
                if consumer.device == REMOTE:
                    self._withdraw_unwanted(consumer)

    def processed(self, group: WorkerGroup, work: Work, report: Processed) -> None:
        feed, passed = work.feed, report.passed
        count = work.order.block.count if isinstance(work.order, Check) else len(work.pick)
        if work.priority is not Priority.CALL:  # A call is too small to say much about costs.
            group.meter.tasks += 1
            group.meter.records += count
            group.meter.task_seconds += report.seconds
            if work.pick and not work.isolated and group.stage is not Stage.INFER:
                # Time spent waiting for a core is left out, as smaller chunks would not cure it.
                seconds = report.seconds - report.seconds_without_core
                group.cost = group.cost.plus(count, seconds, passed.nbytes if passed else 0)
        if report.failed_before:
            feed.deliver(FailedBefore(report.failed_before))
        if report.joins:
            feed.deliver(Joined(report.joins))
        self.joined_collections.update(report.joined_collections)
        if report.counts:
            feed.deliver(Counted(report.counts))
        if report.failures:
            feed.deliver(Failed(report.failures))
        for how, rows in report.ended.items():
            feed.deliver(Ended(how, rows))
        if passed:
            self._pass_on(group, work, passed)

    def processed_early(self, consumer: Worker, early: Early) -> None:
        work, report, ended = consumer.tasks[early.task], early.report, set(early.picked)
        if passed := report.passed:
            assert isinstance(passed.parcel, Chunk)
            report = replace(report, passed=replace(passed, parcel=self._pool.hold(passed.parcel)))
        consumer.tasks[early.task] = work.narrowed([at for at in work.pick if at not in ended])
        self.processed(consumer.group, work.narrowed(early.picked), report)

    def _pass_on(self, group: WorkerGroup, work: Work, passed: Passed) -> None:
        feed, rows = work.feed, passed.rows
        following = self._next.get(group.stage)
        if not passed.items:  # Every record was dropped, so the stages in between are skipped.
            following = self.groups.get(Stage.WRITE)
        stores = isinstance(feed.destination, Store)
        if following and (stores or following.stage is not Stage.WRITE):
            pick, size = range(len(rows)), (passed.items, passed.nbytes)
            onward = Work(feed, None, passed.parcel, rows, pick, work.folder, *size)
            self._enqueue(following, onward)
        else:
            chunk = self._pool.open(passed.parcel)
            feed.deliver(Lost(rows) if chunk is None else Returned(rows, chunk.values))

    def _enqueue(self, group: WorkerGroup, work: Work) -> None:
        if not work.is_unwanted_in(group.stage):
            group.queues[work.priority].append(work)
            if group.stage is Stage.PREPROCESS and work.priority is not Priority.BULK:
                group.spare = 1

    def _dispatch_one(self, group: WorkerGroup) -> bool:
        following = self._next.get(group.stage)
        starved = not (following and following.has_queued)
        for priority in group.turns():
            queue = group.queues[priority]
            at = _first_that_may_start(group.stage, queue)
            if at is None or self._is_blocked(group, priority):
                continue
            work = queue[at]
            if worker := choose_worker(group, work, starved, self._memory_bytes):
                del queue[at]
                group.served(priority)
                self._assign(worker, self._trimmed(group, work))
                return True
            if work.isolated:  # It needs an idle worker, so no other work may go ahead of it.
                break
        return False

    def _is_blocked(self, group: WorkerGroup, priority: Priority) -> bool:
        following = self._next.get(group.stage)
        if following is None:
            return False
        if group.stage is Stage.PREPROCESS and (write := self.groups.get(Stage.WRITE)):
            # Chunks of dropped records go straight to write, and fill no queue on the way.
            drops = sum(not work.items for work in write.queues[priority])
            if drops >= _MOST_CHUNKS_OF_DROPS + write.slots:
                return True
        if group.stage is not Stage.INPUT:
            return self.queue_fill(following, priority) >= 1
        # Blocks are large, so those on their way count too.
        queue = group.queues[priority]
        coming = sum(isinstance(work.order, Check) for work in group.under_way())
        checking = bool(queue) and isinstance(queue[0].order, Check)
        return checking and len(following.queues[priority]) + coming >= 2 + group.slots

    def _trimmed(self, group: WorkerGroup, work: Work) -> Work:
        """The part of the work to do now."""
        if group.stage is Stage.WRITE and (withdrawn := work.feed.withdrawn):
            pick = [at for at in work.pick if work.rows[at] not in withdrawn]
            return work.narrowed(pick) if len(pick) < len(work.pick) else work
        if group.stage is not Stage.PREPROCESS or work.isolated:
            return work
        count = len(work.pick)
        if work.priority is Priority.CALL:
            size = max(_FEWEST_CALLS_A_CHUNK, math.ceil(count / group.slots))
        else:
            size = self.chunk_records(count)
        if size >= count:
            return work
        slices = math.ceil(count / size)
        size = math.ceil(count / slices)  # Equal slices, so that the last is not tiny.
        self.requeue(group, work.narrowed(work.pick[size:]))
        return work.narrowed(work.pick[:size])

    def _assign(self, worker: Worker, work: Work) -> None:
        if not (work.order or work.pick):
            return
        task_id = next(self._task_ids)
        worker.tasks[task_id] = work
        worker.sent_items += work.items
        if work.order:
            self._pool.send(worker.handle, InputTask(task_id, work.order, work.singly))
            return
        task = Task(
            task_id,
            work.parcel,
            work.pick,
            work.folder,
            work.feed.destination,
            work.feed.priority,
            isolated=work.isolated,
            singly=work.singly,
            items=work.items,
        )
        self._pool.send(worker.handle, task)

    def _tell_consumers(self, infer: WorkerGroup) -> None:
        """Tell each consumer whether a fuller batch is worth waiting for."""
        holding = [each for each in infer.workers if each.tasks or each.draining]
        if not holding:
            return
        earlier = [group for group in self.groups.values() if group.stage in _BEFORE_INFER]
        on_the_way = (work for group in earlier for work in (*group.queued(), *group.under_way()))
        exhausted = not (
            infer.queues[Priority.BULK]
            or any(feed.expected for feed in self.feeds if feed.state is FeedState.OPEN)
            or any(work.priority is Priority.BULK for work in on_the_way)
        )
        isolating = any(each[0].isolated for each in infer.queues.values() if each)
        for consumer in holding:
            retiring = consumer.state is WorkerState.RETIRING
            gets_no_more = (
                exhausted or isolating or retiring or is_full(consumer, self._memory_bytes)
            )
            has_bulk = any(work.priority is Priority.BULK for work in consumer.tasks.values())
            draining = has_bulk and gets_no_more
            if draining != consumer.draining:
                consumer.draining = draining
                self._pool.send(consumer.handle, Drain(draining))

    def _withdraw_unwanted(self, consumer: Worker) -> None:
        """A remote model is slow and costs money, so a feed that stops gets no further calls."""
        for state in FeedState.WINDING_DOWN, FeedState.CANCELLED:
            untold = {
                task: replace(work, withdrawn_as=state)
                for task, work in consumer.tasks.items()
                if work.feed.state is state and work.withdrawn_as is not state
            }
            if untold:
                consumer.tasks |= untold
                is_cancelled = state is FeedState.CANCELLED
                self._pool.send(consumer.handle, Withdraw(frozenset(untold), is_cancelled))


def _first_that_may_start(stage: Stage, queue: Iterable[Work]) -> int | None:
    """Its place in the queue. Nothing is written for a feed that is held."""
    for at, work in enumerate(queue):
        if stage is not Stage.WRITE or work.feed.state is not FeedState.HELD:
            return at
    return None
