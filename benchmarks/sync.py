"""Times `sync` with a trivial job: passes on a standalone, and changes on a replica set."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from pymongo import MongoClient

from benchmarks import servers
from benchmarks.arena import DATABASE, PRODUCT_COMMAND, job_flags
from benchmarks.isolation import go_offline, locate_mongod
from benchmarks.measure import PeakMemory, measure

DOCUMENTS = 200_000
FILES = 500_000  # A tenth of these fills the queues.
CHANGES = 100_000
LOOP_BATCHES = 1_000, 5_000, 20_000
IDLE_SECONDS = 30
SOURCE = "--from", "articles", "--fields", "text"
IN_PLACE = *SOURCE, "--in-place"


class Bench:
    def __init__(self, folder, port):
        self.folder, self.uri = folder, servers.mongo_uri(port)
        self.db = MongoClient(self.uri)[DATABASE]

    def fill(self, count):
        self.db.client.drop_database(DATABASE)
        documents = ({"_id": n, "text": f"Text {n}. " * 20, "views": n} for n in range(count))
        self.db.articles.insert_many(documents)

    def sync(self, *flags):
        where = "--uri", self.uri, "--database", DATABASE, "--state-dir", self.folder / "state"
        return [*PRODUCT_COMMAND, "sync", *job_flags("trivial"), *where, *flags]

    def once(self, outcome, count, *flags, watcher=None):
        measured = measure(self.sync("--once", "--json", *flags), watcher=watcher)
        assert json.loads(measured.output)[outcome] == count, measured.output
        return measured.seconds

    def loop(self, size, mode):
        module = "benchmarks.peers.collection_loop"
        return measure([sys.executable, "-m", module, self.uri, size, mode]).seconds


def passes(bench, rounds):
    def one_round():
        first, read = {}, {}
        for size in LOOP_BATCHES:
            bench.fill(DOCUMENTS)
            first[size] = bench.loop(size, "write")
        bench.fill(DOCUMENTS)
        first["ours"] = bench.once("stored", DOCUMENTS, *IN_PLACE)
        assert bench.db.articles.count_documents({"characters": {"$gt": 0}}) == DOCUMENTS
        read = {size: bench.loop(size, "read") for size in LOOP_BATCHES}
        return first, read | {"ours": bench.once("unchanged", DOCUMENTS, *IN_PLACE)}

    names = "A first pass, in place", "A pass that finds nothing changed"
    for name, runs in zip(
        names, zip(*(one_round() for _ in range(rounds)), strict=True), strict=True
    ):
        medians = {who: statistics.median(each[who] for each in runs) for who in runs[0]}
        ours, best = medians.pop("ours"), min(medians.values())
        yield name, f"{ours:.2f} s, {ours / best:.2f}× the time of the best loop, {best:.2f} s"


def memory(bench):
    def of_documents(count):
        bench.fill(count)
        return IN_PLACE

    def of_files(count):
        bench.fill(1)
        for n in range(count):
            (inner := bench.folder / f"notes-{count}/{n // 100}").mkdir(parents=True, exist_ok=True)
            (inner / f"{n}.md").write_text(f"Note {n}")
        return inner.parent, "--files", "**/*.md"

    for name, prepare, count in ("documents", of_documents, 1_000_000), ("files", of_files, FILES):
        few, many = watchers = PeakMemory(), PeakMemory()
        for size, watcher in zip((count // 10, count), watchers, strict=True):
            bench.once("stored", size, *prepare(size), watcher=watcher)
        ratio = many.peak_bytes / few.peak_bytes
        yield (
            f"Memory at {count:,} {name}",
            f"{many.peak_bytes / 1e6:.0f} MB, {ratio:.2f}× that at a tenth",
        )


def idle_share(process):
    def cpu_seconds():
        tree = process, *process.children(recursive=True)
        return sum(sum(each.cpu_times()[:2]) for each in tree)

    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    return f"{(cpu_seconds() - before) / IDLE_SECONDS:.1%} of a core"


def rescanning(bench):
    bench.fill(DOCUMENTS // 10)
    with servers.running(bench.sync(*IN_PLACE), "stored") as process:
        time.sleep(3)
        yield f"Idle, rescanning {DOCUMENTS // 10:,} documents", idle_share(process)


def delays(bench, goes_on):
    """From before an insert until its result can be read."""
    seconds = []
    while goes_on(len(seconds)):
        started, key = (
            time.perf_counter(),
            bench.db.articles.insert_one({"text": "new"}).inserted_id,
        )
        while not bench.db.results.find_one({"_id": key}):
            time.sleep(0.002)
        seconds.append(time.perf_counter() - started)
        time.sleep(0.05)
    return f"median {statistics.median(seconds) * 1000:.0f} ms of {len(seconds)}"


def streaming(bench):
    bench.db.client.admin.command("replSetInitiate")
    while not bench.db.client.admin.command("hello")["isWritablePrimary"]:
        time.sleep(0.1)
    bench.fill(2 * DOCUMENTS)
    with servers.running(bench.sync(*SOURCE), "Ready") as process:
        wait_until = partial(servers.wait_until, process)
        wait_until(bench.db.results.find_one)
        yield (
            "The same during a first pass",
            delays(bench, lambda _: "stored" not in process.said()),
        )
        yield "From a write to its result", delays(bench, lambda count: count < 200)
        started = time.perf_counter()
        for first in range(0, CHANGES, 1000):
            some = {"_id": {"$gte": first, "$lt": first + 1000}}
            bench.db.articles.update_many(some, {"$set": {"text": "edited"}})
        wait_until(lambda: bench.db.results.find_one({"_id": CHANGES - 1, "characters": 6}))
        wait_until(lambda: bench.db.results.count_documents({"characters": 6}) == CHANGES)
        yield "Changes a second", f"{CHANGES / (time.perf_counter() - started):,.0f}"
        time.sleep(3)
        yield "Idle, with a stream", idle_share(process)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sync", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parts = ["passes", "memory", "rescanning", "streaming"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    go_offline(needs_model=False, must_isolate=False)
    print("| Measured | Result |\n|---|---|")
    for part in arguments.parts:
        flags = ("--replSet", "set") if part == "streaming" else ()
        measured = partial(passes, rounds=arguments.rounds) if part == "passes" else globals()[part]
        with (
            tempfile.TemporaryDirectory() as folder,
            servers.mongod(locate_mongod(), *flags) as port,
        ):
            for name, result in measured(Bench(Path(folder), port)):
                print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
