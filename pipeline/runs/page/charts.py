"""A run's history as the outlines of charts. Each is 100 wide and 100 high, and is stretched."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from pipeline.runs.history import History, Sample

_MOST_BARS = 32  # Records finish in bulk, so shorter periods would show the writes, not the rate.
_THINNEST = 1.5  # So that one failure in a million shows.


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
    bars = [samples[0], *samples[merged:-merged:merged], samples[-1]]
    finished = _rates(bars, (each.finished for each in bars))
    top = _round_above(max(finished))
    busy = {
        stage: _rates(bars, (each.busy_seconds[stage] for each in bars))
        for stage in samples[0].busy_seconds
    }
    totals = history.total_bytes
    used = {name: [each.used_bytes.get(name, 0) for each in samples] for name in totals}
    return Charts(
        samples[-1].seconds,
        top,
        _outline(bars, finished, top),
        _outline(bars, _rates(bars, (each.failed for each in bars)), top),
        {stage: _outline(bars, shares, 1) for stage, shares in busy.items()},
        {name: _outline(samples, each[1:], totals[name]) for name, each in used.items()},
        {name: max(each) for name, each in used.items()},
    )


def _rates(samples: list[Sample], totals: Iterable[float]) -> list[float]:
    steps = zip(pairwise(totals), pairwise(samples), strict=True)
    return [(b - a) / max(to.seconds - at.seconds, 1e-9) for (a, b), (at, to) in steps]


def _outline(samples: list[Sample], values: Iterable[float], top: float) -> str:
    """An SVG path, with a step for each period between two samples."""
    start, *ends = (100 * each.seconds / max(samples[-1].seconds, 1e-9) for each in samples)
    heights = (min(100, max(_THINNEST, 100 * each / top)) if each > 0 else 0 for each in values)
    steps = (f"V{100 - up:.1f}H{end:.2f}" for up, end in zip(heights, ends, strict=True))
    return f"M{start:.2f} 100{''.join(steps)}V100Z"


def _round_above(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value)) if value > 0 else 1
    return next(step * power for step in (1, 2, 3, 4, 6, 8, 10) if step * power >= value)
