"""What becomes of a dead worker's tasks."""

from msgspec.structs import replace

from pipeline.core.errors import CannotFinish, StoppedEarly
from pipeline.policy import blame
from pipeline.protocol.messages import Cause, Died, Failure
from pipeline.protocol.orders import Identify, Prepare, Read
from pipeline.scheduler.flow import Flow
from pipeline.scheduler.groups import Work, Worker
from pipeline.scheduler.outcomes import Failed

# Where no record can be blamed, deaths are added up by these weights, and we give up at the limit.
# A kill weighs little, as anyone may have sent it. A hang weighs most, as each takes so long.
DEATH_WEIGHTS: dict[Cause, int] = {
    "innocent": 0,
    "killed": 1,
    "memory": 6,
    "crashed": 6,
    "hung": 12,
}
MOST_DEATH_WEIGHT = 12


def replay(flow: Flow, worker: Worker, death: Died) -> None:
    group = worker.group
    # A record may have caused a crash even outside any hook, so then all of them are suspects.
    unexplained = not death.running and death.cause in ("crashed", "memory")
    alone = death.alone and len(death.running) <= 1  # One call may hold records of several tasks.
    for task, work in reversed(worker.tasks.items()):
        running = death.running.get(task, None if unexplained else [])
        if work.order:
            if again := _order_again(work, death, running, len(worker.tasks) == 1):
                flow.requeue(group, again)
            continue
        before = blame.Replay(work.pick, work.isolated, work.singly, work.strikes)
        replays, guilty = blame.after_death(before, running, death.cause, alone)
        for each in reversed(replays):
            flow.requeue(group, work.part(each))
        error = f"Its worker had to be replaced: {death.error}"
        failures = [Failure(work.rows[at], group.stage, error, death.traceback) for at in guilty]
        if failures:
            work.feed.deliver(Failed(failures))
    worker.tasks.clear()


def _order_again(work: Work, death: Died, running: list[int] | None, alone: bool) -> Work | None:
    """The order to queue again. If there is none, its feed has been given an error."""
    order = work.order
    own_doing = death.cause in ("memory", "crashed")
    if isinstance(order, Identify) and own_doing and (running or not work.singly):
        error = f"Its reader had to be replaced: {death.error}"
        broken = order.broken | dict.fromkeys(running or (), error)
        return replace(work, order=replace(order, broken=broken), isolated=True, singly=True)
    if work.is_waiting:
        return work
    strikes = work.strikes + (DEATH_WEIGHTS[death.cause] if alone or not own_doing else 1)
    if strikes < MOST_DEATH_WEIGHT:
        return replace(work, strikes=strikes)
    if isinstance(order, Prepare):
        work.feed.error = CannotFinish(
            f"setup_db did not finish: {death.error}.\n{death.traceback}"
        )
        return None
    name = order.sources[0].name if isinstance(order, Read) and len(order.sources) == 1 else ""
    work.feed.error = StoppedEarly(
        f"Cannot read {name or 'the input'}, as its reader keeps dying: {death.error}. Look for a "
        "lack of memory or a damaged file, and run again: what is stored will be skipped.\n"
        f"{death.traceback}"
    )
    return None
