"""A server carries on with a write whose sender has gone, so it can land after later ones."""

import time
from typing import Any

from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from pipeline.mongo.client import is_outage, primary

_POLL_SECONDS = 0.02


def outlast_writes(collection: Collection[Any]) -> None:
    """Waits for those of our writes to the collection that the server is working on now."""
    try:
        pending = _under_way(collection)
        while pending:
            time.sleep(_POLL_SECONDS)
            pending &= _under_way(collection)
    except OperationFailure as error:  # Some hosted servers do not show their operations.
        if is_outage(error):
            raise


def _under_way(collection: Collection[Any]) -> set[Any]:
    client, name = collection.database.client, collection.name
    command = [{f"command.{verb}": name} for verb in ("insert", "update", "delete")]
    # $currentOp shows a write first as "none", then as its command, and then as each statement.
    phases = [
        {"op": "none"},
        {"ns": f"{collection.database.name}.$cmd", "$or": command},
        {"ns": collection.full_name, "op": {"$in": ["insert", "update", "remove"]}},
    ]
    stages: list[dict[str, Any]] = [
        {"$currentOp": {}},
        {"$match": {"appName": client.options.pool_options.appname or "", "$or": phases}},
        {"$project": {"opid": 1}},
    ]
    return {each.get("opid") for each in primary(client.admin).aggregate(stages)}
