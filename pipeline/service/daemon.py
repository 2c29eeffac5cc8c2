"""The daemon: keeps the workers and the model warm, and works through submissions in order."""

import contextlib
import signal
import sqlite3
import time
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.config import Flags, load_settings
from pipeline.core.errors import InputError, PipelineError, StoppedEarly, UsageError
from pipeline.core.settings import Settings
from pipeline.core.spec import spec_from_settings
from pipeline.engine.report import figures
from pipeline.engine.run import Run, prepared
from pipeline.engine.session import Session
from pipeline.service.notify import Notifier
from pipeline.state import spool
from pipeline.state.folder import StateFolder, explaining_disks
from pipeline.state.ledger import Entry, Ledger
from pipeline.state.presence import Presence, target_of

_POLL_SECONDS = 0.25
_WIND_DOWN_SECONDS = 45  # With the time that closing takes, within the unit's TimeoutStopSec.
_SWEEP_SECONDS = 600


class _Stopped(BaseException):
    pass


class Daemon:
    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._notifier = Notifier()
        self._stop_signal = 0
        self._reload_asked = False
        self._status = "Starting"
        self._metrics: Any = None
        self._setting_up: Any = None

    def serve(self) -> int:
        """Returns the exit status."""
        self._listen()
        settings = self._settings()
        with explaining_disks(settings.state_dir), contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(_Stopped))
            self._state = StateFolder(settings.state_dir)
            self._ledger = stack.enter_context(contextlib.closing(Ledger(self._state)))
            self._session = self._import(settings)
            stack.callback(self._close)
            self._presence: Presence | None = None
            self._presence = Presence(self._state, settings, self._session.info, "daemon")
            self._serve_metrics(settings)
            self._warm(self._session)
            self._notifier.ready()
            log.say("Ready.")
            self._work()
        log.say("Stopped.")
        return 130 if self._stop_signal == signal.SIGINT else 0

    def _listen(self) -> None:
        def stop(number: int, _: object) -> None:
            self._stop_signal = number

        def reload(*_: object) -> None:
            self._reload_asked = True

        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGHUP, reload)

    def _settings(self) -> Settings:
        settings = load_settings(self._flags)
        if settings.mongo.uri is None:
            raise UsageError(
                'The daemon needs mongo.uri. Give your server\'s URI, or set it to "private" to '
                "keep the results in the state folder."
            )
        return settings

    def _close(self) -> None:
        self._notifier.stopping()
        self._session.close()
        for held in (self._presence, self._metrics):
            if held:
                held.close()

    def _drive(self, steps: Iterable[None]) -> None:
        for _ in steps:
            self._beat()

    def _beat(self) -> None:
        self._notifier.beat(self._status)
        if self._stop_signal:
            raise _Stopped

    def _import(self, settings: Settings) -> Session:
        session = Session(settings, spec_from_settings(settings.job))
        try:
            self._listen()  # Ray installs handlers of its own.
            self._drive(session.importing())
            session.start_server()
            session.supervise()
        except BaseException:
            session.close()
            raise
        return session

    def _warm(self, session: Session) -> None:
        """Start every worker and load the model. An outage does not hold that up."""
        supervisor = session.supervisor
        session.announce()
        supervisor.keep_warm = True
        self._status = "Loading the model"
        setting_up = prepared(session)
        for _ in setting_up:
            self._beat()
            if supervisor.is_ready and supervisor.waits.in_outage:
                self._setting_up = setting_up
                return
        self._setting_up = None
        while not supervisor.is_ready:
            session.step()
            self._beat()

    def _work(self) -> None:
        swept_at = published_at = 0.0
        while True:
            assert self._presence is not None
            self._status = self._waiting_status() or "Idle"
            self._beat()
            if self._reload_asked and (candidate := self._reloaded()):
                self._switch_to(candidate)
            if time.monotonic() - swept_at > _SWEEP_SECONDS:
                swept_at = time.monotonic()
                spool.sweep(self._ledger, self._session.settings.daemon.keep_days)
            if time.monotonic() - published_at > 2:
                published_at = time.monotonic()
                self._presence.publish(figures(self._session.supervisor))
            if self._setting_up:
                if next(self._setting_up, True):
                    self._setting_up, published_at = None, 0.0
            elif entry := next(iter(self._backlog()), None):
                self._work_on(entry, self._presence)
                swept_at = published_at = 0.0
            else:
                self._session.step(_POLL_SECONDS)

    def _waiting_status(self) -> str | None:
        reason = self._session.supervisor.waits.reason
        return reason and f"Waiting for {reason}"

    def _backlog(self) -> list[Entry]:
        assert self._presence is not None
        unfinished = (each for each in self._ledger.unfinished() if each.kind == "submission")
        return [each for each in unfinished if self._presence.serves(each.request.job)]

    def _work_on(self, entry: Entry, presence: Presence) -> None:
        ledger = self._ledger
        if not ledger.start(entry.id, presence.target):
            return
        names = ", ".join(source.name for source in entry.request.sources[:3]) or "failed records"
        log.say(f"Submission {entry.id} {'resumes' if entry.started else 'starts'}: {names}")
        run, candidate = Run(self._session, ledger, presence, entry), None
        try:
            candidate = self._follow(run)
            ledger.save_progress(entry.id, run.summary)
            if not run.complete:
                ledger.requeue(entry.id)
            elif ledger.finish(entry.id, "done", int(run.summary.failed > 0)):
                log.say(f"Submission {entry.id} is done. {run.summary} {run.summary.verdict}")
        except (InputError, StoppedEarly) as error:
            ledger.save_progress(entry.id, run.summary)
            ledger.finish(entry.id, "failed", error.exit_status, log.hide_passwords(str(error)))
            log.complain(f"Submission {entry.id} failed. {error}")
        except BaseException:
            with contextlib.suppress(sqlite3.Error):
                ledger.requeue(entry.id)
            raise
        try:
            self._let_go()
        except BaseException:
            if candidate:
                candidate.close()
            raise
        run.clean_up()
        if candidate:
            self._switch_to(candidate)

    def _follow(self, run: Run) -> Session | None:
        """Until it ends or must give way. Returns the reloaded job, if that is why."""
        candidate, deadline, polled_at = None, None, time.monotonic()
        with contextlib.closing(run.steps()) as steps:
            for _ in steps:
                now, summary = time.monotonic(), run.summary
                progress = f"Submission {run.entry.id}: {summary.finished:,} of {summary.records:,}"
                self._notifier.beat(self._waiting_status() or progress)
                if self._reload_asked and not candidate and not self._stop_signal:
                    candidate = self._reloaded()
                if deadline is None and (self._stop_signal or candidate):
                    if self._stop_signal:
                        self._notifier.stopping()
                    deadline = now + _WIND_DOWN_SECONDS if run.wind_down() else now
                if deadline is not None and (now >= deadline or self._waiting_status()):
                    break
                if now - polled_at > _POLL_SECONDS:
                    polled_at = now
                    if self._ledger.get(run.entry.id).state == "cancelled":
                        log.say(f"Submission {run.entry.id} was cancelled.")
                        break
        return candidate

    def _let_go(self) -> None:
        """Leave nothing of one submission in the workers when the next one starts."""
        supervisor = self._session.supervisor
        supervisor.abandon(everything=True)
        while supervisor.flow.has_work and not self._reload_asked:
            self._status = self._waiting_status() or "Finishing the work under way"
            self._beat()
            self._session.step()
        if supervisor.flow.has_work:
            self._dismiss(self._session)
            supervisor.keep_warm = True
        supervisor.rest()

    def _dismiss(self, session: Session) -> None:
        session.supervisor.dismiss()
        while session.supervisor.has_workers:
            session.step()
            self._beat()

    def _reloaded(self) -> Session | None:
        """The config and the job as they are on disk now, if they are sound."""
        self._reload_asked = False
        self._notifier.reloading()
        try:
            settings = self._settings()
            for name in ("state_dir", "engine", "ray"):
                if getattr(settings, name) != getattr(self._session.settings, name):
                    raise UsageError(f"A change of {name} takes a restart.")
            return self._import(settings)
        except PipelineError as error:
            self._reload_failed(error)
            return None

    def _reload_failed(self, error: PipelineError) -> None:
        log.complain(f"The reload failed, so the old config and job keep running. {error}")
        self._notifier.ready()

    def _switch_to(self, new: Session) -> None:
        old, presence, backlog = self._session, self._presence, self._backlog()
        assert presence is not None
        dismissed = False
        try:
            if target_of(new.settings, new.info) != presence.target:
                presence = Presence(self._state, new.settings, new.info, "daemon")
            self._serve_metrics(new.settings)
            dismissed = True
            self._dismiss(old)  # First, since the device may not hold both models.
            self._warm(new)
        except BaseException as error:
            new.close()
            if presence is not self._presence:
                presence.close()
            if not isinstance(error, PipelineError):
                raise
            self._serve_metrics(old.settings)
            if dismissed:
                self._warm(old)
            self._reload_failed(error)
            return
        self._session = new
        old.close()
        if presence is not self._presence and self._presence:
            self._presence.close()
        self._presence = presence
        presence.describe(new.settings, new.info)
        for entry in backlog:
            job = replace(entry.request.job, use=new.settings.job.use, name=None, collection=None)
            self._ledger.readdress(entry, job)
        self._notifier.ready()
        log.say("Reloaded.")

    def _serve_metrics(self, settings: Settings) -> None:
        address = settings.daemon.metrics_address
        if self._metrics and self._metrics.address != address:
            self._metrics.close()
            self._metrics = None
        if address and not self._metrics:
            from pipeline.service.metrics import Metrics

            self._metrics = Metrics(self._state, address)
