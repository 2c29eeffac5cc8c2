"""What befalls the workers and the feeds from outside. Each returns whether it could be dealt.

The scheduler rightly gives up on a record, an order or a start that dies again and again, so the
faults stop short of that: any blame or error that follows them is then a bug.
"""

from pipeline.core.errors import StoppedEarly
from pipeline.protocol import messages as said
from pipeline.protocol.stages import Stage

_MOST_KILLS_A_RECORD, _MOST_TRIES = 3, 5


def _records_at(process):
    tasks = (each for each in process.unanswered.values() if isinstance(each, said.Task))
    return [task.parcel.records[at] for task in tasks if task.isolated for at in task.pick]


def _may_kill(pool, process):
    input_tasks = (each for each in process.unanswered.values() if isinstance(each, said.InputTask))
    if not process.alive or pool.failed_starts[process.stage] >= _MOST_TRIES:
        return False
    if any(pool.orders_sent[repr(each.order)] >= _MOST_TRIES for each in input_tasks):
        return False
    if any(each.kills >= _MOST_KILLS_A_RECORD for each in _records_at(process)):
        return False
    pool.failed_starts[process.stage] += not process.ready
    for record in _records_at(process):
        record.kills += 1
    return True


def kill(pool, process, caller):
    return _may_kill(pool, process) and not process.die("killed")


def freeze(pool, process, caller):
    return process.alive and not process.die("innocent")


def stray_crash(pool, process, caller):
    """One that no record causes, and that does not come back."""
    is_in_a_hook = any(call.shown for call in process.calls)
    return is_in_a_hook and not _records_at(process) and not process.die("crashed")


def lost_node(pool, process, caller):
    if not _may_kill(pool, process):
        return False
    node = pool.world.chance.randrange(4)
    for number, parcel in pool.parcels.items():
        parcel.lost |= number % 4 == node
    process.alive, process.calls = False, []
    process.say(said.Died("killed", "lost", running=dict.fromkeys(process.unanswered), alone=False))
    return True


def outage(pool, process, caller):
    if pool.world.now < pool.outage_until + 1:
        return False
    pool.outage_until = pool.world.now + pool.world.chance.choice([0.1, 1, 5])
    return True


def late_answer(pool, process, caller):
    return (
        process.alive and bool(process.unanswered) and not process.delay(pool.world.chance.random())
    )


def doubled_answer(pool, process, caller):
    return process.alive and bool(process.last_answer) and not process.say(process.last_answer)


def answer_from_the_grave(pool, process, caller):
    dead = pool.world.chance.choice(pool.buried) if pool.buried else None
    return bool(dead and dead.last_answer) and not dead.say(dead.last_answer)


def bloat(pool, process, caller):
    usage = said.Usage(0.0, 2**28, bloated=True)
    return process.alive and process.ready and not process.say(usage)


def breakdown(pool, process, caller):
    """An error outside any hook. It ends the feeds that have work there, and no other."""
    if not (process.alive and process.stage is Stage.WRITE and process.unanswered):
        return False
    process.say(said.Fatal(StoppedEarly("The write stage failed")))
    return not process.die("crashed")


def cancellation(pool, process, caller):
    return not caller.is_done and not caller.cancel()


def winding_down(pool, process, caller):
    return not (caller.is_done or caller.is_winding_down) and not caller.wind_down()


WEIGHTS = {
    kill: 30,
    freeze: 15,
    stray_crash: 50,
    lost_node: 5,
    outage: 10,
    late_answer: 30,
    doubled_answer: 20,
    answer_from_the_grave: 10,
    bloat: 10,
    breakdown: 6,
    cancellation: 2,
    winding_down: 1,
}
