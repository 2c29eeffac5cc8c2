"""`pipeline report`: one HTML page about a run, with no script, that fetches nothing."""

import datetime as dt
from pathlib import Path

import jinja2

from pipeline.core import log
from pipeline.core.summary import COUNTS
from pipeline.runs.history import MOST_CHANGES, load_history
from pipeline.runs.page.causes import causes_of
from pipeline.runs.page.charts import charts_of
from pipeline.state.ledger import Entry, Ledger


def page_about(ledger: Ledger, entry: Entry) -> bytes:
    history = load_history(ledger, entry.id)
    charts = charts_of(history) if history else None
    is_long = max(entry.summary.seconds, charts.seconds if charts else 0) >= 120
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
        "clock": _clock if is_long else "{:.1f} s".format,
        "moment": lambda at: f"{dt.datetime.fromtimestamp(at).astimezone():%Y-%m-%d %H:%M %Z}",
        "number": lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.3g}",
        "percent": "{:.0%}".format,
        "size": log.size,
    }
    text = pages.get_template("page.html").render(
        entry=entry,
        summary=entry.summary,
        counts={name: getattr(entry.summary, name) for name in COUNTS},
        history=history,
        charts=charts,
        gap_at=MOST_CHANGES // 2,
        failures=causes_of(ledger.failures(entry.id)),
    )
    return text.encode(errors="backslashreplace")  # A file's name need not be valid UTF-8.


def _clock(seconds: float) -> str:
    return str(dt.timedelta(seconds=round(seconds)))
