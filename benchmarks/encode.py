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
from benchmarks.records import RECORD_COUNTS, write_lines
from benchmarks.texts import real_texts
from benchmarks.verify import TOLERANCE

OFFLINE = {"HF_HUB_OFFLINE": "1"}  # neither side should be timed waiting for the hub


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.encode", description=__doc__)
    add = parser.add_argument
    add("--texts", type=Path, metavar="FILE.jsonl", help="default: Python's own documentation")
    add("--field", default="text", metavar="NAME", help="the field of --texts (default: text)")
    add("--rounds", type=int, default=3, help="runs of each side (default: 3)")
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


def compare(texts, rounds, folder):
    source, vectors, state_dir = folder / "texts.jsonl", folder / "vectors.npy", folder / "state"
    write_lines(source, ({"text": text} for text in texts))
    job = ["--job", "embed", "--state-dir", state_dir]
    script = [sys.executable, "-m", "benchmarks.peers.sentence_encode"]
    commands = {
        "pipeline": [*PRODUCT_COMMAND, "run", source, *job],
        "encode": [*script, source, "text", vectors],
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
    texts = load_texts(arguments.texts, arguments.field)
    # One-off downloads are no part of either time.
    download_model()
    locate_mongod()
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        medians, difference = compare(texts, arguments.rounds, Path(folder))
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
