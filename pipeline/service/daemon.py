"""The daemon: keeps the workers and the model warm, and works through submissions in order."""

import contextlib
import signal
import time
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.core import log
from pipeline.core.config import Flags, load_settings
from pipeline.core.errors import InputError, PipelineError, StoppedEarly, UsageError
from pipeline.core.settings import JobSettings, Settings
from pipeline.definition.spec import spec_from_settings
from pipeline.runs.report import figures
from pipeline.runs.run import Run, prepared
from pipeline.runs.session import Session
from pipeline.service import backlog
from pipeline.service.notify import Notifier
from pipeline.state import spool
from pipeline.state.doorbell import Doorbell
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
        self._reload_error: str | None = None
        self._candidate: Session | None = None  # The reloaded job, until it takes over.
        self._metrics: Any = None
        self._setting_up: Iterator[None] | None = None

    def serve(self) -> int:
        """Returns the exit status."""
        self._listen()
        settings = self._settings()
        with explaining_disks(settings.state_dir), contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(_Stopped))
            self._state = StateFolder(settings.state_dir)
            self._ledger = stack.enter_context(contextlib.closing(Ledger(self._state)))
            spool.sweep(self._ledger, settings.daemon.keep_days)
            self._session = self._import(settings)
            with contextlib.ExitStack() as undo:
                undo.callback(self._session.close)
                self._presence = Presence(self._state, settings, self._session.info, "daemon")
                undo.pop_all()
            stack.callback(self._close)
            self._doorbell = Doorbell(self._state, self._presence.target)
            stack.callback(self._doorbell.close)
            before = signal.set_wakeup_fd(self._doorbell.descriptor, warn_on_full_buffer=False)
            stack.callback(signal.set_wakeup_fd, before)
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
        if self._candidate:
            self._candidate.close()
        self._session.close()
        self._presence.close()
        if self._metrics:
            self._metrics.close()

    def _drive(self, steps: Iterable[None]) -> None:
        for _ in steps:
            self._beat()

    def _beat(self) -> None:
        self._notifier.beat(self._status)
        if self._stop_signal:
            raise _Stopped

    def _show(self, status: str) -> None:
        """Between submissions: tell systemd and `status` what we are doing."""
        if self._reload_error:
            status += ". The last reload failed"
        if status != self._status:
            self._status = status
            self._notifier.hurry()
        self._presence.note(reload_error=self._reload_error)
        self._presence.publish({"activity": status, **figures(self._session.supervisor)})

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
        self._show("Loading the model" if supervisor.devices else "Starting the workers")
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
        sweep_at = 0.0
        while True:
            self._beat()
            self._consider_reload()
            if self._candidate:
                candidate, self._candidate = self._candidate, None
                self._switch_to(candidate)
            if time.monotonic() > sweep_at:
                keep_days = self._session.settings.daemon.keep_days
                spool.sweep(self._ledger, keep_days)
                keep_seconds = max(keep_days * 86400, spool.SHORTEST_KEEP_SECONDS)
                sweep_at = time.monotonic() + min(keep_seconds, _SWEEP_SECONDS)
            if self._setting_up:
                self._show(self._waiting_status() or "Setting up the database")
                if next(self._setting_up, True):
                    self._setting_up = None
            elif entry := backlog.claim_next(self._ledger, self._presence):
                self._work_on(entry)
                sweep_at = 0.0
            else:
                self._idle()

    def _idle(self) -> None:
        supervisor = self._session.supervisor
        self._session.step(0 if supervisor.is_ready else _POLL_SECONDS)
        self._show(self._waiting_status() or ("Idle" if supervisor.is_ready else "Warming up"))
        self._beat()
        if supervisor.is_ready and not self._reload_asked:
            self._doorbell.wait(self._notifier.beat_seconds)

    def _waiting_status(self) -> str | None:
        reason = self._session.supervisor.waits.reason
        return reason and f"Waiting for {reason}"

    def _work_on(self, entry: Entry) -> None:
        ledger = self._ledger
        names = [source.name for source in entry.request.sources]
        what = ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)
        what = "failed records" if entry.request.retry is not None else what or "no files"
        log.say(f"Submission {entry.id} {'resumes' if entry.started else 'starts'}: {what}")
        self._show(f"Submission {entry.id}")
        run = Run(self._session, ledger, self._presence, entry)
        try:
            self._follow(run)
            ledger.save_progress(entry.id, run.summary)
            if not run.complete:
                ledger.requeue(entry.id)
            elif ledger.finish(entry.id, "done", int(run.summary.failed > 0)):
                verdict = f" {run.summary.verdict}" if run.summary.stored else ""
                tell = log.warn if run.summary.failed else log.say
                tell(f"Submission {entry.id} is done. {run.summary}{verdict}")
        except (InputError, StoppedEarly) as error:
            ledger.save_progress(entry.id, run.summary)
            backlog.fail(ledger, entry, error.exit_status, str(error))
        except (PipelineError, _Stopped):
            # These would befall any submission, but it may be this one that fills the disk.
            if not self._state.is_full():
                ledger.requeue(entry.id)
            raise
        self._let_go()
        run.clean_up()

    def _follow(self, run: Run) -> None:
        """Until it ends, or must give way to a stop, a reload or its cancellation."""
        deadline, polled_at, acquitted = None, time.monotonic(), False
        with contextlib.closing(run.steps()) as steps:
            for _ in steps:
                now, summary = time.monotonic(), run.summary
                progress = f"Submission {run.entry.id}: {summary.finished:,} of {summary.records:,}"
                self._notifier.beat(self._waiting_status() or progress)
                if not self._stop_signal:
                    self._consider_reload()
                if deadline is None and (self._stop_signal or self._candidate):
                    if self._stop_signal:
                        self._notifier.stopping()
                    deadline = now + _WIND_DOWN_SECONDS if run.wind_down() else now
                if deadline is not None and (now >= deadline or self._waiting_status()):
                    break
                if now - polled_at > _POLL_SECONDS:
                    polled_at = now
                    if summary.stored and not acquitted:
                        acquitted = True
                        self._ledger.acquit(run.entry.id)
                    if self._ledger.state_of(run.entry.id) == "cancelled":
                        log.say(f"Submission {run.entry.id} was cancelled.")
                        break

    def _let_go(self) -> None:
        """Leave nothing of one submission in the workers when the next one starts."""
        supervisor = self._session.supervisor
        supervisor.abandon(everything=True)
        while supervisor.flow.has_work and not self._reload_asked:
            self._show(self._waiting_status() or "Finishing the work under way")
            self._beat()
            with contextlib.suppress(StoppedEarly):  # Another worker's word on the same input.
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
        session.supervisor.rest()

    def _consider_reload(self) -> None:
        """If asked to, import the config and the job as they are on disk now."""
        if not self._reload_asked or self._candidate:
            return
        self._reload_asked = False
        self._notifier.reloading()
        try:
            settings = self._settings()
            for name in ("state_dir", "engine", "ray"):
                if getattr(settings, name) != getattr(self._session.settings, name):
                    raise UsageError(f"A change of {name} takes a restart.")
            self._candidate = self._import(settings)
        except PipelineError as error:
            self._reload_failed(error)

    def _reload_failed(self, error: PipelineError) -> None:
        log.complain(f"The reload failed, so the old config and job keep running. {error}")
        self._reload_error = log.hide_passwords(str(error))
        self._presence.note(reload_error=self._reload_error)
        self._notifier.ready()

    def _switch_to(self, new: Session) -> None:
        old, presence = self._session, self._presence
        waiting = list(backlog.backlog(self._ledger, presence))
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
        if presence is not self._presence:
            self._presence.close()
        self._presence = presence
        presence.describe(new.settings, new.info)
        self._reload_error = None
        for entry in waiting:
            if not presence.serves(entry.request.job):
                self._ledger.readdress(entry, JobSettings(use=new.settings.job.use))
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
