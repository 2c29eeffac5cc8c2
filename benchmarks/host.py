"""Each process's CPU time for a record of `embed`, on a pretended GPU that takes no time."""

import argparse
import json
import random
import statistics
from collections import Counter

import psutil

from benchmarks import servers
from benchmarks.arena import DATABASE, PRODUCT_COMMAND, job_flags, open_arena
from benchmarks.isolation import go_offline
from benchmarks.measure import ROOT, CpuTimes, measure
from benchmarks.records import write_lines
from benchmarks.texts import real_texts
from benchmarks.workloads import RESULTS

MOST_WORDS = 20
FEW = 2_000  # A run of these is subtracted, as start-up is paid once.


def short_texts(count):
    """They are distinct, so that reuse saves nothing."""
    words, chance, texts = " ".join(real_texts(2_000)).split(), random.Random(0), {}
    while len(texts) < count:
        start = chance.randrange(len(words) - MOST_WORDS)
        text = " ".join(words[start : start + chance.randint(3, MOST_WORDS)])
        texts[text.lower()] = text
    return ({"id": number, "text": text} for number, text in enumerate(texts.values()))


def cpu_seconds(arena, count, *flags):
    path, gpus = arena.folder / f"short-{count}.jsonl", arena.folder / "gpus.json"
    if not path.exists():
        write_lines(path, short_texts(count))
    gpu = {"uuid": "GPU-instant", "total": 80 * 2**30, "used": 0}
    gpus.write_text(json.dumps({"gpus": [gpu], "fault": ""}))
    environment = {"FAKE_GPUS": str(gpus), "PYTHONPATH": f"{ROOT}:{ROOT}/tests/gpu/fakes"}
    arena.clear()
    mongod = psutil.Process(arena.db.command("serverStatus")["pid"])
    command = [*PRODUCT_COMMAND, "run", path, *job_flags("instant"), "--database", DATABASE]
    command += ["--uri", servers.mongo_uri(arena.mongo_port), "--state-dir", arena.state_dir]
    watcher, before = CpuTimes(), sum(mongod.cpu_times()[:2])
    measure([*command, *flags], environment, watcher)
    seconds = Counter({"mongod": sum(mongod.cpu_times()[:2]) - before})
    for title, own in watcher.by_process.values():
        seconds[title.removeprefix("pipeline: ") if "pipeline: " in title else "supervisor"] += own
    # Importing torch varies by more than all the records cost.
    seconds["infer"] -= float(gpus.with_name("loading").read_text())
    assert arena.db[RESULTS].count_documents({"embedding": {"$type": "binData"}}) == count
    return seconds


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--records", type=int, default=300_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    go_offline(needs_model=True, must_isolate=False)
    count = arguments.records
    with open_arena(with_redis=False) as arena:
        pairs = [
            (cpu_seconds(arena, FEW + count), cpu_seconds(arena, FEW))
            for _ in range(arguments.rounds)
        ]
    names = "preprocess", "infer", "write", "input", "supervisor", "mongod"
    each = {
        name: statistics.median(many[name] - few[name] for many, few in pairs) / count * 1e6
        for name in names
    }
    each["all but mongod"] = sum(each.values()) - each["mongod"]
    print("| Process | CPU time a record, µs |\n|---|---|")
    print("\n".join(f"| {name} | {value:.1f} |" for name, value in each.items()))


if __name__ == "__main__":
    main()
