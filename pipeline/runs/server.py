"""Which MongoDB a command uses."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.settings import MongoSettings, Settings
from pipeline.core.uris import database_in
from pipeline.mongo.private.server import PrivateServer
from pipeline.state.folder import StateFolder


def uses_private_server(settings: Settings) -> bool:
    return settings.mongo.uri in (None, "private")


@contextlib.contextmanager
def mongo_settings(settings: Settings) -> Iterator[MongoSettings]:
    """The settings of a server that is up, for a command that needs no workers."""
    if not uses_private_server(settings):
        point_out_database(settings.mongo)
        yield settings.results
        return
    with contextlib.closing(PrivateServer(StateFolder(settings.state_dir).path)) as server:
        server.wait_until_up()
        yield replace(settings.results, uri=server.uri)


def point_out_database(mongo: MongoSettings) -> None:
    named, unchosen = database_in(mongo.uri), mongo.database == MongoSettings().database
    if unchosen and named not in ("", "admin", mongo.database):
        log.warn(
            f"results are in the database {mongo.database!r}. The {named!r} in mongo.uri only "
            f"says where to log in: pass --database {named} to use that database."
        )
