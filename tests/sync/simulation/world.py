"""The server: sources with their oplogs, and each job's results and catalog entry."""

import itertools
import random
from collections import Counter
from typing import NamedTuple

from pipeline.catalog.entries import JobEntry, Recipe
from pipeline.protocol.orders import Identity

_numbers = itertools.count()


def fresh():
    return b"%d" % next(_numbers)


class Result(NamedTuple):
    fingerprint: bytes
    source: bytes  # What its mark says.
    maker: "Source"  # What the mark stands for, whatever the source is called by now.


class Source:
    """A collection with a change stream, or else a folder. No two sources share an id."""

    def __init__(self, has_stream):
        self.name, self.uuid, self.prefix, self.has_stream = fresh(), fresh(), fresh(), has_stream
        self.documents, self.importing, self.oplog = {}, {}, []
        self.is_away = False

    def put(self, id, document):
        if document is None:
            self.documents.pop(id, None)
        else:
            self.documents[id] = document
        self.oplog.append((id, {"operationType": "replace" if document else "delete"}))

    def records(self, languages):
        return {id: each for id, each in self.documents.items() if each[1] in languages}


class Job:
    def __init__(self, name):
        self.name, self.option, self.results, self.uuid = name, 0, {}, fresh()
        self.entry = JobEntry(name, "results", self.recipe(), epoch=fresh())
        self.bookmark = None
        self.languages = {}  # Its filter for each source that it has synced.
        self.unseen = set()  # Sources with a change that neither an event nor a look has shown.

    def recipe(self):
        return Recipe("job.py", False, 1, b"%d" % self.option, b"")

    def fingerprint(self, document):
        return repr((self.option, document)).encode()

    def identity(self, source):
        return Identity(source.uuid, self.uuid, self.entry.epoch)

    def store(self, source, id, result):
        """As in place, where the source's stream tells of each write."""
        self.results[id] = result
        mark = {"k": f"_pipeline.{self.name}.fp", "v": result.fingerprint}
        event = {"operationType": "update", "set": [self.name, mark["k"]], "unset": []}
        source.oplog.append((id, event | {"marks": [mark]}))

    def is_right_for(self, source):
        records = source.records(self.languages[source])
        own = {id: each.fingerprint for id, each in self.results.items() if each.maker is source}
        return own == {id: self.fingerprint(each) for id, each in records.items()}


class World:
    def __init__(self, seed):
        self.chance, self.now, self.dealt = random.Random(seed), 0.0, Counter()
        self.sources = [Source(True), Source(self.chance.random() < 0.5), Source(False)]
        self.jobs = [Job("first"), Job("second")]
        self.writes, self.most_fraction = 0, 0.5
        self.failing_passes = 0
