"""One seed: a job, a host, several feeds and a stream of faults, from the start to the end."""

import gc
import logging
from collections import Counter

from pipeline.core.errors import StoppedEarly
from pipeline.core.settings import JobSettings, LimitSettings, Settings
from pipeline.definition.spec import JobInfo, JobSpec
from pipeline.protocol.stages import Priority
from pipeline.scheduler.scheduler import Scheduler
from tests.scheduler.simulation.callers import Caller
from tests.scheduler.simulation.faults import WEIGHTS
from tests.scheduler.simulation.pool import FakePool
from tests.scheduler.simulation.world import CALL_SECONDS, World

KINDS = {
    *(fault.__name__.replace("_", " ") for fault in WEIGHTS),
    *("record crashed", "record hung", "record memory", "unusable GPU"),
}
FEEDS, AT_ONCE = 10, 4
_MOST_FAULTS = 500  # Then they cease, and all must end.
_STALL_SECONDS = 20 * CALL_SECONDS


class Episode:
    def __init__(self, seed, hooks=None):
        self.world = world = World(seed)
        some = (hook for hook in ("lookup", "infer", "write") if not world.one_in(3))
        hooks = frozenset(hooks or some)
        info = JobInfo("j", "j", None, 1, False, "binary", world.one_in(2), hooks, b"", "", False)
        settings = Settings(limits=LimitSettings(call_seconds=CALL_SECONDS))
        self.pool = FakePool(world, info)
        job = settings, JobSpec(JobSettings(), []), info
        self.scheduler = Scheduler(self.pool, job, True, lambda: world.now, lambda: world.now / 2)
        if world.one_in(2):
            self.scheduler.keep_warm()
        self.callers, self._opened = [], 0
        self._most_slots = Counter()
        self._turns_a_fault = world.chance.choice([1, 1, 3, 30])
        self._moved_at = 0.0

    def run(self):
        while self.callers or self._opened < FEEDS:
            self._open_a_feed()
            self.turn(self._deal_a_fault)
            if self.world.one_in(8):
                self.check_bounds()
        self._leave_nothing()
        return self.world.dealt

    def turn(self, meanwhile=lambda: None):
        for caller in self.callers:
            caller.put()
        self.scheduler.advance()
        meanwhile()
        self._hear()
        for caller in list(self.callers):
            self._follow(caller)
        assert self.world.now < self._moved_at + _STALL_SECONDS, f"{self.callers} never end"

    def _open_a_feed(self):
        has_room = self._opened < FEEDS and len(self.callers) < AT_ONCE
        if has_room and (not self.callers or self.world.one_in(10)):
            self._opened += 1
            priority = self.world.chance.choice([*Priority, Priority.CALL])
            self.callers.append(
                Caller(self.world, self.pool, self.scheduler, self._opened, priority)
            )

    def _deal_a_fault(self):
        world, chance = self.world, self.world.chance
        if not world.one_in(self._turns_a_fault) or world.dealt.total() > _MOST_FAULTS:
            return
        if self.pool.processes:
            [fault] = chance.choices(list(WEIGHTS), WEIGHTS.values())
            if fault(self.pool, chance.choice(self.pool.processes), chance.choice(self.callers)):
                world.dealt[fault.__name__.replace("_", " ")] += 1

    def _hear(self):
        self.world.wait(2.0)
        self.scheduler.hear(self.pool.poll())

    def _follow(self, caller):
        before = caller.progress
        try:
            caller.take()
        except StoppedEarly:
            assert caller.may_fail, f"{caller} was ended by another's trouble"
            caller.cancel()
        if caller.progress != before:
            self._moved_at = self.world.now
        if caller.is_done:
            caller.cancel()
            self.callers.remove(caller)
            self._moved_at = self.world.now

    def check_bounds(self):
        self._most_slots |= {each.stage: each.slots for each in self.scheduler.figures().stages}
        self.pool.check_bounds(self._most_slots, AT_ONCE)

    def _leave_nothing(self):
        self.scheduler.dismiss()
        deadline = self.world.now + 2 * CALL_SECONDS
        while self.scheduler.has_workers or self.pool.processes:
            self.scheduler.advance()
            self._hear()
            assert self.world.now < deadline, "a worker outlives the scheduler's dismissal"
        assert not self.scheduler.waits.reason, "it still waits, with no worker"
        self.world.forget()
        self.pool.buried.clear()
        if self.pool.parcels:
            gc.collect()
        assert not self.pool.parcels, "a chunk's memory is never freed"


def episode(seed):
    """Returns the faults that were dealt."""
    logger = logging.getLogger("pipeline")
    logger.disabled, before = True, logger.disabled
    try:
        return Episode(seed).run()
    except Exception as error:
        error.add_note(f"Seed {seed}")
        raise
    finally:
        logger.disabled = before
