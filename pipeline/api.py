"""`pipeline.run`, `pipeline.map` and `pipeline.search`."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.config import Flags, load_settings
from pipeline.core.errors import UsageError, suggestion
from pipeline.core.settings import Settings
from pipeline.core.summary import Summary
from pipeline.definition.job import Job
from pipeline.definition.spec import JobSpec, spec_from_object, spec_from_settings
from pipeline.inputs.sources import check_choice, sources_for
from pipeline.pools.resources import memory_at_start
from pipeline.runs.mapping import map_records
from pipeline.runs.oneoff import run_once
from pipeline.runs.progress import Progress
from pipeline.state.ledger import Request
from pipeline.syncing.sweeping import Sweeper

Path = str | os.PathLike[str]
Runnable = Job | type[Job] | Path
Inputs = Path | Iterable[Path] | Iterable[Mapping[str, Any]] | None


class SharedFlags(TypedDict, total=False):
    """The flags that every command takes. `set` and `option` may also be NAME=VALUE texts."""

    config: Path | None
    job_name: str | None
    option: Mapping[str, Any] | Sequence[str] | None
    options: Mapping[str, Any] | Sequence[str] | None
    key: str | Sequence[str] | None
    collection: str | None
    uri: str | None
    database: str | None
    state_dir: Path | None
    reuse: bool | None
    engine: Literal["local", "ray"] | None
    set: Mapping[str, Any] | Sequence[str] | None


class RunFlags(SharedFlags, total=False):
    """Those of the commands that read records, too."""

    from_: str | None
    where: str | Mapping[str, Any] | None
    fields: str | Sequence[str] | None
    in_place: bool | None
    after: str | Sequence[str] | None
    files: str | None
    refresh: bool | None
    exclude: str | Sequence[str] | None


def run(
    job: Runnable,
    inputs: Inputs = None,
    *,
    force: bool = False,
    limit: int | None = None,
    profile: bool = False,
    **flags: Unpack[RunFlags],
) -> Summary:
    """Run a job on paths, an iterable of dicts or the collection `from_`, and store the results.

    The keywords are the flags of `pipeline run`. Failed records are counted in the summary;
    what would be exit status 2 or 3 raises `UsageError` or `CannotFinish`.
    """
    if limit is not None and (type(limit) is not int or limit < 1):
        raise UsageError(f"limit must be a whole number, 1 or more, not {limit!r}.")
    return _once(job, inputs, Request(force=force, limit=limit, profile=profile), dict(flags))


def sync(
    job: Runnable, inputs: Inputs = None, *, once: bool = True, **flags: Unpack[RunFlags]
) -> Summary:
    """As `run`, and remove the results of records that are gone: `pipeline sync --once`."""
    if not once:
        raise UsageError("pipeline.sync makes one pass. The command `pipeline sync` keeps going.")
    return _once(job, inputs, Request(mirror=True), dict(flags))


def _once(job: Runnable, inputs: Any, request: Request, flags: dict[str, Any]) -> Summary:
    if isinstance(where := flags.get("where"), Mapping):
        from pipeline.mongo.filters import filter_text

        flags["where"] = filter_text(where)
    settings, spec = _resolve(job, flags)
    if isinstance(inputs, dict):
        raise UsageError("inputs must be paths or an iterable of dicts. Put one record in a list.")
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    rest = iter(() if given is None else given)
    first = list(itertools.islice(rest, 1))
    records: Iterable[Any] | None = itertools.chain(first, rest)
    if inputs is None or (first and isinstance(first[0], str | os.PathLike)):
        request = replace(request, sources=sources_for(list(records or ()), settings.input))
        records = None
    else:
        check_choice(settings.input, has_input=True)
    with Progress() as progress:
        summary = run_once(
            settings, spec, request, records, progress.show, Sweeper() if request.mirror else None
        )
    log.say(f"{summary}\n{summary.verdict}")
    return summary


def map(
    job: Runnable,
    records: Iterable[Mapping[str, Any]],
    *,
    inline: bool = False,
    db: Any = None,
    **flags: Unpack[SharedFlags],
) -> Iterator[Any]:
    """Yield each record's result in order: `None` if dropped, a list if split into parts.

    Nothing is stored. A record that fails raises `RecordError` when its turn comes.
    `inline` runs the hooks in this thread, for tests and debuggers, with `db` as their database.
    """
    if inline:
        from pipeline.definition.loading import LoadedJob
        from pipeline.runs.inline import map_inline

        settings, spec = _resolve(job, flags, shipped=False)
        loaded = LoadedJob(spec, None if isinstance(job, str | os.PathLike) else job)
        return map_inline(settings, loaded, records, db)
    if db is not None:
        raise UsageError("db= needs inline=True. Workers connect with uri= and database=.")
    return map_records(*_resolve(job, flags), records)


def search(
    job: Runnable | None,
    text: str | os.PathLike[str],
    *,
    limit: int = 10,
    where: str | Mapping[str, Any] | None = None,
    rerank: bool = False,
    **flags: Unpack[SharedFlags],
) -> list[dict[str, Any]]:
    """The job's stored results that are nearest to the text, by exact cosine, the best first.

    Each is `{"score": ..., "document": ...}`. For `embed-images`, `text` names an image's file.
    With `None` for the job, it is taken from the catalog, as by `pipeline search` with no `--job`.
    The model stays loaded for the next search. With `rerank`, each also has a `rerank_score`.
    """
    from pipeline.mongo.filters import parse_filter
    from pipeline.runs.search import Search

    query = os.fspath(text) if isinstance(text, os.PathLike) else text
    wanted = {} if where is None else parse_filter(where)
    settings, spec = (_settings("", flags), None) if job is None else _resolve(job, flags)
    return Search(settings, spec).nearest(query, limit, wanted, rerank)


def _resolve(
    job: Runnable, flags: Mapping[str, Any], shipped: bool = True
) -> tuple[Settings, JobSpec]:
    if isinstance(job, str | os.PathLike):
        settings = _settings(os.fspath(job), flags)
        return settings, spec_from_settings(settings.job)
    settings = _settings("", flags)
    return settings, spec_from_object(job, settings.job, shipped)


def _settings(job: str, flags: Mapping[str, Any]) -> Settings:
    memory_at_start.cache_clear()
    flags = {"option" if name == "options" else name: value for name, value in flags.items()}
    flags.pop("json", None)  # The summary is the return value.
    known = [name for name in Flags.__struct_fields__ if name != "job"]
    for name in flags:
        if name not in known:
            raise UsageError(f"Unknown flag {name!r}. {suggestion(name, known)}")
    return load_settings(Flags(job=job, **flags))
