"""`pipeline report`: one HTML page about a run, with no script, that fetches nothing."""

import datetime as dt
import time
from pathlib import Path

import jinja2

from pipeline.core import log
from pipeline.core.summary import COUNTS, OUTSIDE_THE_SUM
from pipeline.runs.history import MOST_CHANGES, load_history
from pipeline.runs.page.causes import causes_of
from pipeline.runs.page.charts import charts_of
from pipeline.state.ledger import INTERRUPTED, KILLED, Entry, Ledger
from pipeline.state.presence import present, with_true_state

# Every release has begun its reports with these lines.
_OPENING = b"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""


def is_report(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(2 * len(_OPENING)).lstrip().startswith(_OPENING)


def page_about(ledger: Ledger, id: int) -> bytes:
    everyone = present(ledger.state)  # This comes first, or a run that ends now would look killed.
    entry, history = with_true_state(ledger.get(id), everyone), load_history(ledger, id)
    is_continuous = bool(history and history.is_continuous)
    charts = charts_of(history) if history else None
    seconds = entry.summary.seconds
    if entry.request.mirror and not seconds and entry.summary.finished:
        # An older release kept no time for a continuous sync, and samples only of its last pass.
        is_continuous, charts = True, None
    if is_continuous and entry.started:
        if entry.state == "running":  # An idle sync seldom saves its time.
            seconds = max(seconds, time.time() - entry.started)
        elif entry.finished and entry.exit_status != KILLED:
            seconds = seconds or entry.finished - entry.started
    open_by_run = ledger.count_failures_by_run(entry.target) if entry.target else {}
    text = _template(max(seconds, charts.seconds if charts else 0)).render(
        entry=entry,
        kind=_kind(entry),
        state=_state(entry, is_continuous),
        is_continuous=is_continuous,
        summary=entry.summary,
        seconds=seconds,
        counts=_counts(entry),
        history=history,
        charts=charts,
        gap_at=MOST_CHANGES // 2,
        failures=causes_of(lambda: ledger.failures(id)),
        open_elsewhere={run: count for run, count in open_by_run.items() if run != id},
    )
    return text.encode(errors="backslashreplace")  # A file's name need not be valid UTF-8.


def _kind(entry: Entry) -> str:
    if entry.request.retry is not None:
        return "retry"
    return "sync" if entry.request.mirror else entry.kind


def _state(entry: Entry, is_continuous: bool) -> str:
    if entry.exit_status == KILLED:
        return "killed"
    if entry.state == "failed" and entry.exit_status == INTERRUPTED:
        return "interrupted"
    if entry.state == "queued" and entry.started:
        return "waiting to resume"
    if entry.state == "done" and is_continuous:
        return "stopped"
    return entry.state


def _counts(entry: Entry) -> dict[str, int]:
    """The counts that are worth showing, by their labels."""
    summary, always = entry.summary, {"records", "stored", "failed"}
    if entry.request.mirror:
        always |= {"unchanged", "removed"}
    counts = {name: getattr(summary, name) for name in (*COUNTS, *OUTSIDE_THE_SUM)}
    counts |= {f"{kind} tokens": count for kind, count in (summary.tokens or {}).items()}
    if summary.records > summary.finished:
        label = "to go" if entry.state == "running" else "not reached"
        counts[label] = summary.records - summary.finished
    return {name: count for name, count in counts.items() if count or name in always}


def _template(seconds: float) -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: log.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "amount": log.amount,
        "clock": _clock if seconds >= 120 else "{:.1f} s".format,
        "moment": lambda at: f"{dt.datetime.fromtimestamp(at).astimezone():%Y-%m-%d %H:%M %Z}",
        "number": lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.3g}",
        "percent": "{:.0%}".format,
        "size": log.size,
    }
    return pages.get_template("page.html")


def _clock(seconds: float) -> str:
    return str(dt.timedelta(seconds=round(seconds)))
