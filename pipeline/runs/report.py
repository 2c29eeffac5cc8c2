"""A run's figures: the recent ones that `status` shows, and the totals with their verdict."""

import time
from collections import deque
from typing import NamedTuple

import msgspec

from pipeline.core.summary import COUNTS, Summary
from pipeline.host.gpus import REMOTE
from pipeline.host.vitals import idle_seconds
from pipeline.policy.verdict import Shares, bottleneck, greediest, too_little_work, verdict
from pipeline.protocol.stages import Stage
from pipeline.runs.profile import HotLine, add_hot_lines, hottest
from pipeline.runs.session import Session
from pipeline.scheduler.figures import Figures

_RECENT_READINGS = 20
_DOMINANT_SHARE = 0.5  # The verdict's advice is about a line that takes this much of its stage.


class _Reading(NamedTuple):
    at: float
    finished: int
    figures: Figures


class Report:
    """Measures the stages from the moment at which it is made."""

    def __init__(self, session: Session, is_profiled: bool = False) -> None:
        self._session, self._is_profiled = session, is_profiled
        self.started = time.monotonic()
        self._at_start, self._idle_at_start = session.scheduler.figures(), idle_seconds()
        self._recent: deque[_Reading] = deque(maxlen=_RECENT_READINGS)
        self.seconds_left: float | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def restart_rate(self) -> None:
        self._recent.clear()

    def live(self, summary: Summary, is_counted: bool) -> dict[str, object]:
        """The recent figures. `is_counted` says that `summary.records` is the whole input."""
        now, figures = time.monotonic(), self._session.scheduler.figures()
        oldest = self._recent[0] if self._recent else _Reading(now, 0, self._at_start)
        self._recent.append(_Reading(now, summary.finished, figures))
        rate = (summary.finished - oldest.finished) / (now - oldest.at) if now > oldest.at else 0.0
        left = summary.records - summary.finished
        self.seconds_left = left / rate if rate and is_counted else None
        shares = _shares(figures, oldest.figures)
        return {
            "counts": {name: getattr(summary, name) for name in COUNTS},
            "records_per_second": round(rate, 1),
            "seconds_left": self.seconds_left and round(self.seconds_left),
            "bottleneck": bottleneck(shares).name,
            **shown(figures, shares),
        }

    def sum_up(self, summary: Summary, reading_seconds: float = 0.0) -> None:
        """Set the summary's time, stages and verdict, for all the time since the start.

        `reading_seconds` were spent on reading the input in this process, where no meter runs.
        """
        session, figures = self._session, self._session.scheduler.figures()
        shares = _shares(figures, self._at_start, reading_seconds)
        summary.seconds = self.seconds
        summary.stages = msgspec.to_builtins(shares)
        cores = session.scheduler.resources.cores.value
        if session.is_local:
            idle_cores = (idle_seconds() - self._idle_at_start) / max(summary.seconds, 1e-9)
        else:  # The workers are on other hosts, whose load we cannot see.
            idle_cores = cores
        slow = greediest(shares, cores, idle_cores) or bottleneck(shares)
        summary.bottleneck = slow.name.value
        hot_lines = _hot_lines(summary, figures, slow.name)
        dominant = [each.line for each in hot_lines if each.share > _DOMINANT_SHARE]
        largest_batch = max((credit.batch_size for _, credit in figures.consumers), default=0)
        loading = figures.load_seconds - self._at_start.load_seconds
        summary.verdict = too_little_work(summary, shares, summary.seconds - loading) or verdict(
            shares,
            cores,
            idle_cores,
            on_gpu=any(device.uuid for device in session.scheduler.devices),
            custom_write=session.info.custom_write,
            unbatched=session.info.writes_raw and largest_batch <= 1,
            hot_line=dominant[0] if dominant else None,
            remote=figures.remote,
        )
        if session.info.built_in and session.info.built_in.url:
            summary.add_tokens({})  # They are shown even if there are none.
        if summary.stored and loading > max(1.0, 0.2 * summary.seconds):
            summary.verdict += f" Loading the model took {loading:.1f} s of the run."
        if summary.stored and figures.advice:
            summary.verdict += f" {figures.advice}"
        if self._is_profiled:
            add_hot_lines(summary, hot_lines)


def shown(figures: Figures, shares: list[Shares] | None = None) -> dict[str, object]:
    """Each stage and device as `status` shows it. Without `shares`, the stages show as idle."""
    if shares is None:
        shares = [
            Shares(each.stage, each.slots, busy=0.0, starved=1.0, blocked=0.0)
            for each in figures.stages
        ]
    stages = [
        {
            **msgspec.to_builtins(own),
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
        if device != REMOTE
    ]
    remote = msgspec.to_builtins(figures.remote)
    return {
        "stages": stages,
        "devices": devices,
        "remote": remote,
        "waiting_for": figures.waiting_for,
    }


def _hot_lines(summary: Summary, figures: Figures, stage: Stage) -> list[HotLine]:
    # The only job code that the input stage runs is `setup_db`, which handles no records.
    if stage is Stage.INPUT or not (summary.stored or summary.dropped):
        return []
    return hottest(next(each.sampled for each in figures.stages if each.stage is stage))


def _shares(now: Figures, before: Figures, reading_seconds: float = 0.0) -> list[Shares]:
    """The shares are rounded here, so that a verdict and a table show the same percentages."""
    # While the model loads, the other stages run into full queues, so that time is left out.
    loading = now.load_seconds - before.load_seconds
    shares = []
    for stage, earlier in zip(now.stages, before.stages, strict=True):
        period = stage.meter.since(earlier.meter)
        if stage.stage is Stage.INPUT:
            period.busy += reading_seconds
        elapsed = max(period.elapsed - loading, period.busy, 1e-9)
        busy = period.busy / elapsed
        blocked = min(1 - busy, max(0.0, period.blocked - loading) / elapsed)
        exact = busy, 1 - busy - blocked, blocked, period.cpu_seconds / elapsed
        shares.append(Shares(stage.stage, stage.slots, *(round(each, 3) for each in exact)))
    return shares
