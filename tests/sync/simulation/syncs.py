"""A running sync. The decisions are the product's, and only the I/O around them is modelled."""

from collections import defaultdict

from pipeline.catalog.enrolling import standing_of
from pipeline.mongo import changes
from pipeline.protocol.orders import NoteJudgement, Origin, Share
from pipeline.syncing import removal
from pipeline.syncing.backlog import Backlog
from pipeline.syncing.holds import Holds
from pipeline.syncing.state import SyncState
from tests.sync.simulation.world import Result, fresh

LOOK_SECONDS = 10


class Sync:
    def __init__(self, world, job, source):
        self.world, self.job, self.source = world, job, source
        self.languages = job.languages.setdefault(source, "ab")
        self.state, self.holds = SyncState(world.now, "auto"), Holds()
        self.blocks, self.expected, self.passing, self.backlog = {}, {}, None, None
        self.is_refused = False
        self.enroll()
        self.look()
        if source.has_stream:
            self.open_stream()

    @property
    def subject(self):
        return self.source.name, self.languages, self.job.option, self.identity

    @property
    def is_at_rest(self):
        has_heard_all = not self.backlog or self.place == len(self.source.oplog)
        oldest = self.backlog and self.backlog.oldest_change_at
        return self.state.is_whole and has_heard_all and not (self.passing or self.blocks or oldest)

    def step(self):
        now = self.world.now
        if now >= self.look_at:
            self.look()
        if not self.passing and self.state.is_pass_due(now):
            self.passing = self.make_pass()
        possible = [self.go_on] * bool(self.passing) + [self.land] * bool(self.blocks)
        if self.backlog:
            possible += [self.listen, self.fetch_changes, self.save_bookmark]
        if possible:
            self.world.chance.choice(possible)()

    def enroll(self):
        entry = self.job.entry
        entry.use_recipe(self.job.recipe(), is_empty=False)
        own = entry.use_source(Origin(self.source.name, "", self.languages.encode()))
        self.standing = standing_of(entry, own, (), [])

    def look(self):
        self.identity, self.look_at = self.job.identity(self.source), self.world.now + LOOK_SECONDS
        self.state.saw(self.identity, self.world.now)

    def open_stream(self):
        subject, token = self.job.bookmark or (None, None)
        token = token if subject == self.subject else None
        self.world.dealt["resumed streams"] += token is not None
        self.state.stream_began(self.world.now, is_resumed=token is not None)
        self.place = len(self.source.oplog) if token is None else int(token)
        self.backlog = Backlog(b"%d" % self.place)

    def save_bookmark(self):
        self.job.bookmark = self.subject, self.state.bookmark(self.backlog.token)

    def listen(self):
        ids, name = [], self.job.name
        for id, event in self.source.oplog[self.place : self.place + 4]:
            self.place += 1
            if id is None:  # The collection was dropped. What is under way ends first.
                self.state.stream_lost(self.world.now)
                self.save_bookmark()
                if self.passing:
                    self.passing.close()
                while self.blocks:
                    self.land()
                self.passing, self.holds = None, Holds()
                self.look()
                return self.open_stream()
            if changes.matters(event, set(), name, frozenset([name]), self.expected.get(id)):
                ids.append(id)
        self.backlog.heard(ids, b"%d" % self.place, self.world.now)

    def fetch_changes(self):
        ids = self.backlog.begin_reading(self.holds.held, 3)
        may_remove = self.state.may_remove and bool(self.source.documents)
        work = self.read(ids)
        if not may_remove and None in work.values():
            self.state.doubt(self.world.now, is_urgent=False)
            work = {id: each for id, each in work.items() if each}
        self.backlog.end_reading({self.begin(self.backlog, work): list(work)} if work else {}, [])

    def read(self, ids):
        """The fingerprint that each should have, or None if it is gone. Some need no work."""
        records, job = self.source.records(self.languages), self.job
        wanted = {id: job.fingerprint(records[id]) if id in records else None for id in ids}
        stored = {id: job.results[id].fingerprint for id in ids if id in job.results}
        return {id: each for id, each in wanted.items() if not each or each != stored.get(id)}

    def begin(self, reader, work):
        assert not any(work.keys() & each.keys() for _, each in self.blocks.values()), (
            "two versions"
        )
        self.blocks[block := fresh()] = reader, work
        self.holds.take(reader, block, list(work))
        self.expected |= work
        return block

    def land(self):
        block = self.world.chance.choice(list(self.blocks))
        (reader, work), job = self.blocks.pop(block), self.job
        for id, fingerprint in work.items():
            if fingerprint:
                job.store(self.source, id, Result(fingerprint, self.source.name, self.source))
                self.world.writes += 1
            elif id in job.results and job.results[id].source in self.standing.sources:
                assert job.results.pop(id).maker is self.source, "it removed another's result"
                self.world.writes += 1
        self.holds.let_go(block)
        if reader is self.backlog:
            self.backlog.done(block)

    def go_on(self):
        if next(self.passing, True):
            self.passing = None

    def make_pass(self):
        world, reader, went_through = self.world, object(), False
        self.state.pass_began(world.now)
        unseen = self.job.unseen & {self.source}
        self.job.unseen -= unseen
        try:
            self.enroll()
            gone = self.judge()
            yield
            records = self.source.records(self.languages)
            is_damaged = self.source.is_away or (gone and not records)
            went_through = (yield from self.work_on(reader, list(records))) and not is_damaged
            if went_through := went_through and not self.is_refused:
                went_through = yield from self.work_on(reader, gone)
            self.holds.let_go_of_all(reader)
        finally:
            if not went_through:
                self.job.unseen |= unseen
            self.state.pass_ended(world.now, went_through, 0.001, has_worked=False)

    def judge(self):
        shares, records = defaultdict(Share), self.source.records(self.languages)
        for id, result in self.job.results.items():
            share = shares[result.source]
            share.results += 1
            if id not in records:
                share.gone += 1
                share.blocks.append(id)
        own, results, _, refused = removal.judge(shares, self.standing, self.world.most_fraction)
        name, self.is_refused = self.source.name, refused
        self.world.dealt["refusals"] += refused
        self.job.entry.use_judgement(
            NoteJudgement(name, own - {name}, results if refused else None)
        )
        self.state.judged(refused, self.standing.is_filter_changed)
        self.standing = type(self.standing)(self.standing.stamp, sources=own)
        return [id for source in own for id in shares[source].blocks]

    def work_on(self, reader, ids):
        """Returns whether it got to their end."""
        is_cut_short = False
        for start in range(0, len(ids), 5):
            if is_cut_short := self.source.is_away:
                break
            busy = self.holds.held_by_others(reader)
            if work := self.read([id for id in ids[start : start + 5] if id not in busy]):
                self.begin(reader, work)
                if self.world.failing_passes:  # Its records are let go with no outcome.
                    self.world.failing_passes -= 1
                    self.world.dealt["passes that stopped early"] += 1
                    self.blocks = {k: v for k, v in self.blocks.items() if v[0] is not reader}
                    return False
            yield
        while any(who is reader for who, _ in self.blocks.values()):
            yield
        return not is_cut_short
