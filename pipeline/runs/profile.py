"""Adds the hottest lines of the bottleneck to a run's summary."""

import os

from pipeline.core.summary import Summary
from pipeline.scheduler.figures import Figures

_MOST_LINES = 5
_LEAST_SHARE = 0.01
_CODE_CHARACTERS = 80


def add_hot_lines(summary: Summary, figures: Figures) -> None:
    [sampled] = (each.sampled for each in figures.stages if each.stage == summary.bottleneck)
    ranked = sorted(sampled.lines.items(), key=lambda each: -each[1])[:_MOST_LINES]
    shares = [(line, seconds / sampled.seconds) for line, seconds in ranked]
    hottest = [(line, share) for line, share in shares if share >= _LEAST_SHARE]
    summary.hot_lines = [
        {"file": line.file, "line": line.number, "function": line.function, "share": round(part, 3)}
        for line, part in hottest
    ]
    if not hottest:
        summary.verdict += f"\nNo line of the job took a noticeable part of {summary.bottleneck}."
        return
    summary.verdict += f"\nThe hottest lines of {summary.bottleneck}:"
    for line, share in hottest:
        place = f"{os.path.basename(line.file)}:{line.number} in {line.function}"
        summary.verdict += f"\n{share:>5.0%}  {place}  {line.code.strip()[:_CODE_CHARACTERS]}"
