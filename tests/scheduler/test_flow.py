"""Single cases, on the simulation's fake pool."""

from pipeline.protocol.stages import Priority, Stage
from tests.scheduler.simulation.callers import Caller
from tests.scheduler.simulation.episodes import Episode
from tests.scheduler.simulation.world import Record


def quiet_episode():
    """Without faults from outside, for a job that has `infer`."""
    episode = Episode(0, hooks={"infer"})
    episode.pool.costs = dict.fromkeys(Stage, (0.001, 0.0))
    return episode


def caller_with(episode, number, priority, fates, stage):
    caller = Caller(episode.world, episode.pool, episode.scheduler, number, priority, plain=True)
    caller.records[:] = [Record(caller, row, 100) for row in range(len(fates))]
    for record, fate in zip(caller.records, fates, strict=True):
        record.fate, record.stage, record.items = fate, stage, int(fate != "dropped")
    episode.callers.append(caller)
    return caller


def test_a_lone_record_is_not_blamed_for_a_hang_in_the_batch_that_it_shares():
    episode = quiet_episode()
    innocent = caller_with(episode, 1, Priority.CALL, [None], Stage.INFER)
    guilty = caller_with(episode, 2, Priority.CALL, ["hung"], Stage.INFER)
    while episode.callers:
        episode.turn()
    assert innocent.progress == guilty.progress == 1
    assert episode.world.dealt["record hung"] == 2  # Once in company, and once alone.


def test_dropped_records_do_not_pile_up_in_front_of_a_slow_writer():
    episode = quiet_episode()
    episode.pool.costs[Stage.WRITE] = 5.0, 0.0
    caller = caller_with(episode, 1, Priority.BULK, ["dropped"] * 300, Stage.PREPROCESS)
    while episode.callers:
        episode.turn()
        episode.check_bounds()
    assert sum(record.writes for record in caller.records) == 300
