"""Times searches through a sync's service against embedding the query and one NumPy product."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from bson.raw_bson import RawBSONDocument
from pymongo import MongoClient

import pipeline
from benchmarks import servers
from benchmarks.arena import PRODUCT_COMMAND
from benchmarks.isolation import go_offline, locate_mongod
from benchmarks.texts import real_texts
from pipeline.core.settings import JobSettings
from pipeline.definition.loading import LoadedJob
from pipeline.definition.spec import spec_from_settings
from pipeline.workers.sinks.replace import Replace

QUERIES = [" ".join(text.split()[:8]) for text in real_texts(60)]
# A filter matches one result in so many. Only the last field has an index.
FILTERS = {
    "No filter": (None, 1),
    "A filter that matches half": ("half", 2),
    "One in a hundred": ("hundredth", 100),
    "One in 10,000, with an index": ("indexed", 10_000),
    "One in 10,000, with none": ("rare", 10_000),
}


def fill(db, info, count):
    rows = np.random.default_rng(0).standard_normal((count, 384), np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    sink, texts, fields = Replace(info), real_texts(1000), dict(list(FILTERS.values())[1:])
    results = (
        {"text": texts[n % 1000], "embedding": row, **{x: n % every for x, every in fields.items()}}
        for n, row in enumerate(rows)
    )
    encoded = (sink.encode(each, n, n.to_bytes(16), None) for n, each in enumerate(results))
    db.embed.insert_many(map(RawBSONDocument, encoded))
    db.embed.create_index("indexed")
    db.client.admin.command("fsync")
    return rows


def timed(call):
    started = time.perf_counter()
    value = call()
    return time.perf_counter() - started, value


def searches(service, job, rows):
    def by_hand(query):
        tokens = job.__built_in__.query_item(query)["tokens"]
        return rows @ job.__built_in__.columns([tokens])["embedding"][0]

    for name, (field, every) in FILTERS.items():
        where = field and {field: 0}
        theirs = [timed(lambda query=query: by_hand(query)) for query in QUERIES]
        time.sleep(0.5)  # NumPy's threads spin for a while.
        ours = [timed(lambda x=x, where=where: service.search(x, where=where)) for x in QUERIES]
        for (_, hits), (_, scores) in zip(ours, theirs, strict=True):
            best = every * np.argsort(-scores[::every])[:10]
            assert [hit["document"]["_id"] for hit in hits] == best.tolist()
        mine, base = (1000 * statistics.median(x for x, _ in side) for side in (ours, theirs))
        first, most = 1000 * ours[0][0], 1000 * max(x for x, _ in ours)
        yield (
            name,
            (
                f"{mine:.1f} ms, {mine / base:.2f}× the {base:.1f} ms by hand; "
                f"first {first:.0f} ms, most {most:.0f} ms"
            ),
        )


def freshness(service, db):
    def until_found(text):
        id = db.source.insert_one({"text": text}).inserted_id
        while service.search(text, limit=1)[0]["document"]["_id"] != id:
            time.sleep(0.005)

    waits = sorted(timed(lambda text=text: until_found(text))[0] for text in QUERIES[:30])
    yield (
        "From a write in the source to its being found",
        f"median {1000 * statistics.median(waits):.0f} ms, most {1000 * waits[-1]:.0f} ms",
    )


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--vectors", type=int, default=200_000)
    count = parser.parse_args().vectors
    go_offline(needs_model=True, must_isolate=False)
    loaded = LoadedJob(spec_from_settings(JobSettings(use="embed")))
    info = loaded.info(job := loaded.instance())
    job.load_model("cpu")
    with (
        tempfile.TemporaryDirectory() as state,
        servers.mongod(locate_mongod(), "--replSet", "set") as port,
    ):
        db = MongoClient(uri := servers.mongo_uri(port)).pipeline
        db.client.admin.command("replSetInitiate")
        while not db.client.admin.command("hello")["isWritablePrimary"]:
            time.sleep(0.1)
        rows = fill(db, info, count)
        db.create_collection("source")
        command = [*PRODUCT_COMMAND, "sync", "--from", "source", "--job", "embed", "--uri", uri]
        command += ["--state-dir", state, "--set", "search.serve=true"]
        with servers.running(command, "Ready."), pipeline.connect(state_dir=Path(state)) as service:
            started = time.monotonic()
            while timed(lambda: service.search("tea"))[0] > 0.2:
                time.sleep(1)
            print("| Measured | Result |\n|---|---|")
            print(f"| Until the vectors are in memory | {time.monotonic() - started:.0f} s |")
            time.sleep(15)  # For the sync's first passes, which read every mark.
            for name, result in *searches(service, job, rows), *freshness(service, db):
                print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
