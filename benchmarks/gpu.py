"""Measures `embed` on one GPU against the model alone, and against sentence-transformers."""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from bson import Binary
from bson.binary import BinaryVectorDtype
from pymongo import MongoClient, ReplaceOne

from benchmarks import servers
from benchmarks.isolation import locate_mongod
from benchmarks.measure import RunFailed, TreeWatcher, measure
from benchmarks.peers.untrained import save_untrained
from benchmarks.records import RECORD_COUNTS, write_lines
from benchmarks.texts import real_texts
from pipeline.core.errors import CannotFinish
from pipeline.host.gpus import find_gpus
from pipeline.jobs.embed import Embed
from pipeline.models.wordpiece import TOKEN_BYTES

PEER = "sentence-transformers" if find_spec("sentence_transformers") else "a transformers loop"
AIMS = {"model alone": 0.95, PEER: 3.0}
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
TOKEN_BUDGETS = {"cpu": (512, 2048), "cuda:0": (2**13, 2**14, 2**15, 2**16, 2**17)}
ENCODE_BATCHES = {"cpu": (32,), "cuda:0": (64, 128, 256, 512, 1024)}
MOST_TEXTS_ALONE = 60_000
# Of the model alone. A short run stores most of its results in one burst, which looks faster.
MOST_CREDIBLE = 1.2


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--cpu", action="store_true", help="a small run on the CPU, to try the benchmark itself")
    add("--texts", type=int, help="default: 500,000, or 4,000 with --cpu")
    add("--rounds", type=int, help="runs of each side (default: 3, or 1 with --cpu)")
    add("--precision", choices=TOLERANCES, help="default: float16, or float32 with --cpu")
    add("--tokenizer", metavar="FOLDER", help="MiniLM's, for a host without the model itself")
    add("--side", nargs="+", help=argparse.SUPPRESS)  # How it starts its own processes.
    if "--cpu" in sys.argv:
        parser.set_defaults(texts=4000, rounds=1, precision="float32")
    else:
        parser.set_defaults(texts=500_000, rounds=3, precision="float16")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.texts < 100:
        parser.error("--rounds must be at least 1, and --texts at least 100")
    return arguments


def read(source, most=None):
    with open(source, encoding="utf-8") as lines:
        return [json.loads(line) for line in itertools.islice(lines, most)]


