"""`jobs`, `recompute` and `remove`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.cli.flags import Json, Where, with_flags
from pipeline.cli.output import show, show_json
from pipeline.core import log
from pipeline.core.errors import UsageError

if TYPE_CHECKING:
    from pipeline.runs.upkeep import MatchingResults

_SHOWN_ERRORS = 3
_OF_A_JOB = "config job job_name option collection uri database state_dir set"


@with_flags("config uri database state_dir set")
def jobs(flags: Any, as_json: Json = False) -> None:
    """List the jobs that have results in the database."""
    from pipeline.core.config import load_settings
    from pipeline.runs.server import results_database
    from pipeline.runs.upkeep import listed_jobs

    settings = load_settings(flags)
    with results_database(settings, {}) as db:
        listed = listed_jobs(db)
    for job in listed:
        if as_json:
            show_json(job)
            continue
        model = f" with {job['model']} at {(job['revision'] or '?')[:12]}" if job["model"] else ""
        show(
            f"{job['name']} in {job['collection']}: {job['job']}{model}, "
            f"{log.amount(job['results'], 'result')} from {'; '.join(job['sources'])}, "
            + ("complete" if job["complete"] else "not complete")
        )
    if not listed:
        log.say(f"The catalog of the database {settings.results.database} has no jobs.")


@with_flags(_OF_A_JOB)
def recompute(flags: Any, where: Where = None) -> None:
    """Mark a job's results as out of date. They stay until a sync or a run replaces them."""
    with _matching(flags, where) as results:
        marked = _described(results, results.mark_out_of_date())
        who = "The running sync" if results.is_being_synced else "The job's next run or sync"
    log.say(f"Marked {marked} as out of date. {who} computes them again.")


@with_flags(_OF_A_JOB)
def remove(
    flags: Any,
    where: Where = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
) -> None:
    """Remove a job's results, and nothing else."""
    with _matching(flags, where) as results:
        if not yes and (count := results.count()):
            described = log.printable(_described(results, count))
            if not sys.stdin.isatty():
                raise UsageError(f"This would remove {described}. Pass --yes to do so.")
            if not typer.confirm(f"Remove {described}?", err=True):
                log.say("Nothing was removed.")
                return
        count, errors = results.remove()
        log.say(f"Removed {_described(results, count)}.")
        if count and results.entry.has_own_write:
            log.warn("only their progress went. What the job's own write made of them stays.")
        if count and results.is_being_synced:
            log.warn("a sync of this job is running, and computes those of its records again.")
    for error in errors[:_SHOWN_ERRORS]:
        log.warn(error)
    if errors:
        log.complain(f"{log.amount(len(errors), 'result')} could not be removed.")
        raise typer.Exit(1)


@contextlib.contextmanager
def _matching(flags: Any, where: str | None) -> Iterator["MatchingResults"]:
    from pipeline.core.config import load_settings
    from pipeline.mongo.filters import parse_filter
    from pipeline.runs.server import results_database
    from pipeline.runs.upkeep import MatchingResults

    settings = load_settings(flags)
    wanted = {} if where is None else parse_filter(where)
    with results_database(settings, wanted) as db:
        yield MatchingResults(db, settings, wanted)


def _described(results: "MatchingResults", count: int) -> str:
    entry = results.entry
    return f"{log.amount(count, 'result')} of the job {entry.name!r} in {entry.collection}"
