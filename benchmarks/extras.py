"""What throughput does not show: start-up, reruns, latency and each process's CPU time."""

import json
import statistics
import sys
import time
from collections import defaultdict

from benchmarks import servers
from benchmarks.arena import DATABASE, PRODUCT_COMMAND, job_flags
from benchmarks.measure import CpuTimes, Measurement, RunFailed, measure
from benchmarks.records import RECORD_COUNTS
from benchmarks.tuning import settings_for

FEW_RECORDS = 10
ROUND_TRIP_SECONDS = 0.020
SHORT_COMMAND_REPEATS = 3  # a fraction of a second needs more runs for a steady median


def measure_ratios(arena, rounds):
    light, balanced = RECORD_COUNTS["light"], RECORD_COUNTS["balanced"]

    def import_typer():
        return measure([sys.executable, "-c", "import typer"])

    def show_help():
        return measure([*PRODUCT_COMMAND, "--help"])

    def submit():
        arena.clear()
        path = arena.input_file("light", FEW_RECORDS)
        flags = [*job_flags("light"), "--state-dir", arena.state_dir]
        return measure([*PRODUCT_COMMAND, "submit", path, *flags])

    def rerun():
        measurement = arena.run("pipeline", "light", light, clear=False)
        if json.loads(measurement.output)["unchanged"] != light:
            raise RunFailed(f"the rerun did not skip every record: {measurement.output}")
        return measurement

    def spdl_over_its_own():
        arena.run("spdl", "light", light, settings_for("spdl", "light"))
        return arena.run("spdl", "light", light, settings_for("spdl", "light"), clear=False)

    def forced():
        arena.run("pipeline", "light", light)
        return arena.run("pipeline", "light", light, clear=False, flags=["--force"])

    def rerun_with(parts):
        arena.clear()
        command = [*PRODUCT_COMMAND, "run", arena.input_file("light", light), *job_flags("parts")]
        command += ["--uri", servers.mongo_uri(arena.mongo_port), "--database", DATABASE]
        command += ["--state-dir", arena.state_dir, "--option", f"parts={parts}", "--json"]
        measure(command)
        if json.loads((measurement := measure(command)).output)["unchanged"] != light:
            raise RunFailed(f"the rerun did not skip every record: {measurement.output}")
        return measurement

    def until_first_call(lines):
        arena.clear()
        command = [*PRODUCT_COMMAND, "run", arena.input_file("light", lines), *job_flags("first")]
        command += ["--uri", servers.mongo_uri(arena.mongo_port), "--database", DATABASE]
        started = time.perf_counter()
        with servers.running([*command, "--state-dir", arena.state_dir], "infer was called"):
            return Measurement(time.perf_counter() - started, "")

    def through_proxy(round_trip_seconds):
        with servers.delay_proxy(arena.mongo_port, round_trip_seconds) as port:
            return arena.run("pipeline", "balanced", balanced, port=port)

    many = rounds * SHORT_COMMAND_REPEATS
    return [
        _ratio("--help / import typer", show_help, import_typer, many),
        _ratio("submit / import typer", submit, import_typer, many),
        _ratio(
            f"{FEW_RECORDS} records / SPDL",
            lambda: arena.run("pipeline", "light", FEW_RECORDS),
            lambda: arena.run("spdl", "light", FEW_RECORDS, settings_for("spdl", "light")),
            many,
        ),
        _ratio(
            "unchanged rerun of light / first run",
            rerun,
            lambda: arena.run("pipeline", "light", light),
            rounds,
        ),
        _ratio("light with --force / SPDL over its own results", forced, spdl_over_its_own, rounds),
        _ratio(
            "unchanged rerun with 3 parts a record / with none",
            lambda: rerun_with(3),
            lambda: rerun_with(0),
            rounds,
        ),
        _ratio(
            "first call of infer with 2,000,000 lines / with 2,000",
            lambda: until_first_call(2_000_000),
            lambda: until_first_call(2_000),
            rounds,
        ),
        _ratio(
            "balanced with 20 ms of latency / with none",
            lambda: through_proxy(ROUND_TRIP_SECONDS),
            lambda: through_proxy(0),
            rounds,
        ),
    ]


def measure_cpu_per_record(arena, rounds):
    """For each title, the CPU time of all its processes together, over the records of light."""
    count = RECORD_COUNTS["light"]
    runs_by_title = defaultdict(list)
    for _ in range(rounds):
        watcher = CpuTimes()
        arena.run("pipeline", "light", count, watcher=watcher)
        seconds_by_title = defaultdict(list)
        for title, seconds in watcher.by_process.values():
            known = title == "supervisor" or title.startswith("pipeline: ")
            seconds_by_title[title if known else "other"].append(seconds)
        for title, seconds in seconds_by_title.items():
            runs_by_title[title].append(seconds)
    return {
        title: {
            "processes": max(map(len, runs)),
            "microseconds": statistics.median(map(sum, runs)) / count * 1e6,
        }
        for title, runs in runs_by_title.items()
    }


def _ratio(name, measured, baseline, rounds):
    print(name, file=sys.stderr)
    try:
        # The baseline goes first: the rerun needs what it stored.
        pairs = [(baseline().seconds, measured().seconds) for _ in range(rounds)]
    except RunFailed as failure:
        print(failure, file=sys.stderr)
        return {"name": name, "error": str(failure)}
    baseline_seconds, seconds = map(statistics.median, zip(*pairs, strict=True))
    return {
        "name": name,
        "seconds": seconds,
        "baseline_seconds": baseline_seconds,
        "ratio": seconds / baseline_seconds,
    }
