"""How a run went over time, for `pipeline report`. Its size is bounded, however long the run."""

import contextlib
import sqlite3

import msgspec
from msgspec import Struct, field

from pipeline.core.summary import Summary
from pipeline.protocol.messages import Choice
from pipeline.runs.sources.base import Place
from pipeline.scheduler.figures import Figures
from pipeline.state.ledger import Ledger

_NOTE = "history"
_FIRST_INTERVAL_SECONDS = 0.25
_SAVE_SECONDS = 15.0  # What a run that is killed may lose of it.
MOST_SAMPLES = 128
MOST_CHANGES = 100


class Sample(Struct, array_like=True):
    """Running totals, so that dropping a sample only merges two periods."""

    seconds: float
    finished: int
    failed: int
    busy_seconds: dict[str, float]  # By stage.
    used_bytes: dict[str, int]  # By GPU: the most since the sample before.


class Change(Struct, array_like=True):
    seconds: float
    what: str
    before: int  # 0 for the first choice.
    after: int
    reason: str


class History(Struct):
    """It is stored, so a new field needs a default."""

    job: str
    collection: str
    samples: list[Sample] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)  # The first and the latest.
    changes_left_out: int = 0
    sizes: dict[str, int] = field(default_factory=dict)  # As they last were.
    total_bytes: dict[str, int] = field(default_factory=dict)  # By GPU.


def load_history(ledger: Ledger, run: int) -> History | None:
    stored = ledger.note(str(run), _NOTE)
    return msgspec.msgpack.decode(stored, type=History) if stored else None


class Historian:
    def __init__(self, place: Place, run: int, summary: Summary) -> None:
        session, self._ledger, _ = place
        self._run, self._summary, self._figures = run, summary, session.scheduler.figures
        collection = f"{session.settings.mongo.database}.{session.info.collection}"
        self._history = History(session.info.name, collection)
        # A daemon's meters have run through its earlier submissions.
        self._busy_at_start = {each.stage: each.meter.busy for each in self._figures().stages}
        self._interval, self._next_look, self._saved_at = _FIRST_INTERVAL_SECONDS, 0.0, 0.0
        self._used_bytes: dict[str, int] = {}

    def look(self, seconds: float, last: bool = False) -> None:
        """`seconds` is since the run's start. It costs nothing to call this often."""
        if seconds < self._next_look and not last:
            return
        self._next_look, figures = seconds + _FIRST_INTERVAL_SECONDS, self._figures()
        self._note_sizes(seconds, figures)
        for device, credit in figures.consumers:
            if device.total_bytes and credit.streams:
                self._history.total_bytes[device.label] = device.total_bytes
                used = {device.label: device.total_bytes - credit.free_bytes}
                self._used_bytes = _most(self._used_bytes, used)
        samples = self._history.samples
        since = seconds - samples[-1].seconds if samples else self._interval
        if last and since < self._interval / 2 and len(samples) > 1:  # Its rate would be noise.
            self._used_bytes = _most(self._used_bytes, samples.pop().used_bytes)
        if last or since >= self._interval:
            self._sample(seconds, figures)
        if last or seconds - self._saved_at > _SAVE_SECONDS:
            self._saved_at = seconds
            with contextlib.suppress(sqlite3.Error):  # No run should fail for its picture.
                self._ledger.set_note(str(self._run), _NOTE, msgspec.msgpack.encode(self._history))

    def _sample(self, seconds: float, figures: Figures) -> None:
        busy = {
            each.stage.value: each.meter.busy - self._busy_at_start[each.stage]
            for each in figures.stages
        }
        samples, summary = self._history.samples, self._summary
        samples.append(Sample(seconds, summary.finished, summary.failed, busy, self._used_bytes))
        self._used_bytes = {}
        if len(samples) > MOST_SAMPLES:
            for dropped, kept in zip(samples[1::2], samples[2::2], strict=True):
                kept.used_bytes = _most(dropped.used_bytes, kept.used_bytes)
            del samples[1::2]
            self._interval *= 2

    def _note_sizes(self, seconds: float, figures: Figures) -> None:
        history = self._history
        for what, value, reason in _choices(figures):
            before = history.sizes.get(what, 0)
            # A batch is a number of tokens, so in items it wavers with their lengths.
            if value != before and not (what.startswith("batch") and 0.8 < before / value < 1.25):
                history.sizes[what] = value
                history.changes.append(Change(seconds, what, before, value, reason))
        while len(history.changes) > MOST_CHANGES:
            del history.changes[MOST_CHANGES // 2]
            history.changes_left_out += 1


def _choices(figures: Figures) -> list[Choice]:
    stages = [Choice(f"{each.stage} workers", each.slots, each.reason) for each in figures.stages]
    # Siblings choose for themselves, and the eldest speaks for their device.
    eldest = {device.label: credit for device, credit in reversed(figures.consumers)}
    return stages + [
        choice._replace(what=f"{choice.what} on {label}")
        for label, credit in sorted(eldest.items())
        for choice in credit.choices
    ]


def _most(one: dict[str, int], other: dict[str, int]) -> dict[str, int]:
    return {name: max(one.get(name, 0), other.get(name, 0)) for name in one | other}
