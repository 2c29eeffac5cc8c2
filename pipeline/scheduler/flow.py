"""Moves work from queue to worker to queue, within the queues' bounds, and replays what is lost."""

import itertools
from typing import NamedTuple

from pipeline.core.errors import CannotFinish, StoppedEarly
from pipeline.policy import blame
from pipeline.policy.chunking import chunk_records, queue_fill
from pipeline.policy.sizing import MOST_THREADS
from pipeline.pools.pool import Pool
from pipeline.protocol.messages import Died, Done, Drain, Failure, Task
from pipeline.protocol.orders import Check, Identify, Prepare
from pipeline.scheduler.stage import Stage, Work, Worker

_PREFETCH = 2  # Tasks at a single-threaded worker, so that it never waits for the next.
_ORDER_DEATHS = {"killed": 1, "memory": 4, "crashed": 4, "hung": 12, "innocent": 0}
_MOST_ORDER_DEATHS = 12


class Outcome(NamedTuple):
    stage: str
    work: Work
    done: Done | None  # None if the work's records must be read again.


class Flow:
    def __init__(
        self, pool: Pool, stages: list[Stage], memory_bytes: int, call_seconds: float
    ) -> None:
        self._pool, self._memory_bytes, self._call_seconds = pool, memory_bytes, call_seconds
        self.stages = {stage.name: stage for stage in stages}
        self._next = {one.name: other for one, other in itertools.pairwise(stages)}
        self._task_ids = itertools.count(1)
        self._sent_items: dict[Worker, int] = {}
        self.outcomes: list[Outcome] = []
        self.records_to_come = 0  # Those that have yet to reach the preprocess queue.
        self.more_is_coming = False
        self.abandoned = False

    @property
    def has_work(self) -> bool:
        return any(stage.has_work for stage in self.stages.values())

    def chunk_records(self) -> int:
        preprocess = self.stages["preprocess"]
        costs = {name: stage.cost for name, stage in self.stages.items() if name != "input"}
        left = self.records_to_come + sum(len(work.pick) for work in preprocess.queue)
        return chunk_records(costs, left, preprocess.slots, self._call_seconds)

    def queue_fill(self, stage: Stage) -> float:
        if not stage.queue:
            return 0.0
        items, nbytes = sum(work.items for work in stage.queue), stage.queued_bytes
        takers = 0 if stage.name == "preprocess" else stage.slots
        return queue_fill(len(stage.queue), items, nbytes, takers, self._memory_bytes)

    def dispatch(self) -> None:
        for stage in reversed(self.stages.values()):  # Later stages first, as that makes room.
            following = self._next.get(stage.name)
            while True:
                stage.is_blocked = following is not None and self._is_full(following, stage)
                if stage.is_blocked or not stage.queue or not (worker := self._taker(stage)):
                    break
                self._assign(worker, self._pop(stage))
        if infer := self.stages.get("infer"):
            self._tell_consumers(infer)

    def completed(self, worker: Worker, done: Done) -> None:
        stage, work = worker.stage, worker.tasks.pop(done.task)
        count = work.payload.block.count if isinstance(work.payload, Check) else len(work.pick)
        if count:
            stage.meter.tasks += 1
            stage.meter.records += count
            stage.meter.task_seconds += done.seconds
        if work.pick and not work.isolated and stage.name != "infer":
            # Smaller chunks would only make crowded cores more crowded.
            seconds = done.seconds - done.seconds_without_core
            stage.cost = stage.cost.plus(count, seconds, done.nbytes)
        self.outcomes.append(Outcome(stage.name, work, done))
        following = self._next.get(stage.name)
        if done.rows and following and not self.abandoned:
            if not done.items and "write" in self.stages:  # Only drops: no model is needed.
                following = self.stages["write"]
            pick = range(len(done.rows))
            following.queue.append(
                Work(done.payload, done.rows, pick, work.folder, done.items, done.nbytes)
            )
            done.payload = None

    def lost(self, worker: Worker, task: int) -> None:
        work = worker.tasks.pop(task)
        if worker.device:
            self._sent_items[worker] -= work.items
        self.outcomes.append(Outcome(worker.stage.name, work, None))

    def died(self, worker: Worker, death: Died) -> None:
        self._sent_items.pop(worker, None)
        stage, tasks = worker.stage, worker.tasks
        # A process that dies of its own doing outside any hook may have met a record all the same.
        unexplained = not death.running and death.cause in ("crashed", "memory")
        for task, work in reversed(tasks.items()) if not self.abandoned else ():
            if stage.name == "input":
                self._replay_order(stage, work, death, death.running.get(task))
                continue
            running = death.running.get(task, None if unexplained else [])
            before = blame.Replay(work.pick, work.isolated, work.singly, work.strikes)
            replays, guilty = blame.after_death(before, running, death.cause, death.alone)
            stage.queue.extendleft(work.part(*replay) for replay in reversed(replays))
            error = f"Its worker had to be replaced: {death.error}"
            failures = [Failure(work.rows[at], stage.name, error, death.traceback) for at in guilty]
            if failures:
                self.outcomes.append(Outcome(stage.name, work, Done(0, failures=failures)))
        tasks.clear()

    def _replay_order(
        self, stage: Stage, work: Work, death: Died, running: list[int] | None
    ) -> None:
        work.strikes += _ORDER_DEATHS[death.cause]
        if isinstance(order := work.payload, Identify) and death.cause in ("memory", "crashed"):
            if work.singly and running:
                order.broken[running[0]] = f"Its reader had to be replaced: {death.error}"
                work.strikes = 0
            work.isolated = work.singly = True
        if work.strikes < _MOST_ORDER_DEATHS:
            stage.queue.appendleft(work)
            return
        if isinstance(work.payload, Prepare):
            raise CannotFinish(f"setup_db did not finish: {death.error}.\n{death.traceback}")
        error = StoppedEarly(
            f"Cannot read the input, as its reader keeps dying: {death.error}. Look for a lack "
            "of memory or a damaged file, and run again: what is stored will be skipped.\n"
            f"{death.traceback}"
        )
        self.outcomes.append(Outcome(stage.name, work, Done(0, answer=error)))

    def _is_full(self, stage: Stage, before: Stage) -> bool:
        if before.name == "input":  # Blocks are large, so those on their way count too.
            checking = before.queue and isinstance(before.queue[0].payload, Check)
            return bool(checking) and len(stage.queue) + before.under_way >= 2 + before.slots
        return self.queue_fill(stage) >= 1

    def _pop(self, stage: Stage) -> Work:
        fresh = stage.name == "preprocess" and not stage.queue[0].isolated
        size = self.chunk_records() if fresh else 0
        work = stage.queue.popleft()
        if 0 < size < len(work.pick):
            size = -(-len(work.pick) // -(-len(work.pick) // size))  # Even slices leave no crumb.
            stage.queue.appendleft(work.part(work.pick[size:], strikes=work.strikes))
            return work.part(work.pick[:size], strikes=work.strikes)
        return work

    def _taker(self, stage: Stage) -> Worker | None:
        """The worker that should get the stage's next work, if one can take it."""
        ready = [
            each
            for each in stage.workers
            if each.ready and not each.retiring and not each.is_isolated
        ]
        if stage.queue[0].isolated:
            return next((worker for worker in ready if not worker.tasks), None)
        if stage.name == "infer":
            return min(filter(self._is_hungry, ready), key=self._seconds_of_work, default=None)
        worker = min(ready, key=lambda each: len(each.tasks), default=None)
        if worker is None:
            return None
        if stage.threaded:
            share = min(MOST_THREADS, -(-stage.slots // stage.processes))
            return worker if len(worker.tasks) < share and stage.under_way < stage.slots else None
        # A slow task must not have another wait behind it while a different worker could take it.
        quick = stage.cost.tasks_are_quick and len(ready) >= stage.slots
        following = self._next.get(stage.name)
        hurry = quick and not (following and following.queue)
        return worker if len(worker.tasks) < (_PREFETCH if hurry else 1) else None

    def _assign(self, worker: Worker, work: Work) -> None:
        task = next(self._task_ids)
        worker.tasks[task] = work
        self._pool.send(
            worker.handle,
            Task(
                task, work.payload, work.pick, work.folder, work.isolated, work.singly, work.items
            ),
        )
        if worker.device:
            self._sent_items[worker] = self._sent_items.get(worker, 0) + work.items

    def _is_hungry(self, consumer: Worker) -> bool:
        on_the_way = self._sent_items.get(consumer, 0) - consumer.appetite.received
        return not consumer.tasks or (
            consumer.appetite.items > on_the_way and not self._is_stuffed(consumer)
        )

    def _is_stuffed(self, consumer: Worker) -> bool:
        allowed = self._memory_bytes // 8 // consumer.stage.slots
        return (
            len(consumer.tasks) >= 1024
            or sum(work.nbytes for work in consumer.tasks.values()) >= allowed
        )

    @staticmethod
    def _seconds_of_work(consumer: Worker) -> float:
        report = consumer.appetite
        held = sum(work.items for work in consumer.tasks.values())
        return held * (report.busy_seconds + 1e-3) / (report.finished + 1)

    def _tell_consumers(self, infer: Stage) -> None:
        earlier = itertools.takewhile(lambda stage: stage is not infer, self.stages.values())
        exhausted = not (
            self.more_is_coming or infer.queue or any(stage.has_work for stage in earlier)
        )
        isolated_next = bool(infer.queue) and infer.queue[0].isolated
        for consumer in infer.workers:
            waiting_is_futile = (
                exhausted or isolated_next or consumer.retiring or self._is_stuffed(consumer)
            )
            draining = bool(consumer.tasks) and waiting_is_futile
            if draining != consumer.draining:
                consumer.draining = draining
                self._pool.send(consumer.handle, Drain(draining))
