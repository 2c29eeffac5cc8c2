"""Turns a run's history into SVG paths, each 100 wide and 100 high, which the page stretches."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from pipeline.runs.history import History

_MOST_BARS = 32  # Records finish in bulk, so shorter periods would show the writes, not the rate.
_THINNEST = 1.5  # No bar is lower than this, so that one failure in a million shows.


class Charts(NamedTuple):
    seconds: float
    top_rate: float
    finished: str
    failed: str
    busy: dict[str, str]  # By stage.
    memory: dict[str, str]  # By GPU.
    peak_bytes: dict[str, int]


def charts_of(history: History) -> Charts | None:
    samples = history.samples
    if len(samples) < 2:
        return None

    merged = math.ceil(len(samples) / _MOST_BARS)
    last = len(samples) - 1
    edges = [0, *range(merged, last + 1 - merged, merged), last]
    times = [each.seconds for each in samples]
    bar_times = [times[at] for at in edges]

    def rates(totals: Sequence[float]) -> list[float]:
        """How fast a running total grew during each bar."""
        return [
            (totals[b] - totals[a]) / max(times[b] - times[a], 1e-9) for a, b in pairwise(edges)
        ]

    finished = rates([each.finished for each in samples])
    failed = rates([each.failed for each in samples])
    top_rate = _round_above(max(finished))
    busy = {}
    for stage in samples[0].busy_seconds:
        totals = _spread_back([each.busy_seconds[stage] for each in samples], times)
        busy[stage] = _outline(bar_times, rates(totals), top=1)
    memory, peak_bytes = {}, {}
    for gpu, total_bytes in history.total_bytes.items():
        used = [each.used_bytes.get(gpu, 0) for each in samples]
        memory[gpu], peak_bytes[gpu] = _outline(times, used[1:], total_bytes), max(used)
    return Charts(
        seconds=times[-1],
        top_rate=top_rate,
        finished=_outline(bar_times, finished, top_rate),
        failed=_outline(bar_times, failed, top_rate),
        busy=busy,
        memory=memory,
        peak_bytes=peak_bytes,
    )


def _spread_back(busy_seconds: list[float], times: list[float]) -> list[float]:
    """Move busy time that was reported late back to the periods in which it was spent.

    A stage cannot be busy for longer than a period lasts, so the excess must be from before.
    """
    totals = list(busy_seconds)
    for at in reversed(range(1, len(totals))):
        period = times[at] - times[at - 1]
        totals[at - 1] = max(totals[at - 1], totals[at] - period)
    return totals


def _outline(times: list[float], values: Sequence[float], top: float) -> str:
    """An SVG path, with a step for each period between two of the times."""
    start, *ends = (100 * each / max(times[-1], 1e-9) for each in times)
    path = f"M{start:.2f} 100"
    for value, end in zip(values, ends, strict=True):
        height = min(100, max(_THINNEST, 100 * value / top)) if value > 0 else 0
        path += f"V{100 - height:.1f}H{end:.2f}"
    return f"{path}V100Z"


def _round_above(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value)) if value > 0 else 1
    return next(step * power for step in (1, 2, 3, 4, 6, 8, 10) if step * power >= value)
