"""The catalog's documents, and reading and writing them."""

import contextlib
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec
from bson import ObjectId
from msgspec import Struct, field
from pymongo import WriteConcern
from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from pipeline.core.errors import CannotFinish
from pipeline.mongo.client import Db, is_outage, primary
from pipeline.mongo.documents import CATALOG, results_of
from pipeline.protocol.orders import NoteJudgement, Origin
from pipeline.records.identity import short_digest

FORMAT = 1
_MOST_UNSYNCED_SOURCES = 200  # A service may be given a file of a new name every hour.
_UNHURRIED = WriteConcern(w=1)  # Losing a change to the catalog loses no result.


class Recipe(Struct):
    """What a job's results are made with."""

    job: str  # A built-in job's name, or else only a label.
    is_built_in: bool
    version: int | str
    salt: bytes
    hidden_state: bytes
    made_with: bytes = b""
    model: str = ""
    revision: str = ""
    options: dict[str, Any] = field(default_factory=dict)  # Only of a built-in job.
    completed: datetime | None = None  # When a pass with this recipe first reached its end.

    def gives_the_same_as(self, other: "Recipe") -> bool:
        return (
            self.salt == other.salt
            and self.hidden_state == other.hidden_state
            and self.revision == other.revision
        )


class InPlaceReading(Struct):
    """What the jobs that come after an in-place job need to know of it."""

    fields: list[str] | None
    after: list[str]


class SourceEntry(Struct):
    digest: bytes
    name: str
    filter: bytes
    is_filter_changed: bool = False
    results_when_refused: int | None = None
    inherited: list[bytes] = field(default_factory=list)  # Sources whose results it took over.
    is_synced: bool = False


class JobEntry(Struct):
    name: str
    collection: str
    recipe: Recipe
    earlier: Recipe | None = None  # The last completed recipe, kept until `recipe` is completed.
    unmarked_revision: str = ""  # The revision of the results whose marks name none.
    merges: bool = False
    has_own_write: bool = False
    in_place: InPlaceReading | None = None
    sources: list[SourceEntry] = field(default_factory=list)
    complete: bool = False  # Whether its last pass reached its end.
    epoch: bytes = b""  # It changes whenever results go out of date with no change to a record.

    @property
    def marks_collection(self) -> str:
        return f"{self.collection}.pipeline" if self.has_own_write else self.collection

    def current_revisions(self, revision: str) -> frozenset[bytes] | None:
        """The digests that stand for this revision in marks. None if the revision is unknown."""
        if not revision:
            return None
        unmarked = [b""] if revision == self.unmarked_revision else []
        return frozenset([short_digest(revision), *unmarked])

    def use_recipe(self, recipe: Recipe, is_empty: bool) -> None:
        if self.recipe.gives_the_same_as(recipe):
            recipe.completed = self.recipe.completed
        else:
            if self.recipe.completed or not self.earlier:
                self.earlier = self.recipe
            self.complete, self.epoch = False, new_epoch()
        if is_empty:
            recipe.completed = self.earlier = None
        self.recipe = recipe

    def use_source(self, origin: Origin) -> SourceEntry:
        for each in self.sources:  # A source that is read again takes its own results back.
            each.inherited = [digest for digest in each.inherited if digest != origin.digest]
        source = next((each for each in self.sources if each.digest == origin.digest), None)
        if source is None:
            unsynced = [each for each in self.sources if not each.is_synced]
            forgotten = unsynced[:-_MOST_UNSYNCED_SOURCES]
            source = SourceEntry(origin.digest, origin.name, origin.filter)
            self.sources = [*(each for each in self.sources if each not in forgotten), source]
        elif source.filter != origin.filter:
            source.filter, source.is_filter_changed = origin.filter, True
        return source

    def use_judgement(self, order: NoteJudgement) -> None:
        self.sources = [each for each in self.sources if each.digest not in order.inherited]
        for source in self.sources:
            if source.digest == order.source:
                source.inherited, source.is_synced = sorted(order.inherited), True
                source.results_when_refused = order.results_when_refused
                if order.results_when_refused is None:
                    source.is_filter_changed = False
            else:
                source.inherited = [x for x in source.inherited if x not in order.inherited]

    def has_results(self, db: Db) -> bool:
        return db[self.marks_collection].find_one(results_of(self.name), {"_id": 1}) is not None


def new_epoch() -> bytes:
    return ObjectId().binary


def read_entries(db: Db, collection: str | None = None, name: str | None = None) -> list[JobEntry]:
    wanted = {k: {"$eq": v} for k, v in {"collection": collection, "name": name}.items() if v}
    with _unless_refused():
        found = _catalog(db).find(wanted, sort=[("collection", 1), ("name", 1)])
        return list(map(_entry, found))
    return []


def read_entry(db: Db, collection: str, name: str) -> JobEntry | None:
    return next(iter(read_entries(db, collection, name)), None)


def save_entry(db: Db, entry: JobEntry, before: JobEntry | None) -> None:
    """Sets only the fields that differ, so that another command's changes to the rest stay."""
    old = _document(before) if before else {}
    changes = {k: v for k, v in _document(entry).items() if k not in old or old[k] != v}
    if changes:
        with _unless_refused():
            _catalog(db).update_one(_key(entry), {"$set": changes}, upsert=before is None)


def delete_entry(db: Db, entry: JobEntry) -> None:
    with _unless_refused():
        _catalog(db).delete_one(_key(entry))


def _catalog(db: Db) -> Collection[dict[str, Any]]:
    return primary(db).get_collection(CATALOG, write_concern=_UNHURRIED)


def _key(entry: JobEntry) -> dict[str, Any]:
    return {"_id": {"collection": entry.collection, "name": entry.name}}


def _document(entry: JobEntry) -> dict[str, Any]:
    return {"v": FORMAT, **msgspec.to_builtins(entry, builtin_types=(bytes, datetime))}


def _entry(document: dict[str, Any]) -> JobEntry:
    if document.get("v") != FORMAT:
        raise CannotFinish(
            f"{CATALOG} holds an entry in format {document.get('v')}, and this release knows "
            f"only format {FORMAT}. Upgrade pipeline."
        )
    try:
        return msgspec.convert(document, JobEntry, builtin_types=(bytes, datetime))
    except msgspec.ValidationError as error:
        raise CannotFinish(
            f"The entry {document['_id']} of {CATALOG} is damaged: {error}. Delete it. The job's "
            "next run makes it again, and recomputes nothing."
        ) from None


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """A user may have rights only to the collections that a job used before there was a catalog."""
    try:
        yield
    except OperationFailure as error:
        if is_outage(error):
            raise
