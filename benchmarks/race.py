"""Alternates the contenders on one workload, and keeps their times and memory."""

import statistics
import sys
from dataclasses import dataclass, field

from benchmarks.arena import PEER_MODULES
from benchmarks.measure import PeakMemory, RunFailed
from benchmarks.tuning import settings_for

RUN_ONCE_RATIO = 1.3  # so far behind the best peer that more runs would not change the order
START_UP_RECORDS = 10
# These would take minutes, so they are timed on this many records and extrapolated.
RECORD_LIMITS = {
    ("loop", "light"): 5_000,
    ("loop", "balanced"): 400,
    ("celery", "light"): 20_000,
}


@dataclass
class Entry:
    contender: str
    settings: dict
    timed_records: int
    runs_seconds: list = field(default_factory=list)
    peaks_bytes: list = field(default_factory=list)
    error: str | None = None

    @property
    def seconds(self):
        return statistics.median(self.runs_seconds)


def timed_records(contender, workload, count):
    return min(count, RECORD_LIMITS.get((contender, workload), count))


def race(arena, workload, count, contenders, rounds, run_once_ratio=RUN_ONCE_RATIO):
    entries = [
        Entry(
            contender,
            settings_for(contender, workload) if contender in PEER_MODULES else {},
            timed_records(contender, workload, count),
        )
        for contender in contenders
    ]
    for entry in entries:
        if workload == "embed" and entry.contender not in PEER_MODULES:
            arena.run(entry.contender, workload, START_UP_RECORDS)  # It exports the model once.
    running = entries
    for round_number in range(rounds):
        # Back and forth, so that a machine that drifts favours nobody.
        for entry in reversed(running) if round_number % 2 else running:
            try:
                _run_once(arena, entry, workload, count)
                outcome = f"{entry.runs_seconds[-1]:.2f} s"
            except RunFailed as failure:
                entry.error = outcome = str(failure)
            print(f"{workload} {round_number + 1} {entry.contender}: {outcome}", file=sys.stderr)
        running = [entry for entry in running if not entry.error]
        if round_number == 0 and running:
            peers = [entry.seconds for entry in running if entry.contender in PEER_MODULES]
            limit = run_once_ratio * min(peers, default=float("inf"))
            running = [e for e in running if e.seconds <= limit or e.contender == "pipeline"]
    return entries


def _run_once(arena, entry, workload, count):
    memory = PeakMemory()
    contender, timed, settings = entry.contender, entry.timed_records, entry.settings
    seconds = arena.run(contender, workload, timed, settings, watcher=memory).seconds
    if timed < count:
        # Start-up is paid once, so only the rest is scaled.
        start_up = arena.run(contender, workload, START_UP_RECORDS, settings).seconds
        seconds += (seconds - start_up) / (timed - START_UP_RECORDS) * (count - timed)
    entry.runs_seconds.append(seconds)
    entry.peaks_bytes.append(memory.peak_bytes)
