"""Runs the product and its peers side by side, and prints a Markdown table."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import extras, report
from benchmarks.arena import ONLY_ON, PEER_MODULES, PRODUCT_FLAGS, RUNTIMES, open_arena
from benchmarks.isolation import go_offline
from benchmarks.measure import RunFailed
from benchmarks.peers import exported
from benchmarks.race import race, timed_records
from benchmarks.records import RECORD_COUNTS
from benchmarks.tuning import tune

CONTENDERS = [*PRODUCT_FLAGS, *PEER_MODULES]
CONTACT_THE_OUTSIDE = {"ray", "daft", "pipeline-ray", *RUNTIMES}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=RECORD_COUNTS, default=list(RECORD_COUNTS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
    add("--fraction", type=float, default=1, help="the share of the records to use (default: 1)")
    add("--json", type=Path, metavar="FILE", help="also save the measurements")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--tune", action="store_true", help="instead, search for the peers' best settings")
    instead("--extras", action="store_true", help="instead, time start-up, reruns, latency and CPU")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not 0 < arguments.fraction <= 1:
        parser.error("--fraction must be above 0 and at most 1")
    if arguments.extras:
        arguments.workloads, arguments.contenders = ["light", "balanced"], ["pipeline", "spdl"]
    return arguments


def entered(contenders, workload):
    return [each for each in contenders if ONLY_ON.get(each, workload) == workload]


def tune_peers(arena, counts, contenders):
    for workload, count in counts.items():
        for peer in entered(contenders, workload):
            if peer in PEER_MODULES:
                tune(arena, peer, workload, timed_records(peer, workload, count))


def compare_workloads(arena, counts, contenders, rounds):
    workloads = {
        workload: report.summarise(
            race(arena, workload, count, entered(contenders, workload), rounds), count, rounds
        )
        for workload, count in counts.items()
    }
    print(report.workloads_table(workloads))
    rows = [row for result in workloads.values() for row in result["rows"]]
    return {"workloads": workloads, "failed": any(row["error"] for row in rows)}


def compare_extras(arena, rounds):
    ratios = extras.measure_ratios(arena, rounds)
    print(report.ratios_table(ratios), end="\n\n")
    cpu = extras.measure_cpu_per_record(arena, rounds)
    print(report.cpu_table(cpu))
    return {"ratios": ratios, "cpu": cpu, "failed": any("error" in ratio for ratio in ratios)}


def main():
    arguments = parse_arguments()
    contenders, rounds = arguments.contenders, arguments.rounds
    if "embed" in arguments.workloads and not RUNTIMES.isdisjoint(contenders):
        exported.download()
    go_offline(
        needs_model="embed" in arguments.workloads,
        must_isolate=not CONTACT_THE_OUTSIDE.isdisjoint(contenders),
    )
    counts = {
        workload: max(1, round(RECORD_COUNTS[workload] * arguments.fraction))
        for workload in arguments.workloads
    }
    with open_arena(with_redis="celery" in contenders) as arena:
        if arguments.tune:
            tune_peers(arena, counts, contenders)
            return 0
        if arguments.extras:
            results = compare_extras(arena, rounds)
        else:
            results = compare_workloads(arena, counts, contenders, rounds)
        machine = report.describe_machine(arena)
    print("\n" + ", ".join(f"{name} {value}" for name, value in machine.items()))
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, **results}, indent=2) + "\n")
    return int(results["failed"])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RunFailed as failure:
        sys.exit(str(failure))
