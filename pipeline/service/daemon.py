"""The daemon: keeps the workers and the model warm, and answers signals and systemd."""

import contextlib
import signal
import time
from operator import attrgetter
from typing import TYPE_CHECKING

from pipeline.core import log
from pipeline.core.config import Flags, load_settings
from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.settings import JobSettings, Settings
from pipeline.definition.spec import spec_from_settings
from pipeline.host.loop import SOON, Loop, Steps
from pipeline.protocol.orders import Survey
from pipeline.runs.report import shown
from pipeline.runs.session import Session
from pipeline.runs.sources.base import Place
from pipeline.service.calls.dispatcher import Dispatcher
from pipeline.service.notify import Notifier
from pipeline.service.workload import WIND_DOWN_SECONDS, Workload
from pipeline.state import spool
from pipeline.state.doorbell import Doorbell
from pipeline.state.folder import StateFolder, explaining_disks
from pipeline.state.ledger import Ledger
from pipeline.state.presence import Presence, target_of

if TYPE_CHECKING:
    from pipeline.service.metrics import Metrics

_IDLE_SECONDS = 2.0  # The doorbell's ring can be lost, so the workload also looks this often.


class _Stopped(BaseException):
    pass


class Daemon:
    """It owns the loop and the session. A reloaded job is imported while the old one works."""

    def __init__(self, flags: Flags, workload: Workload) -> None:
        self._flags, self._workload = flags, workload
        self._loop, self._notifier = Loop(), Notifier()
        self._stop_signal = 0
        self._reload_asked = self._is_switching = False
        # The database's set-up, while it runs. It goes on after the start if MongoDB is down.
        self._setting_up: Steps[Survey] | None = None
        self._status = "Starting"
        self._reload_error: str | None = None
        self._importing: Steps[None] | None = None
        self._candidate: Session | None = None  # The reloaded job, until it takes over.
        self._metrics: Metrics | None = None
        self._dispatcher: Dispatcher | None = None
        self._stopped_at = 0.0

    @property
    def place(self) -> Place:
        return Place(self._session, self._ledger, self._presence)

    @property
    def must_give_way(self) -> bool:
        return bool(self._stop_signal or self._candidate)

    @property
    def is_rung(self) -> bool:
        rung, self._doorbell.has_rung = self._doorbell.has_rung, False
        return rung

    def serve(self) -> int:
        """Returns the exit status."""
        self._handle_signals()
        settings = self._settings()
        with explaining_disks(settings.state_dir), contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(_Stopped))
            self._state = StateFolder(settings.state_dir)
            self._ledger = stack.enter_context(contextlib.closing(Ledger(self._state)))
            spool.sweep(self._ledger, settings.daemon.keep_days)
            self._drive(self._unless_stopped(self._import(settings)))
            self._session = self._take_candidate()
            with contextlib.ExitStack() as undo:
                undo.callback(self._session.close)
                self._presence = Presence(
                    self._state, settings, self._session.info, self._workload.kind
                )
                undo.pop_all()
            stack.callback(self._close)
            self._doorbell = Doorbell(self._state, self._presence.target)
            stack.callback(self._doorbell.close)
            self._loop.parts.append(self._doorbell)
            before = signal.set_wakeup_fd(self._doorbell.descriptor, warn_on_full_buffer=False)
            stack.callback(signal.set_wakeup_fd, before)
            self._serve_metrics(settings)
            self._dispatcher = Dispatcher(
                self._state, self._session, lambda **of: self._presence.note(**of)
            )
            stack.callback(self._dispatcher.close)
            self._loop.parts.append(self._dispatcher)
            self._drive(self._unless_stopped(self._warm(self._session)))
            self._dispatcher.serve(self._session)
            self._notifier.ready()
            log.say("Ready.")
            self._drive(self._work(), reloads=True)
        log.say("Stopped.")
        return 130 if self._stop_signal == signal.SIGINT else 0

    def show(self, status: str, publish: bool = True) -> None:
        if reason := self._session.scheduler.waits.reason:
            status = f"Waiting for {reason}"
        if publish:
            if self._reload_error:
                status += ". The last reload failed"
            if status != self._status:
                self._notifier.hurry()
            self._presence.publish({"activity": status, **shown(self._session.scheduler.figures())})
        self._status = status

    def idle(self) -> Steps[None]:
        scheduler = self._session.scheduler
        until = time.monotonic() + _IDLE_SECONDS
        shown_state = None
        while not (self.is_rung or self.must_give_way):
            left = until - time.monotonic()
            if left <= 0:
                return
            scheduler.raise_fault()
            state = scheduler.is_ready, scheduler.waits.reason, self._reload_error
            if state != shown_state:
                shown_state = state
                self.show("Idle" if scheduler.is_ready else "Warming up")
            yield left

    def _handle_signals(self) -> None:
        def stop(number: int, _: object) -> None:
            self._stop_signal = number
            self._stopped_at = self._stopped_at or time.monotonic()

        def reload(*_: object) -> None:
            self._reload_asked = True

        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGHUP, reload)

    def _settings(self) -> Settings:
        settings = load_settings(self._flags)
        if settings.mongo.uri is None:
            raise UsageError(
                f"The {self._workload.kind} needs mongo.uri. Give your server's URI, or set it to "
                '"private" to keep the results in the state folder.'
            )
        if settings.daemon.address and not settings.daemon.token:
            raise UsageError(
                "daemon.address needs daemon.token, a secret that callers must send. Set it in "
                "the config file, or as PIPELINE_DAEMON__TOKEN."
            )
        return settings

    def _close(self) -> None:
        self._notifier.stopping()
        if self._importing:
            self._importing.close()
        if self._candidate:
            self._candidate.close()
        self._session.close()
        self._presence.close()
        if self._metrics:
            self._metrics.close()

    def _drive(self, steps: Steps[None], reloads: bool = False) -> None:
        with contextlib.closing(steps):
            for seconds in steps:
                if self._stop_signal:
                    self._notifier.stopping()
                    if self._dispatcher:
                        self._dispatcher.stop()
                elif reloads:
                    seconds = min(seconds, self._tend_reload())
                self._notifier.beat(self._status)
                self._loop.turn(min(seconds, self._notifier.beat_seconds))

    def _unless_stopped(self, steps: Steps[None]) -> Steps[None]:
        with contextlib.closing(steps):
            for seconds in steps:
                yield seconds
                if self._stop_signal and not self._owes_calls():
                    raise _Stopped

    def _owes_calls(self) -> bool:
        in_time = time.monotonic() < self._stopped_at + WIND_DOWN_SECONDS
        return bool(self._dispatcher and self._dispatcher.is_busy and in_time)

    def _work(self) -> Steps[None]:
        while not self._stop_signal:
            if self._candidate:
                yield from self._unless_stopped(self._switch_to(self._take_candidate()))
            elif self._setting_up:
                self.show("Setting up the database")
                yield SOON
                if next(self._setting_up, None) is None:
                    self._setting_up = None
            else:
                yield from self._workload.work(self)
        while self._owes_calls():
            yield SOON

    def _import(self, settings: Settings) -> Steps[None]:
        session = Session(self._loop, settings, spec_from_settings(settings.job))
        try:
            self._handle_signals()  # Ray installs handlers of its own.
            yield from session.importing()
            if settings.search.serve and not session.info.vector_field:
                raise UsageError("search.serve needs the job embed, embed-images or a subclass.")
            session.start_server()
            session.start_scheduler()
        except BaseException:
            session.close()
            raise
        self._candidate = session

    def _take_candidate(self) -> Session:
        assert self._candidate is not None
        session, self._candidate = self._candidate, None
        return session

    def _warm(self, session: Session) -> Steps[None]:
        """Start every worker and load the model. An outage does not hold that up."""
        scheduler = session.scheduler
        session.announce()
        scheduler.keep_warm()
        self.show("Loading the model" if scheduler.devices else "Starting the workers")
        self._setting_up = setting_up = session.prepared(patient=True)
        for seconds in setting_up:
            if scheduler.is_ready and scheduler.waits.in_outage:
                return
            yield seconds
        self._setting_up = None
        while not scheduler.is_ready:
            yield SOON
            scheduler.raise_fault()

    def _tend_reload(self) -> float:
        """Start or continue a reload, if one was asked for. Returns how long the loop may wait."""
        if self._reload_asked and not (self._importing or self._candidate or self._is_switching):
            self._reload_asked = False
            self._notifier.reloading()
            self._importing = self._reload()
        if self._importing is None:
            return _IDLE_SECONDS
        if (seconds := next(self._importing, None)) is None:
            self._importing = None
        return seconds or 0

    def _reload(self) -> Steps[None]:
        try:
            settings = self._settings()
            for name in ("state_dir", "engine", "ray", "daemon.address"):
                if attrgetter(name)(settings) != attrgetter(name)(self._session.settings):
                    raise UsageError(f"A change of {name} takes a restart.")
            yield from self._import(settings)
        except PipelineError as error:
            self._reloaded(error)

    def _reloaded(self, error: PipelineError | None) -> None:
        if error:
            log.complain(f"The reload failed, so the old config and job keep running. {error}")
        else:
            log.say("Reloaded.")
        self._reload_error = log.hide_passwords(str(error)) if error else None
        self._presence.note(reload_error=self._reload_error)
        self._notifier.ready()

    def _switch_to(self, new: Session) -> Steps[None]:
        old, presence, dispatcher = self._session, self._presence, self._dispatcher
        assert dispatcher is not None
        owed = self._workload.owed(self.place)
        self._is_switching = True
        dismissed = False
        try:
            if target_of(new.settings, new.info.collection, new.info.name) != presence.target:
                presence = Presence(self._state, new.settings, new.info, self._workload.kind)
            self._serve_metrics(new.settings)
            dismissed = True
            dispatcher.serve(None)
            old.scheduler.dismiss()  # This comes first, as the device may not hold both models.
            while old.scheduler.has_workers:
                yield SOON
            old.scheduler.rest()
            yield from self._warm(new)
        except BaseException as error:
            new.close()
            if presence is not self._presence:
                presence.close()
            if not isinstance(error, PipelineError):
                raise
            self._serve_metrics(old.settings)
            if dismissed:
                yield from self._warm(old)
                dispatcher.serve(old)
            self._reloaded(error)
            return
        finally:
            self._is_switching = False
        self._session = new
        old.close()
        if presence is not self._presence:
            self._presence.close()
        self._presence = presence
        presence.describe(new.settings, new.info)
        dispatcher.serve(new)
        for entry in owed:
            if not presence.serves(entry.request.job):
                self._ledger.readdress(entry, JobSettings(use=new.settings.job.use))
        self._reloaded(None)

    def _serve_metrics(self, settings: Settings) -> None:
        address = settings.daemon.metrics_address
        if self._metrics and self._metrics.address != address:
            self._metrics.close()
            self._metrics = None
        if address and not self._metrics:
            from pipeline.service.metrics import Metrics

            self._metrics = Metrics(self._state, address)
