"""Those who open feeds, as runs, maps and calls do. Each knows what must become of its records."""

from pipeline.protocol import orders
from pipeline.protocol.messages import Ending, Return, Store
from pipeline.protocol.stages import Priority, Stage, stages_of
from pipeline.scheduler import outcomes as heard
from tests.scheduler.simulation.world import LETHAL, Record

SURVEY, NOWHERE = orders.Survey(True, False, b""), orders.Extent("", 0, 0)


class Caller:
    def __init__(self, world, pool, scheduler, number, priority, plain=False):
        """A `plain` one puts in a record at a time, is never held, and stores unless it calls."""
        chance = world.chance
        self.world, self.name = world, f"feed {number}"
        self.stores = priority is not Priority.CALL and (plain or not world.one_in(4))
        self.manner = priority, Store() if self.stores else Return()
        self.is_held = self.stores and not plain and world.one_in(3)
        self.is_cancelled = self.is_winding_down = self.may_fail = False
        self.has_old_documents = plain or world.one_in(2)
        self.feed = scheduler.open(*self.manner, held=self.is_held)
        sizes = [1, 7, 40] if self.stores else [1, 3, 20]
        self._block_records = 1 if plain else chance.choice(sizes)
        blocks = chance.choice([1, 3, 8] if priority is Priority.CALL else [3, 12, 60])
        count = self._block_records * blocks
        nbytes = chance.choice([100, 100, 2**20])
        self.records = pool.staged[self.name] = [Record(self, row, nbytes) for row in range(count)]
        self._plant_fates(stages_of(pool.info.hooks))
        self._given, self._ended, self._replaced = 0, set(), set()
        self._questions = []
        if self.stores:
            self._questions.append(question := orders.Deduplicate([], number))
            self.feed.ask(question)
        self._release_at = world.now + chance.choice([0, 1, 20])

    def __repr__(self):
        return self.name

    @property
    def is_done(self):
        if self.is_winding_down:
            return self.is_cancelled or not self.feed.is_busy
        return self.is_cancelled or (len(self._ended) == len(self.records) and not self._questions)

    @property
    def progress(self):
        return len(self._ended)

    def _plant_fates(self, stages):
        chance = self.world.chance
        hooked = stages + [Stage.WRITE] * self.stores
        fates = [(fate, chance.choice(hooked)) for fate in (*LETHAL, "raises", "raises")]
        fates += [("dropped", Stage.PREPROCESS)] + [("unchanged", Stage.INPUT)] * self.stores
        mostly_dropped = self.world.one_in(8)
        for record in self.records:
            if self.world.one_in(max(20, len(self.records) / 6)):
                record.fate, record.stage = chance.choice(fates)
            elif mostly_dropped:
                record.fate, record.stage = "dropped", Stage.PREPROCESS
            record.items = 0 if record.fate == "dropped" else chance.choice([1, 1, 1, 3])

    def written(self, record):
        assert record.row not in self._replaced, f"{record} was written over a later one"
        record.writes += 1

    def cancel(self):
        self.is_cancelled = True
        self.feed.cancel()

    def wind_down(self):
        self.is_winding_down, self.is_cancelled = True, self.is_held
        self.feed.wind_down()

    def put(self):
        feed, chance = self.feed, self.world.chance
        if self.is_held and self.world.now > self._release_at:
            self._replaced = set(
                chance.sample(range(self._given), chance.choice([0, self._given // 9]))
            )
            self.is_held = False
            feed.release(self._replaced)
        if self.is_winding_down:
            return
        while self._given < len(self.records) and feed.has_room:
            rows = range(self._given, self._given + self._block_records)
            self._given = rows.stop
            feed.expected = len(self.records) - self._given
            self._put(rows, again=False)
        if self._given == len(self.records) and not self.is_held:
            feed.close()

    def _put(self, rows, again):
        if self.stores:
            first = rows[0] - rows[0] % self._block_records
            block = orders.Block(first, self._block_records, self.name, NOWHERE)
            self.feed.check(orders.Check(block, SURVEY, rows=rows if again else None))
        else:
            self.feed.put(list(rows), [self.records[row] for row in rows], self.name)

    def take(self):
        while outcomes := self.feed.take():
            assert not (self.is_cancelled or self.is_held), f"{self} hears before or after its time"
            for outcome in outcomes:
                self._hear(outcome)

    def _hear(self, outcome):
        match outcome:
            case heard.Reply(question):
                assert question in self._questions, f"{self} got a reply twice, or another's"
                self._questions.remove(question)
            case heard.Lost(rows):
                assert self._ended.isdisjoint(rows), f"{self} lost what had ended"
                self.records[rows[0]].was_lost = True
                self._put(rows, again=True)
            case heard.Failed(failures):
                for failure in failures:
                    record = self._end(failure.row)
                    assert record.fate in (*LETHAL, "raises"), f"{record} was blamed"
                    assert record.stage is failure.stage, f"{record} was blamed in {failure.stage}"
            case heard.Returned(rows, results):
                assert not self.stores and results == [self.records[row] for row in rows], (
                    f"{self} got {results[0]}"
                )
                for row in rows:
                    assert self._end(row).fate in (None, "dropped"), f"{self.records[row]} passed"
            case heard.Ended(how, rows):
                for record in map(self._end, rows):
                    assert self.stores and how is self._ending_of(record), f"{record} is {how}"
                    assert record.writes or how is not Ending.STORED, f"{record} was not written"

    def _ending_of(self, record):
        if record.row in self._replaced:
            return Ending.DUPLICATE
        endings = {None: Ending.STORED, "dropped": Ending.DROPPED, "unchanged": Ending.UNCHANGED}
        return endings.get(record.fate)

    def _end(self, row):
        assert row < self._given, f"{self} heard of another feed's row"
        assert row not in self._ended, f"{self.records[row]} has a second outcome"
        self._ended.add(row)
        return self.records[row]
