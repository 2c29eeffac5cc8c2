"""What users do to a few sources and jobs, and what must hold during that and after it."""

import itertools
from collections import Counter
from unittest.mock import patch

from pipeline.records.identity import OUT_OF_DATE
from pipeline.syncing import removal
from tests.sync.simulation.syncs import LOOK_SECONDS, Sync
from tests.sync.simulation.world import World, fresh

STEPS_OF_USE = 1500
QUIET_SECONDS = 600


class Episode:
    def __init__(self, seed):
        self.world = world = World(seed)
        self.chance, self.older, self.backup = world.chance, {}, None
        for source in world.sources:
            for _ in range(30):
                self.edits(None, source)
        self.syncs = {job: Sync(world, job, world.sources[0]) for job in world.jobs}
        self.unseen_until = 0.0

    def run(self):
        for _ in range(STEPS_OF_USE):
            if self.chance.random() < 0.06:
                job = self.chance.choice(self.world.jobs)
                [deed] = self.chance.choices(list(DEEDS), list(DEEDS.values()))
                is_in_hand = self.chance.random() < 0.8
                source = (
                    self.syncs[job].source if is_in_hand else self.chance.choice(self.world.sources)
                )
                self.world.dealt[deed] += getattr(self, deed)(job, source) is not False
            self.step()
        self.settle()

    def step(self):
        world = self.world
        world.now += 0.1
        world.dealt["steps"] += 1
        for source in world.sources:
            if source.importing and self.chance.random() < 0.1:
                source.put(*source.importing.popitem())
            source.is_away &= self.chance.random() < 0.98
        for job, sync in self.syncs.items():
            sync.step()
            can_know = sync.source not in job.unseen and world.now > self.unseen_until
            if sync.backlog and sync.is_at_rest and can_know:
                assert sync.state.lag_seconds(world.now, None) == 0
                assert job.is_right_for(sync.source), "the lag is 0, but work is owed"

    def settle(self):
        """Each job syncs each of its sources, with a guard that the user has overruled."""
        world, world.failing_passes, world.most_fraction = self.world, 0, 1
        for source in world.sources:
            while source.importing:
                source.put(*source.importing.popitem())
            source.put(source.prefix + b" last", (0, "a"))  # An empty source removes nothing.
            source.is_away = False
        self.come_to_rest()
        for job in world.jobs:
            for source in [each for each in job.languages if each is not self.syncs[job].source]:
                self.restarts(job, source)
                self.come_to_rest()
        for job in world.jobs:
            assert all(map(job.is_right_for, job.languages)), "the results are not a fresh run's"

    def come_to_rest(self):
        deadline = self.world.now + QUIET_SECONDS
        while not all(x.is_at_rest and job.is_right_for(x.source) for job, x in self.syncs.items()):
            assert self.world.now < deadline, "the results are not a fresh run's"
            self.step()
        writes = self.world.writes
        for _ in range(40):
            self.world.now += 3
            self.step()
        assert self.world.writes == writes, "it goes on writing"

    # What users do. One that returns False could not be done just then.

    def edits(self, job, source):
        id = b"%s %d" % (source.prefix, self.chance.randrange(40))
        self.older = {(each, id): each.results.get(id) for each in self.world.jobs}
        source.put(id, (self.chance.random(), self.chance.choice("aab")))

    def deletes(self, job, source):
        source.put(b"%s %d" % (source.prefix, self.chance.randrange(40)), None)

    def saves_a_whole_copy(self, job, source):
        """It puts back the result that the last edited document had before that edit."""
        for (owner, id), result in self.older.items():
            if owner is job and result and id in job.results and id in result.maker.documents:
                # Until the sync has heard its own write, it cannot tell the same one from it.
                if result.fingerprint == self.syncs[job].expected.get(id):
                    job.unseen.add(result.maker)
                return job.store(
                    result.maker, id, job.results[id]._replace(fingerprint=result.fingerprint)
                )
        return False

    def empties(self, job, source):
        for id in list(source.documents):
            source.put(id, None)

    def imports_slowly(self, job, source):
        source.importing = {
            id: x for id, x in source.documents.items() if self.chance.random() < 0.9
        }
        source.documents, source.uuid = {}, fresh()
        source.oplog.append((None, None))

    def loses_a_folder(self, job, source):
        source.is_away = not source.has_stream
        return source.is_away

    def moves_a_folder(self, job, source):
        """Only one that each job holds whole. A folder that also changes much is another one."""
        users = [each for each in self.world.jobs if source in each.languages]
        if source.has_stream or not users or not source.documents:
            return False
        if not all(x.is_right_for(source) and self.syncs[x].source is source for x in users):
            return False
        source.name = fresh()
        for each in users:
            self.restarts(each, source)
            self.syncs[each].judge()

    def restarts(self, job, source):
        """The sync is killed, and started on this source."""
        if passing := self.syncs[job].passing:
            passing.close()
        self.syncs[job] = Sync(self.world, job, source)

    def changes_the_filter(self, job, source):
        job.languages[source] = self.chance.choice(["a", "ab"])
        self.restarts(job, source)

    def changes_an_option(self, job, source):
        job.option = self.chance.randrange(3)
        self.restarts(job, source)

    def reloads_a_failing_job(self, job, source):
        job.option, self.world.failing_passes = job.option + 1, 2
        self.restarts(job, source)

    def drops_the_results(self, job, source):
        job.results, job.uuid = {}, fresh()
        self.unseen_until = self.world.now + LOOK_SECONDS + 1

    def recomputes(self, job, source):
        for id, result in list(job.results.items())[::3]:
            job.results[id] = result._replace(fingerprint=OUT_OF_DATE)
        job.entry.epoch = fresh()
        self.syncs[job].look()

    def restores_a_backup(self, job, source):
        """The first time it takes one. The server later accepts a bookmark from after that."""
        backup, self.backup = self.backup, (source, dict(source.documents), job, dict(job.results))
        if backup is None or not backup[0].has_stream:
            return False
        source, source.documents, job, results = backup
        job.results = {id: x for id, x in job.results.items() if x.maker is not source}
        job.results |= {id: x for id, x in results.items() if x.maker is source}
        for each in self.world.jobs:
            self.restarts(each, source)
            each.unseen.add(source)


DEEDS = {"edits": 30, "deletes": 12, "saves_a_whole_copy": 10, "restarts": 4, "moves_a_folder": 4}
DEEDS |= dict.fromkeys(["empties", "imports_slowly", "loses_a_folder", "changes_the_filter"], 0.7)
DEEDS |= dict.fromkeys(["changes_an_option", "reloads_a_failing_job", "drops_the_results"], 0.7)
DEEDS |= dict.fromkeys(["recomputes", "restores_a_backup"], 0.7)


def run_until(steps):
    """Returns how many seeds that took, and how often each thing happened."""
    dealt = Counter()
    with patch.object(removal, "ALWAYS_REMOVED", 3):  # The sources are small.
        for seed in itertools.count():
            if dealt["steps"] >= steps:
                return seed, dealt
            episode = Episode(seed)
            try:
                episode.run()
            except AssertionError as error:
                error.add_note(f"The seed is {seed}.")
                raise
            dealt += episode.world.dealt
