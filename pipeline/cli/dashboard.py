"""Shows `status` as text and tables."""

import time
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pipeline.core import log
from pipeline.core.summary import COUNTS

_WIDE = 76  # The table of runs has all its columns on a screen of this width.
_WIDE_FOR_STAGES = 50
_LISTED = 8
_COLOURS = {
    "queued": "yellow",
    "running": "cyan",
    "done": "green",
    "failed": "red",
    "cancelled": "dim",
}


def display(read: Callable[[], dict[str, Any]], watch: bool) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if watch and console.is_terminal:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.update(_fitted(read(), console), refresh=True)
                time.sleep(0.5)
    console.print(view(read(), console.width))
    while watch:
        time.sleep(2)
        console.print("", view(read(), console.width))


def _fitted(status: dict[str, Any], console: Console) -> Group:
    """Fit the view to the screen's height, by leaving out the oldest runs and then blank lines."""
    for listed in range(_LISTED, 0, -1):
        shown = view(status, console.width, listed)
        if len(console.render_lines(shown)) <= console.height:
            return shown
    return Group(*(part for part in shown.renderables if part != ""))


def view(status: dict[str, Any], width: int, listed: int = _LISTED) -> Group:
    entries = sorted(status["submissions"] + status["runs"], key=lambda entry: entry["id"])
    running = [entry for entry in entries if entry["state"] == "running"]
    parts: list[Any] = [*_headlines(status, bool(running))]
    if running:
        parts += ["", *_progress(status, running[0], width)]
    if status["stages"]:
        parts += ["", _stages(status, width >= _WIDE_FOR_STAGES, bool(running))]
    parts += map(_device, status["devices"])
    if remote := status.get("remote"):
        parts.append(_remote(remote))
    if status["bottleneck"]:
        label = "Bottleneck" if running else "Busiest stage of the latest run"
        parts.append(f"{label}: {status['bottleneck']}")
    if entries:
        others = [entry for entry in entries if entry["state"] != "running"]
        shown = running + others[max(0, len(entries) - listed) :]
        parts += ["", _history(sorted(shown, key=lambda entry: entry["id"]), width)]
        if failed := [each for each in shown if each["state"] == "failed" and each["error"]]:
            last = failed[-1]
            parts.append(_line(f"{last['id']} failed: {last['error'].splitlines()[0]}", "red"))
    return Group(*parts)


def _line(text: str, style: str = "") -> Text:
    safe = log.printable(text).encode(errors="backslashreplace").decode()
    return Text(" ".join(safe.split()), style)


def _calls(calls: dict[str, Any]) -> str:
    text = f"Calls: {calls['answered']:,} answered, {calls['refused']:,} refused"
    if calls["median_seconds"] is None:
        return text
    median, p99 = (1000 * calls[name] for name in ("median_seconds", "p99_seconds"))
    return f"{text}, {calls['per_second']:,.1f}/s, median {median:,.1f} ms, p99 {p99:,.1f} ms"


def _headlines(status: dict[str, Any], running: bool) -> Iterator[Text]:
    daemon, submissions = status["daemon"], status["submissions"]
    if daemon["running"]:
        up = f"up (process {daemon['pid']}), {daemon['job']} into {daemon['collection']}"
        yield Text("Daemon: ") + _line(up, "green")
        if daemon["activity"] and not running and not status["waiting_for"]:
            yield _line(f"Now: {daemon['activity']}")
        if daemon["reload_error"]:
            yield _line(f"The last reload failed: {daemon['reload_error'].splitlines()[0]}", "red")
        if sync := status.get("sync"):
            behind = log.duration(sync["lag_seconds"])
            yield _line(f"Sync: {sync['source']}, by {sync['mode']}, {behind} behind")
        if (calls := status.get("calls")) and calls["answered"] + calls["refused"]:
            yield _line(_calls(calls))
        if unserved := [each["id"] for each in submissions if each["unserved"]]:
            yield _line(f"Submission {unserved[0]} is for a job that no daemon runs.", "yellow")
    else:
        yield Text("Daemon: ") + _line("not running", "red")
    if status["waiting_for"]:
        yield _line(f"Waiting for {status['waiting_for']}", "yellow")
    if status["backlog"]:
        age = log.duration(status["oldest_waiting_seconds"])
        yield _line(f"Backlog: {log.amount(status['backlog'], 'submission')}, oldest {age}")
    else:
        yield _line("Backlog: none")
    if status["last_success_seconds"] is not None:
        yield _line(f"Last success: {log.duration(status['last_success_seconds'])} ago")
    if status["open_failures"]:
        yield _line(f"Open failures: {log.amount(status['open_failures'], 'record')}", "red")


