"""`status` for people."""

import time
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pipeline.core import log
from pipeline.core.summary import COUNTS

_WIDE = 76
_LISTED = 8
_COLOURS = {
    "queued": "yellow",
    "running": "cyan",
    "done": "green",
    "failed": "red",
    "cancelled": "dim",
}


def display(read: Callable[[], dict[str, Any]], watch: bool) -> None:
    console = Console(markup=False, highlight=False)
    if watch and console.is_terminal:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.update(_view(read(), console.width), refresh=True)
                time.sleep(0.5)
    console.print(_view(read(), console.width))
    while watch:
        time.sleep(2)
        console.print("", _view(read(), console.width))


def _view(status: dict[str, Any], width: int) -> Group:
    daemon, wide = status["daemon"], width >= _WIDE
    up = f"up (process {daemon['pid']}), running {daemon['job']} into {daemon['collection']}"
    parts: list[Any] = [
        Text.assemble(
            "Daemon: ",
            (log.printable(up), "green") if daemon["running"] else ("not running", "red"),
        ),
        f"Backlog: {log.amount(status['backlog'], 'submission')}"
        + (
            f", the oldest from {log.duration(status['oldest_waiting_seconds'])} ago"
            if status["backlog"]
            else ""
        ),
    ]
    if status["open_failures"]:
        parts.append(f"Open failures: {status['open_failures']:,}")
    if status["waiting_for"]:
        parts.append(Text(log.printable(f"Waiting for {status['waiting_for']}"), "yellow"))
    entries = sorted(status["submissions"] + status["runs"], key=lambda entry: entry["id"])
    running = [entry for entry in entries if entry["state"] == "running"]
    for entry in running[:1]:
        finished = sum(entry[name] for name in COUNTS[1:])
        left = (
            f", about {log.duration(status['seconds_left'])} left" if status["seconds_left"] else ""
        )
        rate = f"{status['records_per_second']:,.0f} a second"
        bar = Table.grid()
        bar.add_row(ProgressBar(max(1, entry["records"]), finished, min(width, _WIDE)))
        parts += ["", f"{finished:,} of {entry['records']:,} records, {rate}{left}", bar]
    if status["stages"]:
        parts += ["", _stages(status, wide)]
    for device in status["devices"]:
        total = device["memory_total_bytes"]
        memory = (
            f", {log.size(total - device['memory_free_bytes'])} of {log.size(total)} used"
            if total
            else ""
        )
        streams = log.amount(device["streams"], "stream")
        parts.append(f"{device['name']}: batches of {device['batch_size']:,}, {streams}{memory}")
    if status["bottleneck"]:
        parts.append(f"Bottleneck{'' if running else ' of the latest run'}: {status['bottleneck']}")
    if entries:
        listed = [each for each in running if each not in entries[-_LISTED:]] + entries[-_LISTED:]
        parts += ["", _history(listed, wide)]
    return Group(*parts)


def _table(*names: str, left: tuple[str, ...]) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for name in names:
        table.add_column(name, justify="left" if name in left else "right", no_wrap=True)
    return table


def _stages(status: dict[str, Any], wide: bool) -> Table:
    shares = ("busy", "starved", "blocked", "queue_fill") if wide else ("busy", "queue_fill")
    table = _table(
        "stage", "workers", *(name.removesuffix("_fill") for name in shares), left=("stage",)
    )
    for stage in status["stages"]:
        style = "bold" if stage["name"] == status["bottleneck"] else None
        table.add_row(
            stage["name"],
            str(stage["workers"]),
            *(f"{stage[name]:.0%}" for name in shares),
            style=style,
        )
    return table


def _history(entries: list[dict[str, Any]], wide: bool) -> Table:
    counts = ("records", "stored", "unchanged", "failed") if wide else ("records", "failed")
    table = _table(
        "id", "state", *counts, *(("age", "input") if wide else ()), left=("state", "input")
    )
    for entry in entries:
        names = " ".join(PurePath(name).name for name in entry["inputs"])
        more = (
            log.duration(time.time() - entry["created"]),
            " ".join(log.printable(names).split())[:24],
        )
        state = Text(entry["state"], _COLOURS[entry["state"]])
        table.add_row(
            str(entry["id"]),
            state,
            *(f"{entry[name]:,}" for name in counts),
            *(more if wide else ()),
        )
    return table
