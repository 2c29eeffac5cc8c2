"""`jobs`, `recompute` and `remove`: commands on a job's stored results, which need no workers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace
from pymongo.errors import PyMongoError

from pipeline.catalog import picking
from pipeline.catalog.entries import (
    JobEntry,
    Recipe,
    delete_entry,
    new_epoch,
    read_entries,
    read_entry,
    save_entry,
)
from pipeline.core.errors import CannotFinish
from pipeline.core.settings import Settings
from pipeline.definition.spec import JobInfo, spec_from_settings
from pipeline.mongo.bulk import Bulk, explained
from pipeline.mongo.client import Db, connect, durable
from pipeline.mongo.documents import (
    FINGERPRINT,
    MERGED_FIELDS,
    PART_COUNT,
    beyond,
    check_format,
    mark_path,
    marks_in,
    part_id,
    results_of,
)
from pipeline.mongo.filters import as_failed_read
from pipeline.pools.local import describe_job
from pipeline.records.identity import OUT_OF_DATE, comparable
from pipeline.runs.server import mongo_settings
from pipeline.state.doorbell import ring
from pipeline.state.folder import StateFolder
from pipeline.state.presence import present, target_of
from pipeline.workers.sinks.hook import Hook
from pipeline.workers.sinks.merge import Merge
from pipeline.workers.sinks.replace import Replace

Document = dict[str, Any]

_PAGE = 1000


@contextlib.contextmanager
def results_database(settings: Settings, where: Document) -> Iterator[Db]:
    with mongo_settings(settings) as server:
        db = connect(server)
        try:
            yield durable(db)
        except PyMongoError as error:
            raise as_failed_read(error, where) from None
        finally:
            db.client.close()


def listed_jobs(db: Db) -> list[Document]:
    return [
        {
            "name": entry.name,
            "collection": entry.collection,
            "job": entry.recipe.job,
            "model": entry.recipe.model or None,
            "revision": entry.recipe.revision or None,
            "sources": [source.name for source in entry.sources],
            "results": db[entry.marks_collection].count_documents(results_of(entry.name)),
            "complete": entry.complete,
        }
        for entry in read_entries(db)
    ]


def chosen_entry(db: Db, settings: Settings) -> JobEntry:
    """That of the job which the flags name, even if the catalog does not have it."""
    if not picking.spells_out_a_job(settings):
        return picking.only_entry(db, picking.named_by_flags(settings))
    info = describe_job(settings, spec_from_settings(settings.job))
    name = picking.name_in_use(db, info, settings.job.name)
    recipe = Recipe(info.label, False, info.version, info.salt, info.hidden_state)
    unlisted = JobEntry(name, info.collection, recipe, has_own_write=info.custom_write)
    return read_entry(db, info.collection, name) or unlisted


def exported_jobs(db: Db, settings: Settings) -> tuple[str, list[str]]:
    """The collection, and the names of the jobs whose documents are wanted. No name means all."""
    job = settings.job
    if job.collection and not job.use and not job.name:
        return job.collection, []
    entry = chosen_entry(db, settings)
    if entry.has_own_write:
        return entry.collection, []
    # `export --job embed` need not say `into`, by which a built-in job that merges is named.
    others = () if job.name else read_entries(db, entry.collection)
    alike = (each.name for each in others if each.name.startswith(f"{entry.name}:"))
    return entry.collection, [entry.name, *alike]


class MatchingResults:
    """A job's results that match a filter. A record's parts count, and are treated, as one."""

    def __init__(self, db: Db, settings: Settings, where: Document) -> None:
        self._db, self._settings, self._where = db, settings, where
        self.entry = entry = chosen_entry(db, settings)
        self._bulk = Bulk(db[entry.marks_collection], lambda call: call())
        self._info = JobInfo(
            entry.name,
            entry.collection,
            None,
            1,
            False,
            "binary",
            True,
            frozenset(),
            b"",
            "",
            False,
        )

    @property
    def is_being_synced(self) -> bool:
        target, state = target_of(self._settings, self._info), StateFolder(self._settings.state_dir)
        return any(who["target"] == target and who["kind"] == "sync" for who in present(state))

    def count(self) -> int:
        return sum(count for count, _ in self._pages())

    def mark_out_of_date(self) -> int:
        path, total = f"{mark_path(self.entry.name)}.{FINGERPRINT}", 0
        with self._telling_syncs():
            for count, documents in self._pages():
                ids = [each["_id"] for each in documents]
                query = {"_id": {"$in": ids}, **results_of(self.entry.name)}
                change = {"q": query, "u": {"$set": {path: OUT_OF_DATE}}, "multi": True}
                for refusal in self._bulk.update_or_refuse([change]).values():
                    raise CannotFinish(explained(refusal, "to mark a result"))
                total += count
        return total

    def remove(self) -> tuple[int, list[str]]:
        """Returns how many went, and why each of the others stays."""
        total, errors, name = 0, list[str](), self.entry.name
        with self._telling_syncs():
            for count, documents in self._pages():
                merged = [x["_id"] for x in documents if MERGED_FIELDS in marks_in(x)[name]]
                own = [x["_id"] for x in documents if MERGED_FIELDS not in marks_in(x)[name]]
                (Hook if self.entry.has_own_write else Replace)(self._info).remove(self._bulk, own)
                refused = Merge(self._info).remove(self._bulk, merged)
                errors += [f"_id {merged[at]!r}: {error}" for at, error in refused.items()]
                total += count - len(refused)
        if not self.is_being_synced and not self.entry.has_results(self._db):
            delete_entry(self._db, self.entry)
        return total, errors

    @contextlib.contextmanager
    def _telling_syncs(self) -> Iterator[None]:
        """Also after a failure, as some results may have changed by then."""
        try:
            yield
        finally:
            save_entry(self._db, replace(self.entry, epoch=new_epoch()), self.entry)
            ring(StateFolder(self._settings.state_dir))

    def _pages(self) -> Iterator[tuple[int, list[Document]]]:
        """How many records each has, and the marks of all their documents."""
        name, last = self.entry.name, set[Any]()
        for ids in self._matching_ids():
            documents = self._marked(ids)
            split = [x for x in documents if PART_COUNT in marks_in(x)[name]]
            whole = [x for x in documents if PART_COUNT not in marks_in(x)[name]]
            sizes = {comparable(x["_id"]["key"]): x for x in split}
            parts = [
                part_id(first["_id"]["key"], number)
                for identity, first in sizes.items()
                if identity not in last  # A record's parts may span pages.
                for number in range(marks_in(first)[name][PART_COUNT])
            ]
            yield len(whole) + len(sizes.keys() - last), whole + self._marked(parts)
            last = set(sizes)

    def _marked(self, ids: list[Any]) -> list[Document]:
        name = self.entry.name
        documents = self._bulk.fetch(ids, [mark_path(name)])
        found = [each for each in documents if marks_in(each).get(name, {}).get(FINGERPRINT)]
        for each in found:
            check_format(marks_in(each)[name], self.entry.marks_collection)
        return found

    def _matching_ids(self) -> Iterator[list[Any]]:
        entry, after = self.entry, list[Any]()
        collection, query = self._bulk.collection, [results_of(entry.name), self._where]
        if entry.has_own_write and self._where:  # The filter is about what the hook has written.
            collection, query = self._db[entry.collection], [self._where]
        while True:
            found = collection.find({"$and": [*query, beyond(after)]}, {"_id": 1}, limit=_PAGE)
            ids = [each["_id"] for each in found.sort("_id")]
            yield list(map(_key_of, ids)) if entry.has_own_write else ids
            if len(ids) < _PAGE:
                return
            after = ids[-1:]


def _key_of(id: Any) -> Any:
    """A job's own write has one mark for all of a record's parts."""
    return id["key"] if isinstance(id, dict) and list(id) == ["key", "part"] else id
