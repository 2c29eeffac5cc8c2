"""Connections, and which of MongoDB's errors are an outage, the end of the run, or a record's."""

import errno
import re
from typing import Any

from bson import UuidRepresentation
from bson.codec_options import DatetimeConversion
from pymongo import MongoClient, ReadPreference, WriteConcern, errors
from pymongo.database import Database

from pipeline.core.errors import CannotFinish, PipelineError, UsageError
from pipeline.core.log import hide_passwords
from pipeline.core.settings import MongoSettings

Db = Database[dict[str, Any]]

_ON_A_MAJORITY = WriteConcern(w="majority", j=True, wtimeout=10_000)
_JOURNALED = WriteConcern(w=1, j=True)
# Network trouble, time limits, elections, shutdowns, a write that has yet to reach a majority, and
# a collection that was dropped or renamed in the middle of a call.
_TRANSIENT_CODES = {6, 7, 50, 64, 89, 91, 133, 134, 175, 189, 262, 9001}
_TRANSIENT_CODES |= {10107, 11600, 11602, 13435, 13436}
UNAUTHORIZED = 13
_REFUSED_CODES = {UNAUTHORIZED, 18, 8000}
_NO_MAJORITY_CODE = 64
_DISK_FULL_CODE = 14031
_DEFAULTS: dict[str, Any] = {
    "appname": "pipeline",
    # The driver's monitor interrupts calls to a server that has been silent for this long, so
    # a frozen server is noticed without a limit on how long a healthy query may take.
    "connectTimeoutMS": 5_000,
    "heartbeatFrequencyMS": 1_000,
    "serverSelectionTimeoutMS": 3_000,
}


def connect(settings: MongoSettings, for_hooks: bool = False, **options: Any) -> Db:
    """Nothing is sent until the database is used. Write through `durable`.

    The URI's timeoutMS is for the hooks' queries: our own bulk calls may rightly take longer.
    """
    options |= {} if for_hooks else {"timeoutMS": None}
    uri = settings.uri or ""
    unset = {
        name: value for name, value in _DEFAULTS.items() if f"{name}=".lower() not in uri.lower()
    }
    try:
        if not uri.startswith(("mongodb://", "mongodb+srv://")):
            raise ValueError("it must start with mongodb:// or mongodb+srv://")
        client: MongoClient[dict[str, Any]] = MongoClient(uri, connect=False, **unset, **options)
    except (errors.ConfigurationError, ValueError, OSError) as error:
        # The driver quotes pieces of the URI, and in a malformed one any piece may be the password.
        detail = "percent-encode any @ : / ? or % in the password" if "@" in uri else error
        raise UsageError(f"mongo.uri is not a valid MongoDB URI: {detail}.") from None
    codec = client.codec_options.with_options(
        uuid_representation=UuidRepresentation.STANDARD,
        datetime_conversion=DatetimeConversion.DATETIME_AUTO,
    )
    return client.get_database(settings.database, codec, write_concern=_ON_A_MAJORITY)


def durable(db: Db) -> Db:
    """The database, with writes that survive a crash. It contacts a server that is not yet known.

    Asked for a majority, a standalone mongod 8.0 answers before its journal is written, even
    with j=true, and a SIGKILL then loses acknowledged writes.
    """
    while not (servers := db.client.topology_description.known_servers):
        db.command("ping")
    standalone = servers[0].server_type_name == "Standalone"
    return db.with_options(write_concern=_JOURNALED) if standalone else db


def primary(db: Db) -> Db:
    return db.with_options(read_preference=ReadPreference.PRIMARY)


def is_outage(error: BaseException) -> bool:
    if isinstance(error, errors.ConnectionFailure | errors.WTimeoutError):
        return True
    if isinstance(error, errors.ConfigurationError):
        return "DNS" in str(error) or "resol" in str(error)
    return bool(_codes(error) & _TRANSIENT_CODES) or isinstance(error, errors.CursorNotFound)


def as_fatal(error: BaseException) -> PipelineError | None:
    """The error to stop with, if this one is the server's or the host's fault and will stay."""
    codes = _codes(error)
    if isinstance(error, PipelineError):
        return error if error.ends_the_run else None
    if _DISK_FULL_CODE in codes:
        return CannotFinish("MongoDB's disk is full. Free some space and run again to resume.")
    if codes & _REFUSED_CODES:
        return CannotFinish(
            f"MongoDB refused us: {brief(error)}. Check the user, the password and authSource in "
            "mongo.uri, and that the user has the readWrite role on the database."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return CannotFinish(f"A disk is full: {error}. Free some space and run again to resume.")
    return None


def brief(error: BaseException) -> str:
    """The cause alone: the driver appends its topology, and whole documents."""
    details = getattr(error, "details", None) or {}
    if isinstance(error, errors.WTimeoutError) or _NO_MAJORITY_CODE in _codes(error):
        return "no majority of the replica set confirms the writes"
    inner = [*details.get("writeConcernErrors", ()), *details.get("writeErrors", ()), details]
    text = next((each["errmsg"] for each in inner if "errmsg" in each), str(error))
    text = re.split(r" \(configured timeouts|, Timeout: |, full error", text)[0]
    return hide_passwords(text[:500]).rstrip(".")


def _codes(error: BaseException) -> set[int | None]:
    if isinstance(error, errors.BulkWriteError):
        inner = *error.details.get("writeErrors", ()), *error.details.get("writeConcernErrors", ())
        return {each.get("code") for each in inner}
    return {error.code} if isinstance(error, errors.OperationFailure) else set()
