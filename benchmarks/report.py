"""Turns measurements into plain data, and that into Markdown tables."""

import os
import platform
import statistics
from dataclasses import asdict
from importlib import metadata

from benchmarks.arena import PEER_MODULES

PACKAGES = (
    "torch",
    "transformers",
    "openvino",
    "onnxruntime",
    "pymongo",
    "spdl",
    "daft",
    "ray",
    "celery",
    "celery-batches",
)


def describe_machine(arena):
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "mongod": arena.db.client.server_info()["version"],
        **{name: installed[name] for name in PACKAGES if name in installed},
    }


def summarise(entries, count, rounds):
    """One row for each contender, the fastest first. Speed is a ratio to the best peer's."""
    finished = sorted((entry for entry in entries if not entry.error), key=lambda e: e.seconds)
    best_peer = next((entry for entry in finished if entry.contender in PEER_MODULES), None)
    rows = [
        {
            **asdict(entry),
            "seconds": entry.seconds,
            "speed": best_peer.seconds / entry.seconds if best_peer else None,
            "peak_bytes": statistics.median(entry.peaks_bytes),
            "extrapolated": entry.timed_records < count,
            "run_once": len(entry.runs_seconds) < rounds,
        }
        for entry in finished
    ]
    return {"records": count, "rows": rows + [asdict(entry) for entry in entries if entry.error]}


def workloads_table(workloads):
    header = ["Workload", "Contender", "Median", "Range", "Speed / best peer", "Peak PSS", "Notes"]
    return _table(
        header,
        [
            [f"{name} ({result['records']:,})", row["contender"], *_cells(row)]
            for name, result in workloads.items()
            for row in result["rows"]
        ],
    )


def ratios_table(ratios):
    rows = []
    for ratio in ratios:
        if "error" in ratio:
            rows.append([ratio["name"], "failed", "", ""])
        else:
            times = [f"{ratio['seconds']:.3f} s", f"{ratio['baseline_seconds']:.3f} s"]
            rows.append([ratio["name"], *times, f"{ratio['ratio']:.2f}×"])
    return _table(["Measured / baseline", "Measured", "Baseline", "Ratio of times"], rows)


def cpu_table(processes):
    return _table(
        [
            "Process, on light",
            "Processes",
            "CPU µs a record, start-up included",
            "Records/s a core",
        ],
        [
            [title, str(use["processes"]), f"{use['microseconds']:.2f}", _rate(use["microseconds"])]
            for title, use in processes.items()
        ],
    )


def _rate(microseconds):
    return f"{1e6 / microseconds:,.0f}" if microseconds else ""


def _cells(row):
    if row["error"]:
        return ["", "", "", "", "failed"]
    notes, runs = [], row["runs_seconds"]
    if row["extrapolated"]:
        notes.append(f"extrapolated from {row['timed_records']:,} records")
    if row["run_once"]:
        notes.append("run once")
    return [
        f"{row['seconds']:.2f} s",
        f"{min(runs):.2f}-{max(runs):.2f}" if len(runs) > 1 else "",
        f"{row['speed']:.2f}×" if row["speed"] else "",
        f"{row['peak_bytes'] / 1e6:,.0f} MB",
        "; ".join(notes),
    ]


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