def model_alone(source, device, precision, folder):
    """Texts a second at the best batch size, with no tokenising or storing."""
    import torch

    torch.backends.cuda.enable_cudnn_sdp(False)  # As in the product.
    job = Embed(model=folder, precision=precision)
    job.load_model(device)
    items = job.preprocess_batch(read(source, MOST_TEXTS_ALONE))
    tokens = sorted((item["tokens"] for item in items), key=len)

    def on_own_stream(batches):
        with torch.cuda.stream(None if device == "cpu" else torch.cuda.Stream()):
            for batch in batches:
                job.__built_in__.columns(batch)

    def rate(budget):
        batches, end = [], len(tokens)
        while end:
            start = max(0, end - budget * TOKEN_BYTES // len(tokens[end - 1]))
            batches.append(tokens[start:end])
            end = start
        job.__built_in__.columns(batches[0])
        started = time.perf_counter()
        with ThreadPoolExecutor(2) as threads:  # Each call waits for its rows.
            list(threads.map(on_own_stream, [batches[::2], batches[1::2]]))
        return len(tokens) / (time.perf_counter() - started)

    print(max(map(rate, TOKEN_BUDGETS[device])))


def peer_model(device, precision, folder):
    import torch

    if PEER == "sentence-transformers":
        from sentence_transformers import SentenceTransformer as Encoder
    else:
        from benchmarks.peers.transformers_encode import TransformersEncoder as Encoder

    torch.backends.cuda.enable_cudnn_sdp(False)
    return Encoder(folder, device=device).to(getattr(torch, precision))


def best_encode_batch(source, device, precision, folder):
    model = peer_model(device, precision, folder)
    texts = [record["text"] for record in read(source, 100 if device == "cpu" else 10_000)]

    def seconds(batch):
        started = time.perf_counter()
        model.encode(texts, batch_size=batch)
        return time.perf_counter() - started

    seconds(ENCODE_BATCHES[device][0])  # The first call warms up.
    print(min(ENCODE_BATCHES[device], key=seconds))


def encode_and_write(source, device, precision, folder, uri, batch):
    """What a competent user writes: encode a slice, then store it with one durable bulk write."""
    model, records = peer_model(device, precision, folder), read(source)
    results = MongoClient(uri, w="majority", journal=True).benchmark.encode
    step = min(10_000, len(records) // 10)
    for start in range(0, len(records), step):
        some = records[start : start + step]
        vectors = model.encode([record["text"] for record in some], batch_size=int(batch))
        for record, vector in zip(some, vectors.astype("float32"), strict=True):
            record["embedding"] = Binary.from_vector(vector, BinaryVectorDtype.FLOAT32)
        writes = [ReplaceOne({"_id": record["id"]}, record, upsert=True) for record in some]
        results.bulk_write(writes, ordered=False)


SIDES = {side.__name__: side for side in (model_alone, best_encode_batch, encode_and_write)}


class StoredCounts(TreeWatcher):
    def __init__(self, collection):
        super().__init__()
        self.collection, self.by_count = collection, {}

    def sample(self, processes):
        self.by_count.setdefault(self.collection.estimated_document_count(), time.perf_counter())

    def steady_rate(self, total):
        """Between a fifth and four fifths stored, so that neither end of the run counts."""
        middle = [count for count in self.by_count if 0.2 * total <= count <= 0.8 * total]
        if len(middle) < 2:
            raise RunFailed("The run was too short to have a steady rate. Raise --texts.")
        first, last = min(middle), max(middle)
        return (last - first) / (self.by_count[last] - self.by_count[first])


def largest_difference(db, total):
    if not db.embed.count_documents({}) == db.encode.count_documents({}) == total:
        raise RunFailed(f"A side did not store {total} results.")
    sample = {"_id": {"$in": list(range(0, total, max(1, total // 2000)))}}
    ours, theirs = (
        np.array([each["embedding"].as_vector().data for each in results.find(sample).sort("_id")])
        for results in (db.embed, db.encode)
    )
    return np.abs(ours - theirs).max()


def find_model(folder, tokenizer):
    """Its folder, and what it is."""
    try:
        return Embed().__built_in__.hub_model.folder, "MiniLM"
    except CannotFinish:
        save_untrained(folder, real_texts(RECORD_COUNTS["embed"]), tokenizer)
        vocabulary = "" if tokenizer else " and a vocabulary made from the texts"
        return folder, f"MiniLM's shape with random weights{vocabulary}"


def on_the_fast_path(measurement):
    if warnings := [line for line in measurement.errors.splitlines() if "warning: " in line]:
        print(*warnings, sep="\n", file=sys.stderr)
    if "fast path failed" in measurement.errors or "NOT BEING USED" in measurement.errors:
        raise RunFailed("The product fell back to a slower path, so its time would mislead.")
    return measurement


def compare(arguments, device, model, folder, uri):
    total, source, db = arguments.texts, folder / "texts.jsonl", MongoClient(uri).benchmark
    texts = zip(range(total), itertools.cycle(real_texts(RECORD_COUNTS["embed"])))
    # The number makes each text distinct, so that reuse saves nothing.
    write_lines(source, ({"id": number, "text": f"{number} {text}"} for number, text in texts))

    def side(function, *more):
        words = function.__name__, source, device, arguments.precision, model, *more
        return [sys.executable, "-m", "benchmarks.gpu", "--side", *words]

    ours = [sys.executable, "-m", "pipeline", "run", source, "--job", "embed", "--key", "id"]
    ours += ["--uri", uri, "--database", db.name, "--state-dir", folder / "state"]
    ours += ["--option", f"precision={arguments.precision}", "--option", f"model={model}"]
    ours += ["--set", f"device.use={device.removesuffix(':0')}"]
    batch = int(measure(side(best_encode_batch)).output)
    storing = {
        "pipeline": (ours, db.embed),
        PEER: (side(encode_and_write, uri, batch), db.encode),
    }
    steady = {name: [] for name in (*storing, "model alone")}
    whole = {name: [] for name in storing}
    for number in range(arguments.rounds):
        steady["model alone"].append(float(on_the_fast_path(measure(side(model_alone))).output))
        for name in reversed(storing) if number % 2 else storing:
            command, results = storing[name]
            results.drop()
            counts = StoredCounts(results)
            whole[name].append(on_the_fast_path(measure(command, watcher=counts)).seconds)
            steady[name].append(counts.steady_rate(total))
            print(f"{number + 1} {name}: {whole[name][-1]:.1f} s", file=sys.stderr)
    return steady, whole, largest_difference(db, total)


def main():
    arguments = parse_arguments()
    if arguments.side:
        return SIDES[arguments.side[0]](*arguments.side[1:])
    device, card, uuid = "cpu", "The CPU", ""
    if not arguments.cpu:
        inventory = find_gpus()
        if not inventory.gpus:
            sys.exit(f"No GPU: {inventory.absence}. --cpu tries the benchmark without one.")
        device, card, uuid = "cuda:0", inventory.gpus[0].label, inventory.gpus[0].uuid
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        servers.mongod(locate_mongod()) as port,
    ):
        model, described = find_model(Path(folder, "model"), arguments.tokenizer)
        os.environ.update(CUDA_VISIBLE_DEVICES=uuid, HF_HUB_OFFLINE="1")
        uri = servers.mongo_uri(port)
        steady, whole, gap = compare(arguments, device, model, Path(folder), uri)

    cores, tolerance = len(os.sched_getaffinity(0)), TOLERANCES[arguments.precision]
    print(f"{card}, {cores} cores, {described}, {arguments.precision}, {arguments.texts:,} texts")
    rates = {name: statistics.median(each) for name, each in steady.items()}
    for name, rate in rates.items():
        command = f"; whole command {statistics.median(whole[name]):.1f} s" if name in whole else ""
        print(f"{name}: {rate:,.0f} texts a second{command}")
    for name, aim in AIMS.items():
        print(f"pipeline against {name}: {rates['pipeline'] / rates[name]:.2f}× (GPU aim: {aim}×)")
    if rates["pipeline"] > MOST_CREDIBLE * rates["model alone"]:
        print("These rates mean nothing: the run was too short, or the host busy. Raise --texts.")
    print(f"Largest difference between the vectors: {gap:.1e} (allowed: {tolerance:.0e})")
    return 0 if gap <= tolerance else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RunFailed as failure:
        sys.exit(str(failure))
