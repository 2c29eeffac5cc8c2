"""The steps that every peer is built from, set up for the run that the harness describes."""

import os
from functools import cache
from itertools import chain, islice
from types import SimpleNamespace

import orjson
from pymongo import MongoClient, ReplaceOne

from benchmarks.workloads import RESULTS, WORKLOADS, Embed

CORES = len(os.sched_getaffinity(0))
WRITE_BATCH = 1000  # spreads the cost of each journal flush

# In the environment, so that it reaches the workers that each tool starts in its own way.
run = SimpleNamespace(**orjson.loads(os.environ["BENCHMARK_RUN"]))

# What a worker that does all the steps takes at a time: enough to be worth a durable write.
CHUNK = max(getattr(run, "batch", 1), 250)

if run.workload == "embed":
    models_at_once = getattr(run, "lanes", getattr(run, "workers", 1))
    workload = Embed(getattr(run, "model_batch", 1), threads=max(1, CORES // models_at_once))
else:
    workload = WORKLOADS[run.workload]()


@cache
def _database_of(process_id):
    # As the product does: on a standalone server, "majority" does not wait for the journal.
    return MongoClient(run.uri, w=1, journal=True)[run.database]


def database():
    return _database_of(os.getpid())  # a client must not cross a fork


def batched(values, size):
    values = iter(values)
    while batch := list(islice(values, size)):
        yield batch


def read_lines():
    with open(run.input, "rb") as file:
        yield from file


def parse_and_preprocess(lines):
    return workload.preprocess_batch([orjson.loads(line) for line in lines])


def lookup(items):
    workload.wait_for_lookup()
    wanted = list({item["product_id"] for item in items})
    found = {row["_id"]: row for row in database().products.find({"_id": {"$in": wanted}})}
    for item in items:
        item["product"] = found.get(item["product_id"])
    return items


def write(results):
    replacements = [ReplaceOne({"_id": result["id"]}, result, upsert=True) for result in results]
    database()[RESULTS].bulk_write(replacements, ordered=False)


def process(records):
    """All four steps in the calling thread, a batch at a time."""
    results = chain.from_iterable(
        workload.infer(lookup(workload.preprocess_batch(batch)))
        for batch in batched(records, run.batch)
    )
    for documents in batched(results, WRITE_BATCH):
        write(documents)
