"""Everything that a command holds while it works: the pool, the scheduler and the server."""

import importlib.util
import time
from collections.abc import Iterable
from typing import Self

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.errors import PipelineError, UsageError, install_hint
from pipeline.core.settings import MongoSettings, Settings
from pipeline.definition.spec import JobInfo, JobSpec
from pipeline.host.loop import SOON, Loop, Steps
from pipeline.mongo.private.server import PrivateServer
from pipeline.pools.local import LocalPool
from pipeline.pools.pool import Pool
from pipeline.protocol.messages import Store
from pipeline.protocol.orders import Answer, Prepare, Question, Revisions, Survey
from pipeline.protocol.stages import Priority
from pipeline.runs.server import point_out_database, uses_private_server
from pipeline.scheduler.outcomes import Reply
from pipeline.scheduler.scheduler import Scheduler
from pipeline.state.folder import StateFolder

_FIRST_CONTACT_SECONDS = 2.0
_TEND_SECONDS = 0.5


class Session:
    """One version of a job with its workers, as a part of the loop until it is closed.

    What goes wrong in it is raised by its feeds and its own steps, never by the loop.
    """

    def __init__(self, loop: Loop, settings: Settings, spec: JobSpec, stores: bool = True) -> None:
        self.settings, self._loop, self._spec, self._stores = settings, loop, spec, stores
        self._pool = _pool(settings, spec)
        self._scheduler: Scheduler | None = None
        self._server: PrivateServer | None = None
        self._import_error: PipelineError | None = None
        self._tended_at = 0.0
        self._is_set_up = False
        self.revisions = Revisions()  # The model's, which hold for as long as the session does.
        loop.parts.append(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def scheduler(self) -> Scheduler:
        assert self._scheduler is not None
        return self._scheduler

    @property
    def info(self) -> JobInfo:
        assert self._pool.info is not None
        return self._pool.info

    @property
    def is_local(self) -> bool:
        return self._pool.elastic

    def descriptors(self) -> Iterable[int]:
        return self._pool.descriptors()

    def before_wait(self) -> float:
        if self._scheduler:
            self._scheduler.advance()
        return self._pool.before_wait()

    def after_wait(self) -> None:
        try:
            events = self._pool.poll()
            if self._scheduler:
                self._scheduler.hear(events)
            if self._server and time.monotonic() - self._tended_at > _TEND_SECONDS:
                self._tended_at = time.monotonic()
                self._server.tend()
        except PipelineError as error:
            self._import_error = self._import_error or error
            if self._scheduler:
                self._scheduler.fail(error)

    def start_server(self) -> None:
        if uses_private_server(self.settings) and not self._server:
            self._server = PrivateServer(StateFolder(self.settings.state_dir).path)

    def importing(self) -> Steps[None]:
        said = started = time.monotonic()
        while self._pool.info is None:
            yield SOON
            if self._import_error:
                raise self._import_error
            if time.monotonic() - said > 20:
                said = time.monotonic()
                log.say(f"Waiting for {self._spec.label} to be imported ({said - started:.0f} s).")

    @property
    def worker_settings(self) -> Settings:
        """With the private server's address, and without what is secret from a worker."""
        uri = self._server.uri if self._server else self.settings.mongo.uri
        mongo = replace(self.settings.mongo, uri=None if uri == "private" else uri)
        daemon = replace(self.settings.daemon, token=None)
        return replace(self.settings, mongo=mongo, daemon=daemon, given=[])

    def start_scheduler(self) -> None:
        job = self.worker_settings, self._spec, self.info
        self._scheduler = Scheduler(self._pool, job, self._stores)

    def ask(self, question: Question) -> Steps[Answer]:
        feed = self.scheduler.open(Priority.BULK, Store())
        try:
            feed.ask(question)
            while True:
                yield SOON
                for outcome in feed.take():
                    if isinstance(outcome, Reply):
                        return outcome.answer
        finally:
            feed.cancel()

    def prepared(self, patient: bool) -> Steps[Survey]:
        """Wait for MongoDB, run `setup_db` if it has not been, and look at the collection."""
        said, waits = time.monotonic(), self.scheduler.waits
        while not self.server_is_up():
            yield 0.01
            if time.monotonic() - said > 10:
                said = time.monotonic()
                log.say("Waiting for the private MongoDB to start.")
        seconds = float("inf") if patient else self.settings.mongo.outage_seconds
        # A server that has never answered is more likely a wrong URI than an outage.
        hasty = not self._server and seconds == MongoSettings().outage_seconds
        waits.outage_seconds = _FIRST_CONTACT_SECONDS if hasty and not self._is_set_up else seconds
        waits.retry_seconds = float("inf") if patient else self.settings.limits.retry_seconds
        survey = yield from self.ask(Prepare(setup=not self._is_set_up))
        assert isinstance(survey, Survey)
        if not self._is_set_up and (found := survey.revisions).chosen:
            self.revisions = found
            self.scheduler.pin_model(found.chosen, is_another=found.chosen != found.unpinned)
        waits.outage_seconds, self._is_set_up = seconds, True
        return survey

    def announce(self) -> None:
        mongo = self.settings.results
        where = f"the private MongoDB in {self._server.folder}" if self._server else mongo.uri
        target = f"{mongo.database}.{self.info.collection}"
        if self.info.custom_write:
            target = f"the job's write hook, and its progress to {target}.pipeline"
        log.say(f"Results go to {target} at {where}")
        point_out_database(mongo)
        self.announce_devices()

    def announce_devices(self) -> None:
        devices, inventory = self.scheduler.devices, self.scheduler.resources.inventory
        on_gpu = any(device.uuid for device in devices)
        if self.info.is_async:
            return
        if devices and inventory.alarming and not on_gpu:
            log.warn(f"a GPU IS NOT BEING USED: {inventory.absence}. The model runs on the CPU.")
        elif devices:
            why = f" ({inventory.absence})" * (self.settings.device.use == "auto" and not on_gpu)
            log.say(f"The model runs on: {', '.join(device.label for device in devices)}{why}.")

    def server_is_up(self) -> bool:
        """The driver backs off for half a second after a refusal, so we ask first."""
        return self._server is None or self._server.is_up()

    def close(self) -> None:
        self._loop.parts.remove(self)
        try:
            if self._scheduler:
                self._scheduler.dismiss()
            self._pool.close()
        finally:
            if self._server:
                self._server.close()


def _pool(settings: Settings, spec: JobSpec) -> Pool:
    if settings.engine == "local":
        return LocalPool(settings, spec)
    if importlib.util.find_spec("ray") is None:
        raise UsageError(f"--engine ray needs Ray. {install_hint('ray')}")
    from pipeline.pools.cluster import RayPool

    return RayPool(settings, spec)
