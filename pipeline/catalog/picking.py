"""Finds the job that a command is about, when its flags do not spell the job out."""

import shlex
from datetime import datetime

from pipeline.catalog.entries import JobEntry, Recipe, read_entries
from pipeline.core.errors import UsageError
from pipeline.core.settings import JobSettings, Settings
from pipeline.definition.spec import JobInfo
from pipeline.mongo.client import Db
from pipeline.mongo.documents import MADE_WITH, REVISION, mark_path, results_of
from pipeline.records.identity import short_digest


def spells_out_a_job(settings: Settings) -> bool:
    """Whether the job is to be loaded, and not picked from the catalog.

    `--job-name` without `--job` picks from the catalog, whatever job the config file has.
    """
    flagged = _set_by_flags(settings)
    return bool(settings.job.use) and ("job.use" in flagged or "job.name" not in flagged)


def named_by_flags(settings: Settings) -> JobSettings:
    """The name and the collection to look for in the catalog.

    If the config file has a job, its collection is that job's, so only a flag's counts.
    """
    collection = settings.job.collection
    if settings.job.use and "job.collection" not in _set_by_flags(settings):
        collection = None
    return JobSettings(name=settings.job.name, collection=collection)


def name_in_use(db: Db, info: JobInfo, given_name: str | None) -> str:
    """A built-in job has another name when it merges, and a command that only reads is not told
    whether it does. So this looks for that name in the catalog."""
    if info.built_in and not given_name:
        merging = info.built_in.name_when_merging
        if merging != info.name and read_entries(db, info.collection, merging):
            return merging
    return info.name


def only_entry(db: Db, job: JobSettings) -> JobEntry:
    entries = read_entries(db, job.collection, job.name)
    if len(entries) == 1:
        return entries[0]
    if entries:
        raise UsageError(f"{db.name} has several jobs. Choose one with:{_choices(entries)}")
    raise UsageError(_none_in(db, "no such job"))


def embedding_entry(db: Db, job: JobSettings) -> JobEntry:
    """The newest complete built-in embedding job. Failing that, one that has some results."""
    entries = [
        each
        for each in read_entries(db, job.collection, job.name)
        if each.recipe.is_built_in and each.recipe.job.startswith("embed") and each.has_results(db)
    ]
    if not entries:
        raise UsageError(_none_in(db, "no such results of embed or embed-images"))
    entries = [each for each in entries if _completed(each) != datetime.min] or entries
    newest = max(entries, key=_completed)
    elsewhere = (each for each in entries if each.collection != newest.collection)
    if not all(_is_replaced_by(each, newest) for each in elsewhere):
        raise UsageError(
            f"{db.name} has several collections of vectors. Choose one with:{_choices(entries)}"
        )
    return newest


def usual_recipe(db: Db, entry: JobEntry) -> Recipe:
    """While a job's results are being recomputed, the recipe that more of them have."""

    def count(recipe: Recipe) -> int:
        path, revisions = mark_path(entry.name), entry.current_revisions(recipe.revision)
        query = results_of(entry.name) | {f"{path}.{MADE_WITH}": recipe.made_with}
        if revisions:
            unmarked = [None] if b"" in revisions else []
            query[f"{path}.{REVISION}"] = {"$in": [short_digest(recipe.revision), *unmarked]}
        return db[entry.collection].count_documents(query)

    if entry.earlier is None or not entry.earlier.is_built_in:
        return entry.recipe
    return max(entry.recipe, entry.earlier, key=count)


def _set_by_flags(settings: Settings) -> set[str]:
    return {each.name for each in settings.given if each.origin == "flag"}


def _completed(entry: JobEntry) -> datetime:
    earlier = entry.earlier.completed if entry.earlier else None
    return entry.recipe.completed or earlier or datetime.min


def _is_replaced_by(old: JobEntry, new: JobEntry) -> bool:
    """Whether `new` is the same job on the same sources, with another model."""
    return (
        old.recipe.job == new.recipe.job
        and {each.digest for each in old.sources} == {each.digest for each in new.sources}
        and (old.recipe.model, old.recipe.revision) != (new.recipe.model, new.recipe.revision)
    )


def _choices(entries: list[JobEntry]) -> str:
    flags = (["--collection", each.collection, "--job-name", each.name] for each in entries)
    return "".join(f"\n  {shlex.join(each)}" for each in flags)


def _none_in(db: Db, what: str) -> str:
    known = read_entries(db)
    listed = f" It has:{_choices(known)}\n" if known else " "
    return (
        f"The catalog of the database {db.name} has {what}.{listed}Give the same --database, --uri "
        "and --state-dir as the run had. A job of your own, or one that has not run since an "
        "upgrade, may need its --job and --option flags."
    )
