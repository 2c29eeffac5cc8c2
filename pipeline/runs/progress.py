"""A progress bar on a terminal, and a plain line now and then elsewhere."""

import sys
import time
from typing import Any, Self

from pipeline.core import log
from pipeline.runs.run import Run

_FRAME_SECONDS = 0.25
_LINE_SECONDS = 10.0


class Progress:
    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._interval = _FRAME_SECONDS if self._on_terminal else _LINE_SECONDS
        self._shown_at = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, run: Run) -> None:
        now = time.monotonic()
        if now - self._shown_at < self._interval:
            return
        self._shown_at, summary = now, run.summary
        text = (
            f"{summary.finished:,} of {summary.records:,} records"
            if run.source.is_counted
            else "Reading the input"
        )
        if summary.failed:
            text += f", {summary.failed:,} failed"
        if run.report.seconds_left:
            text += f", about {log.duration(run.report.seconds_left)} left"
        if not self._on_terminal:
            log.say(text)
            return
        self._bar = self._bar or _start_bar()
        total = summary.records if run.source.is_counted else None
        self._bar.update(0, description=text, total=total, completed=summary.finished, refresh=True)


def _start_bar() -> Any:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}"),
    )
    bar = progress.Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
    )
    bar.add_task("", total=None)
    bar.start()
    return bar
