import contextlib
import os
import subprocess

import pytest
from pymongo import MongoClient

from pipeline.core.errors import UsageError
from pipeline.mongo.private.install import ENVIRONMENT, find_mongod
from pipeline.mongo.sharding import refuse_other_shard_keys
from tests.support.servers import Mongod


def test_a_collection_sharded_on_another_field_is_refused(tmp_path):
    if not (mongos := find_mongod().with_name("mongos")).exists():
        pytest.skip("this needs mongos beside mongod")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Mongod("--configsvr", "--replSet", "set", tcp=True))
        members = [{"_id": 0, "host": server.host}]
        server.client.admin.command("replSetInitiate", {"_id": "set", "members": members})
        socket = server.folder / "s.sock"
        words = mongos, "--configdb", f"set/{server.host}", "--bind_ip", socket, "--nounixsocket"
        router = subprocess.Popen(words, stdout=subprocess.DEVNULL, env=os.environ | ENVIRONMENT)
        stack.callback(router.wait)
        stack.callback(router.kill)
        uri = f"mongodb://{str(socket).replace('/', '%2F')}"
        client = stack.enter_context(MongoClient(uri, serverSelectionTimeoutMS=120_000))
        client.admin.command("transitionFromDedicatedConfigServer")
        for name, key in {"by_id": {"_id": "hashed"}, "by_shop": {"shop": 1, "_id": 1}}.items():
            client.admin.command("shardCollection", f"db.{name}", key=key)
        for name in ("by_id", "unsharded"):
            refuse_other_shard_keys(client.db, name)
        with pytest.raises(UsageError, match="sharded on shop, _id"):
            refuse_other_shard_keys(client.db, "by_shop")
