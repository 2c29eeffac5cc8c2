import contextlib
import os
import subprocess

import pytest
from pymongo import MongoClient

from pipeline.core.errors import UsageError
from pipeline.mongo.private.install import ENVIRONMENT, find_mongod
from pipeline.mongo.sharding import refuse_other_shard_keys
from tests.support.servers import Mongod


def start_set(stack, name, role):
    server = stack.enter_context(Mongod(role, "--replSet", name, tcp=True))
    members = [{"_id": 0, "host": server.host}]
    server.client.admin.command("replSetInitiate", {"_id": name, "members": members})
    return server


@pytest.fixture
def cluster():
    """A router's URI and its client. The shards are named "config" and "other"."""
    if not (mongos := find_mongod().with_name("mongos")).exists():
        pytest.skip("this needs mongos beside mongod")
    with contextlib.ExitStack() as stack:
        server = start_set(stack, "set", "--configsvr")
        other = start_set(stack, "other", "--shardsvr")
        socket = server.folder / "s.sock"
        words = mongos, "--configdb", f"set/{server.host}", "--bind_ip", socket, "--nounixsocket"
        router = subprocess.Popen(words, stdout=subprocess.DEVNULL, env=os.environ | ENVIRONMENT)
        stack.callback(router.wait)
        stack.callback(router.kill)
        uri = f"mongodb://{str(socket).replace('/', '%2F')}"
        client = stack.enter_context(MongoClient(uri, serverSelectionTimeoutMS=120_000))
        client.admin.command("transitionFromDedicatedConfigServer")
        client.admin.command("addShard", f"other/{other.host}")
        yield uri, client


def test_another_shard_key_is_refused_and_in_place_a_shared_id_fails(project, cluster):
    uri, client = cluster
    for name, key in {"by_id": {"_id": "hashed"}, "by_shop": {"shop": 1, "_id": 1}}.items():
        client.admin.command("shardCollection", f"db.{name}", key=key)
    for name in ("by_id", "unsharded"):
        refuse_other_shard_keys(client.db, name)
    with pytest.raises(UsageError, match="sharded on shop, _id"):
        refuse_other_shard_keys(client.db, "by_shop")

    articles = client[project.db.name].articles
    for shop, shard in enumerate(("config", "other")):
        client.admin.command("addShardToZone", shard, zone=shard)
        bounds = {"min": {"shop": shop}, "max": {"shop": shop + 1}}
        client.admin.command("updateZoneKeyRange", articles.full_name, zone=shard, **bounds)
    client.admin.command("shardCollection", articles.full_name, key={"shop": 1})
    for id, shop, text in (7, 0, "a"), (7, 1, "b"), (8, 1, "c"):
        articles.insert_one({"_id": id, "shop": shop, "text": text})
    project.job("job = Job.from_functions(preprocess=lambda x: {'loud': x['text'].upper()})")
    project.cli("run", "--from", "articles", "--in-place", "--uri", uri, status=1)
    stored = {each["text"]: each.get("loud") for each in articles.find()}
    assert stored == {"a": None, "b": None, "c": "C"}
    assert "several shards" in project.cli("failures", "--uri", uri).stdout