def _progress(status: dict[str, Any], entry: dict[str, Any], width: int) -> Iterator[Any]:
    if not entry["records"]:
        yield "Reading the input"
        return
    finished = sum(entry[name] for name in COUNTS[1:])
    left = f", {log.duration(status['seconds_left'])} left" if status["seconds_left"] else ""
    rate = f"{status['records_per_second']:,.0f}/s"
    yield f"{finished:,} of {entry['records']:,} records, {rate}{left}"
    bar = Table.grid()
    bar.add_row(ProgressBar(entry["records"], finished, min(width, _WIDE)))
    yield bar


def _device(device: dict[str, Any]) -> Text:
    """A consumer has no figures before its first batch."""
    facts, total = ["no batch yet"], device["memory_total_bytes"]
    if device["batch_size"]:
        facts = [f"batches of {device['batch_size']:,}", log.amount(device["streams"], "stream")]
        if total:
            used = total - device["memory_free_bytes"]
            facts.append(f"{log.size(used)} of {log.size(total)} used")
    return _line(f"{device['name']}: {', '.join(facts)}")


def _remote(remote: dict[str, Any]) -> str:
    return (
        f"Remote model: {remote['in_flight']:,} of {log.amount(remote['calls_at_once'], 'call')} "
        f"in flight, {remote['refused']:,} refused"
    )


def _table(*names: str, left: tuple[str, ...]) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for name in names:
        table.add_column(name, justify="left" if name in left else "right", no_wrap=True)
    return table


def _stages(status: dict[str, Any], wide: bool, running: bool) -> Table:
    shares = ("busy", "starved", "blocked", "queue_fill") if wide else ("busy", "queue_fill")
    table = _table(
        "stage", "workers", *(name.removesuffix("_fill") for name in shares), left=("stage",)
    )
    for stage in status["stages"]:
        table.add_row(
            stage["name"],
            str(stage["workers"]),
            *(f"{stage[name]:.0%}" for name in shares),
            style="bold" if running and stage["name"] == status["bottleneck"] else None,
        )
    return table


def _history(entries: list[dict[str, Any]], width: int) -> Table:
    wide = width >= _WIDE
    counts = ("records", "stored", "unchanged", "failed") if wide else ("records", "failed")
    names = ["id", "state", *counts, "age"] if wide else ["id", "state", *counts]
    rows = []
    for entry in entries:
        row = [Text(str(entry["id"])), Text(entry["state"], _COLOURS[entry["state"]])]
        has_counts = entry["records"] or entry["finished"]
        row += [Text(f"{entry[name]:,}" if has_counts else "-") for name in counts]
        if wide:
            row.append(Text(log.duration(time.time() - entry["created"])))
        rows.append(row)
    # The input's name gets what is left, so that no figure is ever cut short for it.
    room = width - sum(2 + max(map(len, column)) for column in zip(names, *rows, strict=True))
    if wide and room >= len("input"):
        names.append("input")
        for row, entry in zip(rows, entries, strict=True):
            row.append(_line(" ".join(PurePath(name).name for name in entry["inputs"])))
            row[-1].truncate(room, overflow="ellipsis")
    table = _table(*names, left=("state", "input"))
    for row in rows:
        table.add_row(*row)
    return table
