"""The figures of a run, while it goes and when it ends."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.core.summary import COUNTS, Summary
from pipeline.host.limits import idle_seconds
from pipeline.policy.verdict import Shares, bottleneck, verdict
from pipeline.scheduler.stage import Meter, Stage
from pipeline.scheduler.supervisor import Supervisor

_RECENT_SAMPLES = 20


class Report:
    def __init__(self, supervisor: Supervisor, summary: Summary) -> None:
        self._supervisor, self._summary = supervisor, summary
        self.started = time.monotonic()
        supervisor.meter()
        supervisor.load_seconds = 0.0
        self._at_start, self._idle_at_start = self._meters(), idle_seconds()
        self._recent: deque[tuple[float, int, dict[str, Meter]]] = deque(maxlen=_RECENT_SAMPLES)
        self.seconds_left: float | None = None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Time that the supervisor itself spends on the input."""
        started = time.monotonic()
        yield
        self._supervisor.stages["input"].meter.busy += time.monotonic() - started

    def start_rate(self) -> None:
        self._recent.clear()

    def live(self) -> dict[str, Any]:
        summary, now = self._summary, time.monotonic()
        then, finished, meters = self._recent[0] if self._recent else (now, 0, self._at_start)
        self._recent.append((now, summary.finished, self._meters()))
        rate = (summary.finished - finished) / (now - then) if now > then else 0.0
        self.seconds_left = (summary.records - summary.finished) / rate if rate else None
        shares = self._shares(meters)
        return {
            "counts": {name: getattr(summary, name) for name in COUNTS},
            "records_per_second": round(rate, 1),
            "seconds_left": self.seconds_left and round(self.seconds_left),
            "bottleneck": bottleneck(shares).name,
            **figures(self._supervisor, shares),
        }

    def conclude(self) -> None:
        supervisor, summary = self._supervisor, self._summary
        supervisor.meter()
        shares = self._shares(self._at_start)
        summary.seconds = time.monotonic() - self.started
        summary.stages = [_rounded(each) for each in shares]
        summary.bottleneck = bottleneck(shares).name
        idle = (idle_seconds() - self._idle_at_start) / max(summary.seconds, 1e-9)
        if not supervisor.pool.elastic:  # The workers are on other hosts, of which we know less.
            idle = supervisor.cores
        summary.verdict = verdict(
            shares, supervisor.cores, idle, supervisor.on_gpu, supervisor.info.custom_write
        )
        if supervisor.load_seconds > max(1.0, 0.2 * summary.seconds):
            summary.verdict += (
                f" Loading the model took {supervisor.load_seconds:.1f} s of the run."
            )

    def _meters(self) -> dict[str, Meter]:
        return {name: replace(stage.meter) for name, stage in self._supervisor.stages.items()}

    def _shares(self, since: dict[str, Meter]) -> list[Shares]:
        stages = self._supervisor.stages.values()
        loading = self._supervisor.load_seconds if since is self._at_start else 0.0
        return [_shares(stage, stage.meter.since(since[stage.name]), loading) for stage in stages]


def figures(supervisor: Supervisor, shares: list[Shares] | None = None) -> dict[str, Any]:
    """Each stage and device as `status` shows them. Without shares, they are idle."""
    stages = []
    for number, stage in enumerate(supervisor.stages.values()):
        own = shares[number] if shares else Shares(stage.name, stage.slots, 0.0, 1.0, 0.0)
        fill = min(1.0, supervisor.flow.queue_fill(stage))
        stages.append(
            {**_rounded(own), "processes": len(stage.workers), "queue_fill": round(fill, 2)}
        )
    consumers = supervisor.stages["infer"].workers if "infer" in supervisor.stages else []
    devices = [
        {
            "name": consumer.device.label,
            "batch_size": round(consumer.appetite.batch_size),
            "streams": consumer.appetite.streams,
            "memory_total_bytes": consumer.device.total_bytes,
            "memory_free_bytes": consumer.appetite.free_bytes,
        }
        for consumer in consumers
        if consumer.device
    ]
    return {"stages": stages, "devices": devices, "waiting_for": supervisor.waits.reason}


def _shares(stage: Stage, period: Meter, loading: float) -> Shares:
    # While the model loads, the other stages run into full queues, which says nothing of them.
    elapsed = max(period.elapsed - loading, period.busy, 1e-9)
    busy = period.busy / elapsed
    blocked = min(1 - busy, max(0.0, period.blocked - loading) / elapsed)
    return Shares(
        stage.name, stage.slots, busy, 1 - busy - blocked, blocked, period.cpu_seconds / elapsed
    )


def _rounded(shares: Shares) -> dict[str, Any]:
    values = msgspec.structs.asdict(shares)
    return {
        name: round(value, 3) if isinstance(value, float) else value
        for name, value in values.items()
    }
