"""The figures of a run, while it goes and when it ends."""

import time
from collections import deque

import msgspec

from pipeline.core.summary import COUNTS, Summary
from pipeline.host.vitals import idle_seconds
from pipeline.policy.verdict import Shares, bottleneck, greediest, verdict
from pipeline.protocol.stages import Stage
from pipeline.runs.session import Session
from pipeline.runs.sources.base import RecordSource
from pipeline.scheduler.figures import Figures

_RECENT_SAMPLES = 20


class Report:
    def __init__(self, session: Session, summary: Summary, source: RecordSource) -> None:
        self._session, self._summary, self._source = session, summary, source
        self.started = time.monotonic()
        self._at_start, self._idle_at_start = session.scheduler.figures(), idle_seconds()
        self._recent: deque[tuple[float, int, Figures]] = deque(maxlen=_RECENT_SAMPLES)
        self.seconds_left: float | None = None

    def start_rate(self) -> None:
        self._recent.clear()

    def live(self) -> dict[str, object]:
        summary, now, figures = self._summary, time.monotonic(), self._session.scheduler.figures()
        then, finished, before = self._recent[0] if self._recent else (now, 0, self._at_start)
        self._recent.append((now, summary.finished, figures))
        rate = (summary.finished - finished) / (now - then) if now > then else 0.0
        counted = rate and self._source.is_counted
        self.seconds_left = (summary.records - summary.finished) / rate if counted else None
        shares = _shares(figures, before)
        return {
            "counts": {name: getattr(summary, name) for name in COUNTS},
            "records_per_second": round(rate, 1),
            "seconds_left": self.seconds_left and round(self.seconds_left),
            "bottleneck": bottleneck(shares).name,
            **shown(figures, shares),
        }

    def conclude(self) -> None:
        session, summary, figures = self._session, self._summary, self._session.scheduler.figures()
        shares = _shares(figures, self._at_start, self._source.reading_seconds)
        summary.seconds = time.monotonic() - self.started
        summary.stages = [_rounded(each) for each in shares]
        cores = session.scheduler.resources.cores.value
        idle = (idle_seconds() - self._idle_at_start) / max(summary.seconds, 1e-9)
        if not session.is_local:  # The workers are on other hosts, of which we know less.
            idle = cores
        summary.bottleneck = (greediest(shares, cores, idle) or bottleneck(shares)).name.value
        on_gpu = any(device.uuid for device in session.scheduler.devices)
        info, batch_sizes = session.info, [credit.batch_size for _, credit in figures.consumers]
        unbatched = info.writes_raw and max(batch_sizes, default=0) <= 1
        summary.verdict = verdict(shares, cores, idle, on_gpu, info.custom_write, unbatched)
        loading = figures.load_seconds - self._at_start.load_seconds
        if loading > max(1.0, 0.2 * summary.seconds):
            summary.verdict += f" Loading the model took {loading:.1f} s of the run."
        if summary.stored and figures.advice:
            summary.verdict += f" {figures.advice}"


def shown(figures: Figures, shares: list[Shares] | None = None) -> dict[str, object]:
    """Each stage and device as `status` shows them. Without shares, they are idle."""
    shares = shares or [Shares(each.stage, each.slots, 0.0, 1.0, 0.0) for each in figures.stages]
    stages = [
        {
            **_rounded(own),
            "processes": each.processes,
            "queue_fill": round(min(1, each.queue_fill), 2),
        }
        for each, own in zip(figures.stages, shares, strict=True)
    ]
    devices = [
        {
            "name": device.label,
            "batch_size": round(credit.batch_size),
            "streams": credit.streams,
            "memory_total_bytes": device.total_bytes,
            "memory_free_bytes": credit.free_bytes,
        }
        for device, credit in figures.consumers
    ]
    return {"stages": stages, "devices": devices, "waiting_for": figures.waiting_for}


def _shares(now: Figures, before: Figures, reading_seconds: float = 0.0) -> list[Shares]:
    # While the model loads, the other stages run into full queues, which says nothing of them.
    loading, shares = now.load_seconds - before.load_seconds, []
    for stage, earlier in zip(now.stages, before.stages, strict=True):
        period = stage.meter.since(earlier.meter)
        period.busy += reading_seconds * (stage.stage is Stage.INPUT)
        elapsed = max(period.elapsed - loading, period.busy, 1e-9)
        busy = period.busy / elapsed
        blocked = min(1 - busy, max(0.0, period.blocked - loading) / elapsed)
        cores = period.cpu_seconds / elapsed
        shares.append(Shares(stage.stage, stage.slots, busy, 1 - busy - blocked, blocked, cores))
    return shares


def _rounded(shares: Shares) -> dict[str, object]:
    values = msgspec.to_builtins(shares)
    return {name: round(each, 3) if type(each) is float else each for name, each in values.items()}
