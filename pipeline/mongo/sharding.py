"""An `_id` is unique only within a shard, unless it is the shard key."""

from pymongo.errors import OperationFailure

from pipeline.core.errors import UsageError
from pipeline.mongo.client import Db, is_outage

SHARED_ID = (
    "Documents on several shards have this _id, so a result cannot be matched to one of them. "
    "Give each an _id of its own."
)


def refuse_other_shard_keys(db: Db, name: str) -> None:
    if db.client.is_mongos and (key := _other_shard_key(db, name)):
        raise UsageError(
            f"{name} is sharded on {key}, so MongoDB would not keep its _ids unique, and a changed "
            "record could be stored twice. Shard it on _id, choose another --collection, or merge "
            "into its documents with merge = True."
        )


def _other_shard_key(db: Db, name: str) -> str | None:
    try:
        listed = db.client.config.collections.find_one({"_id": db[name].full_name}) or {}
    except OperationFailure as error:
        if is_outage(error):
            raise
        # This user may not read the cluster's catalogue, but can see where a query would go.
        plan = db[name].find({"_id": 0}).explain()["queryPlanner"]["winningPlan"]
        return "another field than _id" if len(plan.get("shards", ())) > 1 else None
    fields = list(listed.get("key", ["_id"]))
    return None if fields == ["_id"] else ", ".join(fields)
