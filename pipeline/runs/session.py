"""Everything that a command holds while it works: the pool, the server, the ledger, its claim."""

import contextlib
import importlib.util
import time
from collections.abc import Iterator
from typing import Self

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.errors import UsageError, install_hint
from pipeline.core.settings import MongoSettings, Settings
from pipeline.core.uris import database_in
from pipeline.definition.spec import JobInfo, JobSpec
from pipeline.mongo.private.server import PrivateServer
from pipeline.pools.local import LocalPool
from pipeline.pools.pool import Pool
from pipeline.scheduler.flow import Outcome
from pipeline.scheduler.supervisor import STEP_SECONDS, Supervisor
from pipeline.state.folder import StateFolder

_FIRST_CONTACT_SECONDS = 2.0


def uses_private_server(settings: Settings) -> bool:
    return settings.mongo.uri in (None, "private")


@contextlib.contextmanager
def mongo_settings(settings: Settings) -> Iterator[MongoSettings]:
    """The settings of a server that is up, for a command that needs no workers."""
    if not uses_private_server(settings):
        _point_out_database(settings.mongo)
        yield settings.mongo
        return
    with contextlib.closing(PrivateServer(StateFolder(settings.state_dir).path)) as server:
        server.wait_until_up()
        yield replace(settings.mongo, uri=server.uri)


class Session:
    """Call `step` until `supervisor` is there. That takes as long as the job's import."""

    def __init__(self, settings: Settings, spec: JobSpec, stores: bool = True) -> None:
        self.settings, self._spec, self._stores = settings, spec, stores
        self.pool = _pool(settings, spec)
        self._supervisor: Supervisor | None = None
        self._server: PrivateServer | None = None
        self._tended_at = 0.0
        self.set_up = False  # Whether setup_db has run.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def supervisor(self) -> Supervisor:
        assert self._supervisor is not None
        return self._supervisor

    @property
    def info(self) -> JobInfo:
        assert self.pool.info is not None
        return self.pool.info

    def start_server(self) -> None:
        if uses_private_server(self.settings) and not self._server:
            self._server = PrivateServer(StateFolder(self.settings.state_dir).path)

    def importing(self) -> Iterator[None]:
        """Pauses now and then until the job has been imported and checked."""
        said = started = time.monotonic()
        while self.pool.info is None:
            self.pool.wait(STEP_SECONDS)
            if time.monotonic() - said > 20:
                said = time.monotonic()
                log.say(f"Waiting for {self._spec.label} to be imported ({said - started:.0f} s).")
            yield

    def supervise(self) -> Supervisor:
        uri = self._server.uri if self._server else self.settings.mongo.uri
        mongo = replace(self.settings.mongo, uri=None if uri == "private" else uri)
        settings = replace(self.settings, mongo=mongo)
        self._supervisor = Supervisor(self.pool, settings, self._spec, self.info, self._stores)
        return self._supervisor

    def limit_outages(self, reached: bool) -> None:
        """A server that has never answered is more likely a wrong URI than an outage."""
        seconds = self.settings.mongo.outage_seconds
        hasty = not reached and not self._server and seconds == MongoSettings().outage_seconds
        self.supervisor.waits.outage_seconds = _FIRST_CONTACT_SECONDS if hasty else seconds

    def announce(self) -> None:
        where = (
            f"the private MongoDB in {self._server.folder}"
            if self._server
            else self.settings.mongo.uri
        )
        target = f"{self.settings.mongo.database}.{self.info.collection}"
        if self.info.custom_write:
            log.say(
                "Results go to the job's write hook, "
                f"and its progress to {target}.pipeline at {where}"
            )
        else:
            log.say(f"Results go to {target} at {where}")
        _point_out_database(self.settings.mongo)
        self.supervisor.announce_devices()

    def server_is_up(self) -> bool:
        """The driver backs off for half a second after a refusal, so we ask first."""
        return self._server is None or self._server.is_up()

    def step(self, seconds: float = STEP_SECONDS) -> list[Outcome]:
        if self._server and time.monotonic() - self._tended_at > 0.5:
            self._tended_at = time.monotonic()
            self._server.tend()
        return self.supervisor.step(seconds)

    def close(self) -> None:
        try:
            if self._supervisor:
                self._supervisor.dismiss()
            self.pool.close()
        finally:
            if self._server:
                self._server.close()


def _point_out_database(mongo: MongoSettings) -> None:
    named, unchosen = database_in(mongo.uri), mongo.database == MongoSettings().database
    if unchosen and named not in ("", "admin", mongo.database):
        log.warn(
            f"results are in the database {mongo.database!r}. The {named!r} in mongo.uri only "
            f"says where to log in: pass --database {named} to use that database."
        )


def _pool(settings: Settings, spec: JobSpec) -> Pool:
    if settings.engine == "local":
        return LocalPool(settings, spec)
    if importlib.util.find_spec("ray") is None:
        raise UsageError(f"--engine ray needs Ray. {install_hint('ray')}")
    from pipeline.pools.cluster import RayPool

    return RayPool(settings, spec)
