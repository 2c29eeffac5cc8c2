"""`run`, `sync` and `plan`."""

import contextlib
import sys
from typing import Annotated, Any, NoReturn

import typer

from pipeline.cli.flags import Force, Inputs, Json, Limit, Profile, with_flags
from pipeline.cli.output import conclude, show, show_json
from pipeline.core import log


@with_flags(reads=True)
def run(
    flags: Any,
    inputs: Inputs = None,
    force: Force = False,
    limit: Limit = None,
    profile: Profile = False,
    as_json: Json = False,
) -> None:
    """Run the job on the inputs, skipping what is already stored."""
    from pipeline.core.config import load_settings
    from pipeline.inputs.sources import sources_for
    from pipeline.state.ledger import Request

    settings = load_settings(flags)
    sources = sources_for(inputs or (), settings.input)
    run_now(settings, Request(sources, force=force, limit=limit, profile=profile), as_json)


@with_flags(reads=True)
def sync(
    flags: Any,
    inputs: Inputs = None,
    once: Annotated[bool, typer.Option("--once", help="Make one pass, and end.")] = False,
    as_json: Json = False,
) -> None:
    """Make the results mirror a collection or files, and keep them so."""
    from pipeline.core.config import load_settings
    from pipeline.inputs.sources import sources_for
    from pipeline.state.ledger import Request

    settings = load_settings(flags)
    if once:
        run_now(settings, Request(sources_for(inputs or (), settings.input), mirror=True), as_json)
    from pipeline.service.daemon import Daemon
    from pipeline.syncing.workload import Sync

    # Refuse a wrong input now, before the model takes its time to load.
    sources_for(inputs or (), settings.input, lambda remark: None)
    raise typer.Exit(Daemon(flags, Sync(inputs or ())).serve())


def run_now(settings: Any, request: Any, as_json: bool) -> NoReturn:
    from pipeline.definition.spec import spec_from_settings
    from pipeline.runs.oneoff import run_once
    from pipeline.runs.progress import Progress
    from pipeline.syncing.sweeping import Sweeper

    sweeper = Sweeper() if request.mirror else None
    with contextlib.redirect_stdout(sys.stderr), Progress() as progress:
        spec = spec_from_settings(settings.job)
        summary = run_once(settings, spec, request, watch=progress.show, sweeper=sweeper)
    conclude(summary, as_json)


@with_flags("config job option set")
def plan(flags: Any, as_json: Json = False) -> None:
    """Show the cores, memory and GPUs found, and the sizes that a run would start with."""
    from pipeline.core.config import load_settings
    from pipeline.scheduler.plan import explained_plan

    settings = load_settings(flags)
    found = explained_plan(settings, _describe(settings) if settings.job.use else None)
    if as_json:
        show_json(found)
        return
    rows = [
        ("cores", found["cores"]["value"], found["cores"]["reason"]),
        ("memory", log.size(found["memory_bytes"]["value"]), found["memory_bytes"]["reason"]),
        ("GPUs", len(found["gpus"]), found["no_gpu_reason"]),
    ]
    for gpu in found["gpus"]:
        free, total = log.size(gpu["free_bytes"]), log.size(gpu["total_bytes"])
        rows.append(("", "", f"{gpu['label']}: {free} of {total} free"))
    rows += [(stage, size["value"], size["reason"]) for stage, size in found["workers"].items()]
    for device in found["devices"]:
        rows.append(("infer", 1, f"a consumer on {device['name']}"))
        rows += [
            (f"  {name}", device[name]["value"], device[name]["reason"])
            for name in ("batch_size", "streams")
        ]
    show("\n".join(f"{name:<13}{value:>9}  {reason}".rstrip() for name, value, reason in rows))


def _describe(settings: Any) -> Any:
    from pipeline.definition.spec import spec_from_settings
    from pipeline.pools.local import describe_job

    return describe_job(settings, spec_from_settings(settings.job))
