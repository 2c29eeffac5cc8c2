"""For `run --profile`: picks and words the job's lines that took most of a stage's time."""

import os
from typing import NamedTuple

from pipeline.core.summary import Summary
from pipeline.protocol.messages import Line, Sampled

_MOST_LINES = 5
_LEAST_SHARE = 0.01
_MOST_CHARACTERS = 240


class HotLine(NamedTuple):
    line: Line
    share: float  # The part of the stage's time on records that went to this line.


def hottest(sampled: Sampled) -> list[HotLine]:
    lines = [HotLine(line, seconds / sampled.seconds) for line, seconds in sampled.lines.items()]
    lines.sort(key=lambda each: each.share, reverse=True)
    return [each for each in lines[:_MOST_LINES] if each.share >= _LEAST_SHARE]


def add_hot_lines(summary: Summary, hot_lines: list[HotLine]) -> None:
    """Put the lines into the summary's JSON, and under its verdict."""
    summary.hot_lines = [
        {"file": line.file, "line": line.number, "function": line.function, "share": round(part, 3)}
        for line, part in hot_lines
    ]
    if not hot_lines:
        summary.verdict += "\nThe profile found no slow line in the job."
        return
    summary.verdict += f"\nThe hottest lines of {summary.bottleneck}:"
    for line, share in hot_lines:
        place = f"{os.path.basename(line.file)}:{line.number} in {line.function}"
        code = line.code.strip()
        if len(code) > _MOST_CHARACTERS:
            code = f"{code[:_MOST_CHARACTERS]}..."
        summary.verdict += f"\n{share:>5.0%}  {place}  {code}"
