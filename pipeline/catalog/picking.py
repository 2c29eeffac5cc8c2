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
    """`--job-name` without `--job` picks from the catalog, whatever job the config file has."""
    flagged = {each.name for each in settings.given if each.origin == "flag"}
    return bool(settings.job.use) and ("job.use" in flagged or "job.name" not in flagged)


def named_by_flags(settings: Settings) -> JobSettings:
    """The name and the collection to look for. The config file's may be those of its own job."""
    flagged = {each.name for each in settings.given if each.origin == "flag"}
    is_of_another = settings.job.use and "job.collection" not in flagged
    return JobSettings(
        name=settings.job.name, collection=None if is_of_another else settings.job.collection
    )


def name_in_use(db: Db, info: JobInfo, given_name: str | None) -> str:
    """A command that only reads is not told whether the job merges, on which its name depends."""
    merging = info.built_in.name_when_merging if info.built_in and not given_name else info.name
    return (
        merging
        if merging != info.name and read_entries(db, info.collection, merging)
        else info.name
    )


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
    if not all(_is_succeeded(each, newest) for each in elsewhere):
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
            unmarked = [None] * (b"" in revisions)
            query[f"{path}.{REVISION}"] = {"$in": [short_digest(recipe.revision), *unmarked]}
        return db[entry.collection].count_documents(query)

    if entry.earlier is None or not entry.earlier.is_built_in:
        return entry.recipe
    return max(entry.recipe, entry.earlier, key=count)


def _completed(entry: JobEntry) -> datetime:
    earlier = entry.earlier.completed if entry.earlier else None
    return entry.recipe.completed or earlier or datetime.min


def _is_succeeded(old: JobEntry, new: JobEntry) -> bool:
    """A change of model fills a second collection from the same sources."""
    sources = [{source.digest for source in each.sources} for each in (old, new)]
    models = [(each.recipe.model, each.recipe.revision) for each in (old, new)]
    return sources[0] == sources[1] and models[0] != models[1] and old.recipe.job == new.recipe.job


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
