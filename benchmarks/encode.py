"""Times the whole `embed` command against a script that calls sentence-transformers' `encode`."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.arena import PRODUCT_COMMAND
from benchmarks.isolation import download_model, locate_mongod
from benchmarks.measure import RunFailed, measure
from benchmarks.peers.untrained import SHAPES, save_untrained
from benchmarks.records import RECORD_COUNTS, write_lines
from benchmarks.texts import real_texts
from benchmarks.verify import TOLERANCE
from benchmarks.workloads import MODEL
from pipeline.jobs.embed import Embed

OFFLINE = {"HF_HUB_OFFLINE": "1"}  # neither side should be timed waiting for the hub
BATCH_SIZES = 2, 4, 8, 16, 32


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.encode", description=__doc__)
    add = parser.add_argument
    add("--texts", type=Path, metavar="FILE.jsonl", help="default: Python's own documentation")
    add("--field", default="text", metavar="NAME", help="the field of --texts (default: text)")
    add("--rounds", type=int, default=3, help="runs of each side (default: 3)")
    add("--count", type=int, help="the most texts to use")
    add("--shape", choices=SHAPES, help="a model of this shape with random weights, not MiniLM")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def load_texts(path, field):
    """Distinct texts: the product runs identical records once, which would flatter it."""
    if path is None:
        return real_texts(RECORD_COUNTS["embed"])
    try:
        with open(path, encoding="utf-8") as lines:
            return list(dict.fromkeys(json.loads(line)[field] for line in lines if line.strip()))
    except KeyError:
        sys.exit(f"A record of {path} has no field {field!r}. Name the field with --field.")
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {path} as JSON lines: {error}")


def largest_difference(texts, exported_lines, references):
    documents = [json.loads(line) for line in exported_lines.split("\n") if line]
    vectors = {document["text"]: document["embedding"] for document in documents}
    if len(documents) != len(texts) or vectors.keys() != set(texts):
        raise RunFailed(f"{len(documents)} results do not match the {len(texts)} texts")
    return np.abs(np.array([vectors[text] for text in texts]) - references).max()


def compare(texts, model, rounds, folder):
    source, vectors, state_dir = folder / "texts.jsonl", folder / "vectors.npy", folder / "state"
    write_lines(source, ({"text": text} for text in texts))
    job = ["--job", "embed", "--state-dir", state_dir]
    script = [sys.executable, "-m", "benchmarks.peers.sentence_encode", source, "text", vectors]
    tried = measure([*script, model, *BATCH_SIZES], OFFLINE).output.split()
    seconds, batch_size = min(zip(map(float, tried), BATCH_SIZES, strict=True))
    print(f"encode is fastest in batches of {batch_size}: {seconds:.2f} s without start-up")
    Embed(model=model).load_model("cpu")  # Exporting the model is no part of any time.
    commands = {
        "pipeline": [*PRODUCT_COMMAND, "run", source, *job, "--option", f"model={model}"],
        "encode": [*script, model, batch_size],
    }
    runs = {name: [] for name in commands}
    for round_number in range(rounds):
        shutil.rmtree(state_dir, ignore_errors=True)
        for name in reversed(commands) if round_number % 2 else commands:
            runs[name].append(measure(commands[name], OFFLINE).seconds)
            print(f"{round_number + 1} {name}: {runs[name][-1]:.2f} s", file=sys.stderr)
    exported = measure([*PRODUCT_COMMAND, "export", *job], OFFLINE).output
    medians = {name: statistics.median(seconds) for name, seconds in runs.items()}
    return medians, largest_difference(texts, exported, np.load(vectors))


def main():
    arguments = parse_arguments()
    texts = load_texts(arguments.texts, arguments.field)[: arguments.count]
    # One-off downloads are no part of either time.
    download_model()
    locate_mongod()
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        model = f"{folder}/model" if arguments.shape else MODEL
        if arguments.shape:
            save_untrained(
                Path(model), texts, Embed().__built_in__.hub_model.folder, arguments.shape
            )
        medians, difference = compare(texts, model, arguments.rounds, Path(folder))
    print(f"{len(texts):,} texts, the median of {arguments.rounds} runs of each whole command")
    print(f"pipeline run --job embed: {medians['pipeline']:.2f} s")
    print(f"sentence-transformers' encode: {medians['encode']:.2f} s")
    print(f"Speed of pipeline: {medians['encode'] / medians['pipeline']:.2f}× that of encode")
    print(f"Largest difference between the vectors: {difference:.1e} (allowed: {TOLERANCE:.0e})")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RunFailed as failure:
        sys.exit(str(failure))
