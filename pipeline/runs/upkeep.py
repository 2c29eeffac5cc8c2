"""`jobs`, `recompute` and `remove`: commands on a job's stored results, which need no workers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace
from pymongo.errors import OperationFailure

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
from pipeline.definition.spec import spec_from_settings
from pipeline.mongo.bulk import Bulk, explained
from pipeline.mongo.client import Db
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
from pipeline.mongo.stored_results import input_path
from pipeline.pools.local import describe_job
from pipeline.records.identity import OUT_OF_DATE, comparable
from pipeline.state.doorbell import ring
from pipeline.state.folder import StateFolder
from pipeline.state.presence import present, target_of
from pipeline.workers.sinks.hook import remove_progress
from pipeline.workers.sinks.merge import remove_merged
from pipeline.workers.sinks.replace import remove_documents

Document = dict[str, Any]

_PAGE = 1000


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
    """The entry of the job that the flags name. If the catalog lacks it, one is made up."""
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
    if job.name:
        return entry.collection, [entry.name]
    # A built-in job that merges is named after its `into`, which `export --job embed` may omit.
    names = (each.name for each in read_entries(db, entry.collection))
    alike = (name for name in names if name.startswith(f"{entry.name}:"))
    return entry.collection, [entry.name, *alike]


class MatchingResults:
    """A job's results that match a filter. A record's parts count, and are treated, as one."""

    def __init__(self, db: Db, settings: Settings, where: Document) -> None:
        self._db, self._settings, self._where = db, settings, where
        self.entry = chosen_entry(db, settings)
        self._bulk = Bulk(db[self.entry.marks_collection], lambda call: call())

    @property
    def is_being_synced(self) -> bool:
        target = target_of(self._settings, self.entry.collection, self.entry.name)
        commands = present(StateFolder(self._settings.state_dir))
        return any(each["target"] == target and each["kind"] == "sync" for each in commands)

    def count(self) -> int:
        return sum(count for count, _ in self._pages())

    def mark_out_of_date(self) -> int:
        path, total = f"{mark_path(self.entry.name)}.{FINGERPRINT}", 0
        with self._telling_syncs():
            for count, documents in self._pages():
                ids = [each["_id"] for each in documents]
                query = {"_id": {"$in": ids}, **results_of(self.entry.name)}
                update = {"$set": {path: OUT_OF_DATE}, "$unset": {input_path(self.entry.name): ""}}
                change = {"q": query, "u": update, "multi": True}
                for refusal in self._bulk.update_or_refuse([change]).values():
                    raise CannotFinish(explained(refusal, "to mark a result"))
                total += count
        return total

    def remove(self) -> tuple[int, list[str]]:
        """Returns how many results were removed, and why each of the others stays."""
        total, name = 0, self.entry.name
        errors: list[str] = []
        remove_own = remove_progress if self.entry.has_own_write else remove_documents
        with self._telling_syncs():
            for count, documents in self._pages():
                merged = [each["_id"] for each in documents if MERGED_FIELDS in self._mark(each)]
                own = [each["_id"] for each in documents if MERGED_FIELDS not in self._mark(each)]
                remove_own(self._bulk, name, own)
                refused = remove_merged(self._bulk, name, merged)
                errors += [f"_id {merged[at]!r}: {error}" for at, error in refused.items()]
                total += count - len(refused)
        if not self.is_being_synced and not self.entry.has_results(self._db):
            delete_entry(self._db, self.entry)
            with contextlib.suppress(OperationFailure):  # Only reuse has made it, if anything.
                self._bulk.collection.drop_index(input_path(name))
        return total, errors

    @contextlib.contextmanager
    def _telling_syncs(self) -> Iterator[None]:
        """Starts a new epoch at the end, even after a failure, as some results may have changed."""
        try:
            yield
        finally:
            save_entry(self._db, replace(self.entry, epoch=new_epoch()), self.entry)
            ring(StateFolder(self._settings.state_dir))

    def _pages(self) -> Iterator[tuple[int, list[Document]]]:
        """Yields each page's number of records, and all their documents with only their marks."""
        previous: set[Any] = set()  # A record's parts may span two pages.
        for ids in self._matching_ids():
            documents = self._marked(ids)
            whole = [each for each in documents if PART_COUNT not in self._mark(each)]
            split = {
                comparable(each["_id"]["key"]): each
                for each in documents
                if PART_COUNT in self._mark(each)
            }
            new = [part for identity, part in split.items() if identity not in previous]
            part_ids = [
                part_id(part["_id"]["key"], number)
                for part in new
                for number in range(self._mark(part)[PART_COUNT])
            ]
            yield len(whole) + len(new), whole + self._marked(part_ids)
            previous = set(split)

    def _mark(self, document: Document) -> Document:
        return marks_in(document).get(self.entry.name, {})

    def _marked(self, ids: list[Any]) -> list[Document]:
        documents = self._bulk.fetch(ids, [mark_path(self.entry.name)])
        found = [each for each in documents if self._mark(each).get(FINGERPRINT)]
        for each in found:
            check_format(self._mark(each), self.entry.marks_collection)
        return found

    def _matching_ids(self) -> Iterator[list[Any]]:
        entry = self.entry
        after: list[Any] = []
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
