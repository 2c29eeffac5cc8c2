"""Which worker gets a piece of work, if any can take it now."""

import math

from pipeline.host.gpus import REMOTE
from pipeline.policy.sizing import MOST_THREADS
from pipeline.protocol.stages import Priority, Stage
from pipeline.scheduler.groups import Work, Worker, WorkerGroup

_PREFETCH = 2  # Tasks at a single-threaded worker, so that it never waits for the next.
_MOST_TASKS_AT_A_CONSUMER = 1024  # Each may hold a mapping, of which a process has only so many.
_MOST_URGENT_TASKS = 64  # Urgent tasks need no credit. This many single calls make a batch.


def choose_worker(
    group: WorkerGroup, work: Work, next_is_starved: bool, memory_bytes: int
) -> Worker | None:
    free = [worker for worker in group.workers if worker.is_available]
    if work.isolated:
        return next((worker for worker in free if not worker.tasks), None)
    if work.is_waiting:  # It goes to the same worker each time, which has the stream open.
        return next(iter(free), None)
    if group.stage is Stage.INFER:
        if work.priority is Priority.BULK:
            free = [worker for worker in free if _wants_more(worker, memory_bytes)]
        elif _count(group, work.priority) >= group.slots * _MOST_URGENT_TASKS:
            # A remote model's calls are slow, and many more of them can be made at once.
            free = [x for x in free if x.device == REMOTE and not is_full(x, memory_bytes)]
        return min(free, key=_seconds_of_work, default=None)
    if (worker := min(free, key=lambda each: len(each.tasks), default=None)) is None:
        return None
    if group.threaded:
        alike = sum(each.priority is work.priority for each in worker.tasks.values())
        fits = alike < math.ceil(group.slots / group.processes) and len(worker.tasks) < MOST_THREADS
        return worker if fits and _count(group, work.priority) < group.slots else None
    leaves_one_spare = group.spare and work.priority is Priority.BULK
    if leaves_one_spare and _count(group, Priority.BULK) >= group.slots:
        return None
    # A slow task must not have another wait behind it while a different worker could take it.
    quick = group.cost.tasks_are_quick and len(free) >= group.slots and not group.spare
    most_tasks = _PREFETCH if quick and next_is_starved else 1
    return worker if len(worker.tasks) < most_tasks else None


def is_full(consumer: Worker, memory_bytes: int) -> bool:
    held = sum(work.nbytes for work in consumer.tasks.values())
    too_many = len(consumer.tasks) >= _MOST_TASKS_AT_A_CONSUMER
    return too_many or held >= memory_bytes // 8 // consumer.group.slots


def _count(group: WorkerGroup, priority: Priority) -> int:
    return sum(work.priority is priority for work in group.under_way())


def _wants_more(consumer: Worker, memory_bytes: int) -> bool:
    if not any(work.priority is Priority.BULK for work in consumer.tasks.values()):
        return True
    on_the_way = consumer.sent_items - consumer.credit.received
    return consumer.credit.items > on_the_way and not is_full(consumer, memory_bytes)


def _seconds_of_work(consumer: Worker) -> float:
    held = sum(work.items for work in consumer.tasks.values())
    return held * (consumer.credit.busy_seconds + 1e-3) / (consumer.credit.finished + 1)
