"""A run that starts its own workers and ends them afterwards."""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.errors import CannotFinish, UsageError
from pipeline.core.settings import Settings
from pipeline.core.summary import Summary
from pipeline.definition.spec import JobSpec
from pipeline.host.loop import Loop
from pipeline.runs.enrolment import begin_run
from pipeline.runs.run import Run
from pipeline.runs.session import Session
from pipeline.runs.sources import source_for
from pipeline.runs.sources.base import Place, RemovalJudge
from pipeline.state.folder import StateFolder, explaining_disks
from pipeline.state.ledger import BOOKMARK, Ledger, Request
from pipeline.state.presence import Presence


def run_once(
    settings: Settings,
    spec: JobSpec,
    request: Request,
    records: Iterable[object] | None = None,
    watch: Callable[[Run], None] = lambda run: None,
    sweeper: RemovalJudge | None = None,
) -> Summary:
    started, loop = time.monotonic(), Loop()
    with explaining_disks(settings.state_dir), contextlib.ExitStack() as stack:
        # This is entered first, so that the target stays locked until the workers are gone.
        claims = stack.enter_context(contextlib.ExitStack())
        session = stack.enter_context(Session(loop, settings, spec))
        state = StateFolder(settings.state_dir)
        ledger = claims.enter_context(contextlib.closing(Ledger(state)))
        session.start_server()
        loop.run(session.importing())
        presence = claims.enter_context(
            contextlib.closing(Presence(state, settings, session.info, "run"))
        )
        session.start_scheduler()
        session.announce()

        if request.target not in (None, presence.target):
            raise UsageError(
                "Those failures are of another job, collection or server. Give retry the same "
                "--job, --collection and --uri as their run had."
            )
        read_as = settings.input if request.retry is None else request.input
        request = replace(request, input=read_as, given=settings.given)
        place = Place(session, ledger, presence)
        source = source_for(place, request, records)
        source.sweeper = sweeper
        entry = begin_run(place, request)
        # A sync must not resume from its bookmark, as this run may change results behind its back.
        if ledger.note(presence.target, BOOKMARK):
            ledger.set_note(presence.target, BOOKMARK, None)
        run = Run(place, entry, source)
        run.report.started = started
        try:
            with contextlib.closing(run.steps()) as steps:
                for seconds in steps:
                    watch(run)
                    loop.turn(seconds)
            if sweeper and sweeper.is_refused:
                raise CannotFinish(f"{run.summary} {sweeper.withheld}")
            if sweeper and sweeper.withheld:
                log.warn(sweeper.withheld)
        except BaseException as error:
            with contextlib.suppress(sqlite3.Error):
                ledger.save_progress(entry.id, run.summary)
                ledger.fail(entry.id, error)
            raise
        ledger.save_progress(entry.id, run.summary)
        ledger.finish(entry.id, "done", int(run.summary.failed > 0))
        return run.summary
