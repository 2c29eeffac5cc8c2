"""Times the whole `embed-images` and `classify-images` commands against a DataLoader and SPDL."""

import argparse
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import uuid
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pymongo import MongoClient

from benchmarks import servers
from benchmarks.arena import PRODUCT_COMMAND
from benchmarks.isolation import OFFLINE, locate_mongod
from benchmarks.measure import RunFailed, measure
from benchmarks.records import write_lines
from pipeline.jobs.images.jobs import ClassifyImages, EmbedImages

JOBS = {job.name: job for job in (EmbedImages, ClassifyImages)}
PEERS = "dataloader", "spdl"
CORES = len(os.sched_getaffinity(0))
TUNING_IMAGES = 100
LEAST_COSINE, SCORE_TOLERANCE = 0.999, 0.02


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    add = parser.add_argument
    add("--photos", type=Path, metavar="DIR", help="default: crops of scikit-learn's photographs")
    add("--count", type=int, default=1000, help="the most images to use (default: 1000)")
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add("--rounds", type=int, default=3, help="runs of each side (default: 3)")
    add("--tune", action="store_true", help="first search for each peer's best settings")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.count) < 1:
        parser.error("--rounds and --count must be at least 1")
    return arguments


def cropped_photos(folder, count):
    """Distinct JPEGs of ImageNet's usual size."""
    samples = distribution("scikit-learn").locate_file("sklearn/datasets/images")
    photos, chance = [Image.open(file) for file in sorted(samples.glob("*.jpg"))], random.Random(0)
    crops = [
        (photo, left, top)
        for photo in photos
        for left, top in itertools.product(range(photo.width - 499), range(photo.height - 374))
    ]
    for number, (photo, left, top) in enumerate(chance.sample(crops, min(count, len(crops)))):
        photo.crop((left, top, left + 500, top + 375)).save(folder / f"{number}.jpg", quality=90)
    return folder


def search_space(on_gpu):
    """The values to try for each of a peer's settings. Without --tune it gets the first."""
    if on_gpu:
        return {"batch": [128, 32, 512], "lanes": [2, 1], "loaders": [CORES, CORES // 2 or 1]}
    return {"batch": [2, 1, 4, 16], "lanes": [CORES, 1], "loaders": [max(1, CORES // 4)]}


def tuned(settings, space, seconds_with):
    """Tries each setting's other values in turn, and keeps what is faster."""
    best_seconds = seconds_with(settings)
    for name, values in space.items():
        for candidate in [settings | {name: value} for value in values[1:]]:
            if (seconds := seconds_with(candidate)) < best_seconds:
                settings, best_seconds = candidate, seconds
    return settings


def run_once(contender, job, settings, source, uri):
    """The seconds that it took, and what it stored."""
    database = uuid.uuid4().hex
    if contender == "pipeline":
        places = "--uri", uri, "--database", database, "--state-dir", source.with_name(database)
        command = [*PRODUCT_COMMAND, "run", source, "--job", job, "--key", "path", *places]
    else:
        run = {"contender": contender, "job": job, "model": JOBS[job].model, "input": str(source)}
        run |= {"uri": uri, "database": database, **settings}
        command = [sys.executable, "-m", "benchmarks.peers.image_loaders", json.dumps(run)]
    seconds = measure(command, OFFLINE).seconds
    with MongoClient(uri) as client:
        return seconds, client[database][job].find().sort("_id").to_list()


def check_alike(ours, theirs, count):
    """Returns a line on how close they are."""
    if len(ours) != count or [each["_id"] for each in ours] != [each["_id"] for each in theirs]:
        raise RunFailed(f"{len(ours)} and {len(theirs)} results do not match the {count} images")
    if "embedding" in ours[0]:
        a, b = (np.array([e["embedding"].as_vector().data for e in s]) for s in (ours, theirs))
        least = ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min()
        line, is_close = f"least cosine {least:.6f}", least >= LEAST_COSINE
    else:
        pairs = list(zip(ours, theirs, strict=True))
        other = sum(a["label"] != b["label"] for a, b in pairs)
        most = max(abs(a["score"] - b["score"]) for a, b in pairs)
        line = f"{other} other labels, scores within {most:.4f}"
        is_close = most <= SCORE_TOLERANCE and other <= count // 100  # Near ties.
    if not is_close:
        raise RunFailed(f"The results differ: {line}")
    return line


def compare(job, source, count, uri, arguments):
    lines = source.read_text().splitlines(keepends=True)
    (sample := source.with_name("sample.jsonl")).write_text("".join(lines[:TUNING_IMAGES]))
    JOBS[
        job
    ]().__built_in__.prepare()  # Downloading and exporting the model are no part of any time.
    run_once("pipeline", job, {}, sample, uri)
    space = search_space(on_gpu=torch.cuda.is_available())
    likeliest = {name: values[0] for name, values in space.items()}
    settings = {"pipeline": {}} | dict.fromkeys(PEERS, likeliest)

    def seconds_with(peer, own):
        seconds = run_once(peer, job, own, sample, uri)[0]
        print(f"{job} {peer} {own}: {seconds:.2f} s", file=sys.stderr)
        return seconds

    for peer in PEERS if arguments.tune else ():
        settings[peer] = tuned(likeliest, space, partial(seconds_with, peer))
    runs, stored = {name: [] for name in settings}, {}
    for round_number in range(arguments.rounds):
        for name in reversed(settings) if round_number % 2 else settings:
            seconds, stored[name] = run_once(name, job, settings[name], source, uri)
            runs[name].append(seconds)
            print(f"{job} {round_number + 1} {name}: {seconds:.2f} s", file=sys.stderr)
    ours = statistics.median(runs["pipeline"])
    print(f"{job}, {count:,} JPEGs, the median of {arguments.rounds} runs of each whole command")
    print(f"  pipeline: {ours:.2f} s")
    for peer in PEERS:
        theirs = statistics.median(runs[peer])
        closeness = check_alike(stored["pipeline"], stored[peer], count)
        print(f"  {peer} {settings[peer]}: {theirs:.2f} s, {theirs / ours:.2f}× ours; {closeness}")


def main():
    arguments = parse_arguments()
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        servers.mongod(locate_mongod()) as port,
    ):
        photos = arguments.photos or cropped_photos(Path(folder), arguments.count)
        files = sorted(
            each for each in photos.rglob("*") if each.suffix.lower() in (".jpg", ".jpeg")
        )
        if not (files := files[: arguments.count]):
            sys.exit(f"{photos} holds no JPEG.")
        source = Path(folder, "photos.jsonl")
        write_lines(source, ({"path": str(file.absolute())} for file in files))
        for job in arguments.jobs:
            compare(job, source, len(files), servers.mongo_uri(port), arguments)


if __name__ == "__main__":
    try:
        main()
    except RunFailed as failure:
        sys.exit(str(failure))
