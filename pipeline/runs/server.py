"""Which MongoDB a command uses."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.settings import MongoSettings, Settings
from pipeline.core.uris import database_in
from pipeline.mongo.private.server import PrivateServer
from pipeline.state.folder import StateFolder

if TYPE_CHECKING:
    from pipeline.mongo.client import Db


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


@contextlib.contextmanager
def results_database(settings: Settings, where: dict[str, Any]) -> Iterator["Db"]:
    """Connects to the results. `where` is the user's filter, which an error may be about."""
    from pymongo.errors import PyMongoError  # The supervisor starts faster without the driver.

    from pipeline.mongo.client import connect, durable
    from pipeline.mongo.filters import as_failed_read

    with mongo_settings(settings) as server:
        db = connect(server)
        try:
            yield durable(db)
        except PyMongoError as error:
            raise as_failed_read(error, where) from None
        finally:
            db.client.close()


def point_out_database(mongo: MongoSettings) -> None:
    """Warns if the URI names a database, which a user may expect to hold the results."""
    named = database_in(mongo.uri)
    is_default = mongo.database == MongoSettings().database
    if is_default and named not in ("", "admin", mongo.database):
        log.warn(
            f"results are in the database {mongo.database!r}. The {named!r} in mongo.uri only "
            f"says where to log in: pass --database {named} to use that database."
        )
