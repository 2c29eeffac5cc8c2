"""Times `search` against reading the same vectors, and checks its order and its memory."""

import argparse
import json
import statistics
import sys
import time

import numpy as np
from bson.raw_bson import RawBSONDocument
from pymongo import MongoClient

import pipeline
from benchmarks import servers
from benchmarks.isolation import locate_mongod
from benchmarks.measure import PeakMemory, measure
from benchmarks.texts import real_texts
from pipeline.core.settings import JobSettings
from pipeline.definition.loading import LoadedJob
from pipeline.definition.spec import spec_from_settings
from pipeline.workers.sinks.replace import Replace

QUERY = "how do I descale a kettle"
READ = """
import sys, pymongo
for _ in pymongo.MongoClient(sys.argv[1]).pipeline.embed.find({}, {"embedding": 1}):
    pass
"""


def fill(db, count):
    """Random vectors beside real texts, stored as `embed` would. Returns NumPy's best ten."""
    loaded = LoadedJob(spec_from_settings(JobSettings(use="embed")))
    job = loaded.instance()
    sink, texts = Replace(loaded.info(job)), real_texts(1000)
    job.load_model("cpu")
    query = job.__built_in__.columns([job.__built_in__.query_item(QUERY)["tokens"]])["embedding"][0]
    rows = np.random.default_rng(0).standard_normal((count, len(query)), np.float32)
    encoded = (
        sink.encode({"text": texts[n % len(texts)], "embedding": row}, n, n.to_bytes(16), None)
        for n, row in enumerate(rows)
    )
    db.embed.insert_many(map(RawBSONDocument, encoded))
    db.tenth.insert_many(db.embed.find(limit=count // 10))
    db.client.admin.command("fsync")
    return np.argsort(-(rows @ query) / np.linalg.norm(rows, axis=1))[:10].tolist()


def read_all(db):
    for _ in db.embed.find({}, {"embedding": 1}):
        pass


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument("--vectors", type=int, default=200_000, help="default: 200,000")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each side (default: 5)")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.vectors < 10:
        parser.error("--rounds must be at least 1, and --vectors at least 10")
    with servers.mongod(locate_mongod()) as port:
        uri = servers.mongo_uri(port)
        db = MongoClient(uri).pipeline
        expected = fill(db, arguments.vectors)
        command = [sys.executable, "-m", "pipeline", "search", QUERY, "--job", "embed", "--json"]
        command += ["--uri", uri]
        sides = {
            "find": lambda: read_all(db),
            "pipeline.search": lambda: pipeline.search("embed", QUERY, uri=uri),
            "a script that calls find": lambda: measure([sys.executable, "-c", READ, uri]),
            "the search command": lambda: measure(command),
        }
        seconds = {name: [] for name in sides}
        for _ in range(arguments.rounds):
            for name, side in sides.items():
                started = time.perf_counter()
                side()
                seconds[name].append(time.perf_counter() - started)
        small, large = PeakMemory(), PeakMemory()
        measure([*command, "--collection", "tenth"], watcher=small)
        printed = measure(command, watcher=large).output

    medians = {name: statistics.median(each) for name, each in seconds.items()}
    print(f"{arguments.vectors:,} vectors. Only the command loads the model each time.")
    names = list(medians)
    for reading, searching in zip(names[::2], names[1::2], strict=True):
        ours, theirs = medians[searching], medians[reading]
        print(f"{searching}: {ours:.2f} s; {reading}: {theirs:.2f} s; {ours / theirs:.2f}× as long")
    print(f"Peak memory, at ten times the vectors: {large.peak_bytes / small.peak_bytes:.2f}×")
    same = [json.loads(line)["document"]["_id"] for line in printed.splitlines()] == expected
    print(f"The same order as NumPy: {'yes' if same else 'NO'}")
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
