"""The search for each peer's best settings, and the file that keeps them."""

import json
import os
import sys
from pathlib import Path

from benchmarks.arena import RUNTIMES
from benchmarks.measure import RunFailed

TUNING_FILE = Path(__file__).with_name("tuning.json")
CORES = len(os.sched_getaffinity(0))
WARM_UP_RECORDS = 10
REAL_GAIN = 0.97  # a smaller gain in a single run is noise
BATCH_SIZES = {
    "light": [2000, 500, 5000, 10000],
    "balanced": [250, 125, 500],
    "arrays": [24, 12, 48, 96],
    "embed": [250],
}


def search_space(peer, workload):
    """The values to try for each setting, the likeliest first."""
    if peer == "loop":
        return {}
    if peer in RUNTIMES:
        space = {"tokens": [512, 256, 1024, 2048], "lanes": [CORES, 1]}
        return space | ({"fused": [False, True]} if peer == "onnxruntime" else {})
    space = {"batch": BATCH_SIZES[workload]}
    workers = {
        "light": [CORES, 2 * CORES],
        "balanced": [2 * CORES, CORES + 1],
        "arrays": [CORES, 2 * CORES],
        "embed": [CORES, 1],
    }[workload]
    if workload == "embed":
        space["model_batch"] = [16, 8] if peer in ("batched", "spdl") else [16]
        if peer in ("batched", "dataloader"):
            space["batch"] = [3000]  # sorts the whole input by length
        elif peer == "spdl":
            space["batch"] = [1500, 250]
    if peer == "dataloader":
        space["loaders"] = [0] if workload == "embed" else [CORES, 0, 2 * CORES]
    elif peer == "spdl":
        space["processes"] = {"light": [0, CORES], "balanced": [CORES, CORES + 1]}.get(
            workload, [0]
        )
        lanes = {"arrays": [CORES, 1, CORES + 1], "embed": [CORES], "balanced": [1, 2]}
        space["lanes"] = lanes.get(workload, [1])
        space["writers"] = [2, 4] if workload == "light" else [2]
    elif peer in ("daft", "ray", "celery"):
        space["workers"] = workers
    if peer == "daft":
        space["use_process"] = [True, False] if workload != "embed" else [False]
    return space


def settings_for(peer, workload):
    likeliest = {name: values[0] for name, values in search_space(peer, workload).items()}
    return likeliest | _saved().get(workload, {}).get(peer, {}).get("settings", {})


def tune(arena, peer, workload, count):
    """From the saved settings, tries each one's other values in turn and keeps what is faster."""
    space = search_space(peer, workload)
    if not space:
        return
    trials = []

    def seconds_with(settings):
        try:
            seconds = arena.run(peer, workload, count, settings).seconds
        except RunFailed as failure:
            print(f"{workload} {peer} {settings} failed: {failure}", file=sys.stderr)
            return float("inf")
        print(f"{workload} {peer} {settings}: {seconds:.2f} s", file=sys.stderr)
        trials.append(settings)
        return seconds

    best = settings_for(peer, workload)
    arena.run(peer, workload, WARM_UP_RECORDS, best)  # cold caches would count against the first
    best_seconds = seconds_with(best)
    for name, values in space.items():
        for value in [value for value in values if value != best[name]]:
            candidate = best | {name: value}
            if (seconds := seconds_with(candidate)) < best_seconds * REAL_GAIN:
                best, best_seconds = candidate, seconds
    if not trials:
        raise RunFailed(f"no setting of {peer} worked on {workload}")
    saved = _saved()
    saved.setdefault(workload, {})[peer] = {
        "settings": best,
        "records": count,
        "cores": CORES,
        "trials": len(trials),
        "seconds": round(best_seconds, 2),
    }
    TUNING_FILE.write_text(json.dumps(saved, indent=2, sort_keys=True) + "\n")


def _saved():
    return json.loads(TUNING_FILE.read_text()) if TUNING_FILE.exists() else {}
