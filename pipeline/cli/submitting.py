"""`submit`, `retry` and `cancel`."""

import sys
import time
from typing import Annotated, Any

import typer

from pipeline.cli.flags import Force, Inputs, Json, Limit, with_flags
from pipeline.cli.output import conclude, open_ledger, show, show_json
from pipeline.cli.results import RunId
from pipeline.cli.running import run_now
from pipeline.core import log
from pipeline.core.errors import CannotFinish, UsageError

Wait = Annotated[bool, typer.Option("--wait", help="Wait for it, and end as `run` would.")]
Timeout = Annotated[
    float | None, typer.Option(metavar="SECONDS", min=0, help="Give up waiting after this long.")
]


@with_flags("config job collection reuse state_dir set", reads=True)
def submit(
    flags: Any,
    inputs: Inputs = None,
    wait: Wait = False,
    timeout: Timeout = None,
    force: Force = False,
    limit: Limit = None,
    as_json: Json = False,
) -> None:
    """Queue a snapshot of the inputs for the daemon."""
    from pipeline.core.config import load_settings
    from pipeline.inputs.sources import sources_for
    from pipeline.state import spool
    from pipeline.state.ledger import Request
    from pipeline.state.presence import present, serves, tuning_of

    settings = load_settings(flags)
    sources, job = sources_for(inputs or (), settings.input), _addressee(settings.job)
    request = Request(sources, settings.input, job, force=force, limit=limit)
    with open_ledger(settings) as ledger:
        daemons = [who for who in present(ledger.state) if serves(who, request.job)]
        differs = any(who["tuning"] != tuning_of(settings.job) for who in daemons)
        if differs and (flags.option or flags.key):
            log.warn(
                "the daemon's own options and key apply to a submission, not those given here."
            )
        _queued(ledger, spool.submit(ledger, request), wait, timeout, as_json)


@with_flags()
def retry(
    flags: Any, id: RunId = None, wait: Wait = False, timeout: Timeout = None, as_json: Json = False
) -> None:
    """Run failed records again: those of ID, or all that are open for the latest job."""
    from msgspec.structs import replace

    from pipeline.core.config import load_settings
    from pipeline.core.summary import Summary
    from pipeline.state import spool
    from pipeline.state.ledger import Request
    from pipeline.state.presence import present

    settings = load_settings(flags)
    with open_ledger(settings) as ledger:
        entry = ledger.get(id) if id else ledger.latest()
        # A failed submission is queued again whole. If its input was wrong, only on request.
        was_refused = entry and entry.exit_status == UsageError.exit_status
        if entry and entry.state == "failed" and entry.request.snapshot and (id or not was_refused):
            snapshot = spool.snapshot_folder(ledger.state, entry.request)
            if snapshot.exists() and ledger.revive(entry.id):
                return _queued(ledger, entry.id, wait, timeout, as_json)
            if snapshot.exists():
                log.say(
                    "Later input has run, so only its failed records are retried. "
                    f"Its files are in {snapshot}."
                )
        failures = ledger.failures(id, entry.target) if entry and entry.target else ()
        if entry is None or not any(failure.record for failure in failures):
            log.say("Nothing to retry. A record that could not be read must be mended in its file.")
            if as_json:
                show_json(Summary().as_json())
            return
        request = Request(retry=id or 0, target=entry.target)
        if entry.request.is_live:
            request = replace(request, sources=entry.request.sources, input=entry.request.input)
        daemon = next((who for who in present(ledger.state) if who["target"] == entry.target), None)
        if entry.kind == "submission" or (daemon and daemon["kind"] != "run"):
            job = _addressee(entry.request.job if entry.kind == "submission" else settings.job)
            submission = ledger.add("submission", replace(request, job=job))
            return _queued(ledger, submission, wait, timeout, as_json)
    run_now(load_settings(flags, entry.request.settings, entry.request.given), request, as_json)


@with_flags("config state_dir")
def cancel(
    flags: Any, id: Annotated[int, typer.Argument(metavar="ID", help="A submission.")]
) -> None:
    """Withdraw a submission. What it has stored stays."""
    from pipeline.core.config import load_settings

    with open_ledger(load_settings(flags)) as ledger:
        if ledger.get(id).kind == "run":
            raise UsageError(f"{id} is a run, not a submission. Stop a run with Ctrl-C.")
        if not ledger.finish(id, "cancelled", 3, "It was cancelled."):
            raise UsageError(f"Submission {id} has already ended: it is {ledger.get(id).state}.")
    log.say(f"Cancelled submission {id}.")


def _addressee(job: Any) -> Any:
    """The job's settings that say which daemon a submission is for, and whether it may reuse."""
    return type(job)(use=job.use or None, name=job.name, collection=job.collection, reuse=job.reuse)


def _queued(ledger: Any, id: int, wait: bool, timeout: float | None, as_json: bool) -> None:
    """Wake the daemon for a submission that was just queued, and wait for it if asked to."""
    from pipeline.state.doorbell import ring
    from pipeline.state.presence import present, serves

    ring(ledger.state)
    request = ledger.get(id).request
    job, everyone = request.job, present(ledger.state)
    if not any(serves(who, job) or who["target"] == request.target for who in everyone):
        for_job = f" for {job.use}" if job.use else ""
        log.warn(
            f"no daemon is running{for_job} on {ledger.state.path}. "
            f"Submission {id} will wait for one."
        )
    if not wait and timeout is None:
        if as_json:
            show_json({"id": id, "state": "queued"})
        elif sys.stdout.isatty():
            show(f"Queued submission {id}.")
        return
    started = time.monotonic()
    while (state := ledger.state_of(id)) in ("queued", "running"):
        if timeout is not None and time.monotonic() - started > timeout:
            raise CannotFinish(
                f"The wait timed out: submission {id} is still {state}, and goes on."
            )
        time.sleep(0.05)
    if (entry := ledger.get(id)).state != "done":
        log.complain(f"Submission {id} did not finish. {entry.error}")
        raise typer.Exit(entry.exit_status)
    conclude(entry.summary, as_json)
