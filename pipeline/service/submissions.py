"""The daemon's workload: it works through submissions in order."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator

from pipeline.core import log
from pipeline.core.errors import PipelineError, StoppedEarly, UsageError
from pipeline.host.loop import SOON, Steps
from pipeline.runs.run import Run
from pipeline.runs.sources import source_for
from pipeline.runs.sources.base import Place
from pipeline.service.workload import WIND_DOWN_SECONDS, ServiceHost
from pipeline.state import spool
from pipeline.state.ledger import Entry, Ledger, Request
from pipeline.state.presence import Presence, present

MOST_STRIKES = 10
_POLL_SECONDS = 0.25
_SWEEP_SECONDS = 600


class Submissions:
    kind = "daemon"

    def __init__(self) -> None:
        self._sweep_at = 0.0

    def work(self, service: ServiceHost) -> Steps[None]:
        session, ledger, presence = service.place
        if time.monotonic() > self._sweep_at:
            keep_days = session.settings.daemon.keep_days
            spool.sweep(ledger, keep_days)
            keep_seconds = max(keep_days * 86400, spool.SHORTEST_KEEP_SECONDS)
            self._sweep_at = time.monotonic() + min(keep_seconds, _SWEEP_SECONDS)
        if entry := claim_next(ledger, presence):
            yield from work_on(service, entry)
            # A sweep reads every waiting submission, so do it only once the backlog is empty.
            if next(backlog(ledger, presence), None) is None:
                self._sweep_at = 0.0
            elif entry.request.snapshot and ledger.state_of(entry.id) == "done":
                shutil.rmtree(
                    spool.snapshot_folder(ledger.state, entry.request), ignore_errors=True
                )
        else:
            yield from service.idle()

    def owed(self, place: Place) -> list[Entry]:
        return list(backlog(place.ledger, place.presence))


def work_on(service: ServiceHost, entry: Entry) -> Steps[None]:
    session, ledger, _ = service.place
    verb = "resumes" if entry.started else "starts"
    log.say(f"Submission {entry.id} {verb}: {_input_of(entry.request)}")
    service.show(f"Submission {entry.id}")
    try:
        run = Run(service.place, entry, source_for(service.place, entry.request))
    except UsageError as error:
        return fail(ledger, entry, error.exit_status, str(error))
    try:
        yield from follow(service, run, f"Submission {entry.id}")
        ledger.save_progress(entry.id, run.summary)
        if not run.complete:
            ledger.requeue(entry.id)
        elif ledger.finish(entry.id, "done", int(run.summary.failed > 0)):
            verdict = f" {run.summary.verdict}" if run.summary.stored else ""
            tell = log.warn if run.summary.failed else log.say
            tell(f"Submission {entry.id} is done. {run.summary}{verdict}")
    except (UsageError, StoppedEarly) as error:
        ledger.save_progress(entry.id, run.summary)
        fail(ledger, entry, error.exit_status, str(error))
    except (PipelineError, GeneratorExit):
        # Such an error is not this submission's fault, unless it is what has filled the disk.
        # Then it keeps its strike, so that it is set aside in the end.
        if not ledger.state.is_full():
            ledger.requeue(entry.id)
        raise
    # This submission's last writes must not land after those of the next one.
    while run.is_busy and not service.must_give_way:
        service.show("Finishing the work under way")
        session.scheduler.raise_fault()
        yield SOON
    session.scheduler.rest()
    run.clean_up()


def _input_of(request: Request) -> str:
    if request.retry is not None:
        return "failed records"
    names = request.names
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more if names else "no files"


def follow(service: ServiceHost, run: Run, label: str) -> Steps[None]:
    """Drive a run until it ends or is cancelled, or until the service stops or reloads."""
    session, ledger, _ = service.place
    id, deadline = run.entry.id, None
    polled_at, has_stored = 0.0, False
    with contextlib.closing(run.steps()) as steps:
        for seconds in steps:
            yield seconds
            now, summary = time.monotonic(), run.summary
            if deadline is None and service.must_give_way:
                deadline = now + WIND_DOWN_SECONDS
                run.wind_down()
            if deadline is not None and (now >= deadline or session.scheduler.waits.reason):
                break
            if now - polled_at > _POLL_SECONDS:
                polled_at = now
                service.show(f"{label}: {summary.finished:,} of {summary.records:,}", publish=False)
                if summary.stored and not has_stored:
                    has_stored = True
                    ledger.clear_strikes(id)
                if ledger.state_of(id) == "cancelled":
                    log.say(f"Submission {id} was cancelled.")
                    break


def backlog(ledger: Ledger, presence: Presence) -> Iterator[Entry]:
    """This daemon's submissions, oldest first. Daemons of other jobs may share the folder."""
    others = None  # The targets of other live commands, which are read only if needed.
    for entry in ledger.unfinished():
        if entry.kind == "submission" and presence.serves(entry.request.job):
            if others is None:
                others = {who["target"] for who in present(ledger.state)} - {presence.target}
            if (entry.request.target or entry.target) not in others:
                yield entry


def claim_next(ledger: Ledger, presence: Presence) -> Entry | None:
    for entry in backlog(ledger, presence):
        files = (source.path for source in spool.sources_of(ledger.state, entry.request))
        lost = next((file for file in files if not os.path.isfile(file)), None)
        if lost and entry.request.snapshot:
            fail(ledger, entry, 2, f"Its snapshot {lost} is gone. Submit the input again.")
        elif entry.request.target not in (None, presence.target):
            why = "Those failures are of another job, collection or server than the daemon's."
            fail(ledger, entry, 2, why)
        elif entry.strikes >= MOST_STRIKES and any(
            other.id > entry.id for other in backlog(ledger, presence)
        ):
            why = (
                f"The daemon ended {entry.strikes} times while it worked on this, with nothing "
                "stored, so it was set aside for the next. The log says why."
            )
            fail(ledger, entry, 3, why)
        elif ledger.claim(entry, presence.target):
            return entry
    return None


def fail(ledger: Ledger, entry: Entry, exit_status: int, error: str) -> None:
    if ledger.finish(entry.id, "failed", exit_status, log.hide_passwords(error)):
        log.complain(f"Submission {entry.id} failed. {error}")
