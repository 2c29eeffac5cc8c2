"""What an edit, a rename, repeated texts and changed reference data cost with reuse."""

import argparse
import json
import pydoc_data.topics
import random
import re
import statistics

from benchmarks import host
from benchmarks.arena import DATABASE, PRODUCT_COMMAND, open_arena
from benchmarks.isolation import go_offline
from benchmarks.measure import PeakMemory, measure
from benchmarks.peers import exported
from benchmarks.records import PRODUCT_COUNT, make_records, write_lines
from benchmarks.servers import mongo_uri
from benchmarks.tuning import settings_for
from benchmarks.workloads import RESULTS
from pipeline.jobs.embed import Embed

EDITS = 100
INSTANT_TEXTS = 200_000
TEXTS, DISTINCT = 20_000, 2_000
SENTENCE = re.compile(r"[A-Z][^.!?]{20,300}[.!?]\s")


def documents():
    """Python's language reference, which every Python ships, in three long texts."""
    topics = list(dict.fromkeys(pydoc_data.topics.topics.values()))
    return ["\n\n".join(topics[start::3]) for start in range(3)]


def command(arena, *words, watcher=None):
    where = "--uri", mongo_uri(arena.mongo_port), "--database", DATABASE
    words = *PRODUCT_COMMAND, *words, *where, "--state-dir", arena.state_dir, "--json"
    measured = measure(words, watcher=watcher)
    return json.loads(measured.output) | {"wall": measured.seconds}


def edits(arena):
    job, chance, counts = Embed(passage_tokens=200), random.Random(0), []

    def passages(text):
        return [item["tokens"] for item in job.preprocess({"text": text})]

    originals = {text: passages(text) for text in documents()}
    for number in range(EDITS):
        text = chance.choice(list(originals))
        start, end = chance.choice(list(SENTENCE.finditer(text))).span()
        new = f"This sentence was written for edit {number} of the benchmark. "
        middle = [new + text[start:end], new, ""][number % 3]
        counts.append(len(set(passages(text[:start] + middle + text[end:])) - set(originals[text])))
    sizes = [len(each) for each in originals.values()]
    fill = statistics.mean(len(tokens) / 4 for each in originals.values() for tokens in each)
    yield (
        f"A sentence added, changed or deleted, in texts of {min(sizes)} to {max(sizes)} passages",
        f"new passages: median {statistics.median(counts):g}, 90th percentile "
        f"{sorted(counts)[EDITS * 9 // 10]}, most {max(counts)}; a passage has {fill:.0f} tokens",
    )


def renames(arena):
    arena.clear()
    (inner := arena.folder / "notes/old").mkdir(parents=True)
    (inner / "a.md").write_text(documents()[0])
    words = "sync", "--once", inner.parent, "--files", "**/*.md", "--job", "embed"
    words += "--option", "passage_tokens=200"
    command(arena, *words)
    for what, old, new in ("file", inner / "a.md", "b.md"), ("folder", inner, "new"):
        old.rename(old.with_name(new))
        reused, passages = command(arena, *words)["reused"], arena.db.embed.count_documents({})
        yield f"A renamed {what}", f"{passages - reused} of {passages} passages computed"


def repeats(arena):
    distinct, chance = list(make_records("embed", DISTINCT)), random.Random(0)
    records = [distinct[n % DISTINCT] | {"id": n} for n in range(TEXTS)]
    chance.shuffle(records)
    job = "--job", "embed", "--key", "id"
    for runs in 1, 10:
        arena.clear()
        summaries = []
        for number in range(runs):
            write_lines(file := arena.folder / "repeats.jsonl", records[number::runs])
            summaries.append(command(arena, "run", file, *job))
        computed = TEXTS - sum(each["reused"] for each in summaries)
        seconds = sum(each["wall"] for each in summaries)
        yield f"{TEXTS:,} texts; runs: {runs}", f"{computed:,} computed, in {seconds:.1f} s"
    # The script's time follows its input, apart from its start, which a second size cancels.
    peer, tuned = "openvino-float32", settings_for("openvino-float32", "embed")
    few, more = (arena.run(peer, "embed", n, tuned).seconds for n in (500, DISTINCT))
    seconds = few + (more - few) * (TEXTS - 500) / (DISTINCT - 500)
    yield "The tuned OpenVINO script, extrapolated", f"{seconds:.1f} s"


def nothing_repeats(arena, rounds=5):
    def seconds(flag):
        return arena.run("pipeline", "embed", 1000, flags=[flag] if flag else []).seconds

    ratios = [seconds("") / seconds("--no-reuse") for _ in range(rounds)]
    yield "MiniLM, distinct texts", f"{statistics.median(ratios):.3f}× the time of --no-reuse"

    def instant(*flags):
        return sum(host.cpu_seconds(arena, INSTANT_TEXTS, *flags).values())

    ratios = [instant() / instant("--no-reuse") for _ in range(rounds)]
    yield "The instant network", f"{statistics.median(ratios):.3f}× the CPU time of --no-reuse"


def refresh(arena, count=5000):
    arena.run("pipeline", "balanced", count, flags=["--reuse"])
    changed = list(range(0, PRODUCT_COUNT, 100))
    affected = sum(each["product_id"] in changed for each in make_records("balanced", count))
    arena.db.products.update_many({"_id": {"$in": changed}}, {"$set": {"changed": True}})
    measured = arena.run("pipeline", "balanced", count, clear=False, flags=["--reuse", "--refresh"])
    arena.db.products.update_many({}, {"$unset": {"changed": ""}})
    computed = count - json.loads(measured.output)["reused"]
    assert arena.db[RESULTS].count_documents({}) == count
    yield "--refresh after 1% of products change", f"{computed} computed; {affected} use them"


def memory(arena):
    peaks = []
    for count in 40_000, 400_000:
        arena.clear()
        write_lines(file := arena.folder / "wide.jsonl", ({"id": n} for n in range(count)))
        command(
            arena,
            "run",
            file,
            "--job",
            "benchmarks/jobs/wide.py",
            "--reuse",
            watcher=(w := PeakMemory()),
        )
        peaks.append(w.peak_bytes)
    yield (
        "Memory at 400,000 distinct items",
        f"{peaks[1] / 1e6:.0f} MB, {peaks[1] / peaks[0]:.2f}× that at a tenth",
    )


def main():
    parts = {x.__name__: x for x in (edits, renames, repeats, nothing_repeats, refresh, memory)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reuse", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    if "repeats" in arguments.parts:
        exported.download()
    go_offline(needs_model=True, must_isolate=False)
    print("| Measured | Result |\n|---|---|")
    with open_arena(with_redis=False) as arena:
        for part in arguments.parts:
            for name, result in parts[part](arena):
                print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
