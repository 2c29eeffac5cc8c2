"""How a run went over time, for `pipeline report`. Its size is bounded, however long the run."""

import contextlib
import sqlite3

import msgspec
from msgspec import Struct, field

from pipeline.core.summary import Summary
from pipeline.protocol.messages import Choice
from pipeline.runs.sources.base import Place
from pipeline.scheduler.figures import Figures
from pipeline.state.ledger import HISTORY, Ledger

_FIRST_INTERVAL_SECONDS = 0.25
_SAVE_SECONDS = 1.0  # A run that is killed loses about this much of its figures.
MOST_SAMPLES = 128
MOST_CHANGES = 100


class Sample(Struct, array_like=True):
    """It holds running totals, so that dropping a sample only merges two periods."""

    seconds: float
    finished: int
    failed: int
    busy_seconds: dict[str, float]  # By stage.
    used_bytes: dict[str, int]  # By GPU: the peak since the previous sample.


class Change(Struct, array_like=True):
    """A change of a size, such as a stage's number of workers."""

    seconds: float
    what: str
    before: int  # This is 0 when the size is first chosen.
    after: int
    reason: str


class History(Struct):
    """This is stored in the ledger, so a new field needs a default."""

    job: str
    collection: str
    samples: list[Sample] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)  # Those in the middle may be left out.
    changes_left_out: int = 0
    sizes: dict[str, int] = field(default_factory=dict)  # The latest value of each.
    total_bytes: dict[str, int] = field(default_factory=dict)  # By GPU.
    is_counted: bool = True  # Whether the input was read to its end.
    is_continuous: bool = False  # Whether the run is a sync that goes on until it is stopped.
    withheld: str = ""  # Why a sync's latest pass kept results whose records may be gone.


def load_history(ledger: Ledger, run: int) -> History | None:
    stored = ledger.note(str(run), HISTORY)
    return msgspec.msgpack.decode(stored, type=History) if stored else None


class Historian:
    """Keeps a run's history and its summary so far in the ledger, where they outlive a kill."""

    def __init__(self, place: Place, run: int) -> None:
        session, self._ledger, _ = place
        self._run, self._figures = run, session.scheduler.figures
        collection = f"{session.settings.results.database}.{session.info.collection}"
        self.history = History(session.info.name, collection)
        # A daemon's meters also hold the time of its earlier submissions.
        self._busy_at_start = {each.stage: each.meter.busy for each in self._figures().stages}
        self._interval = _FIRST_INTERVAL_SECONDS
        self._record_at = self._save_at = 0.0
        self._saved: object = None
        self._used_bytes: dict[str, int] = {}

    def is_due(self, seconds: float) -> bool:
        """Whether to call `record`, this many seconds after the run's start."""
        return seconds >= self._record_at

    def record(self, summary: Summary, is_last: bool = False) -> None:
        """Note the state of the run at `summary.seconds`."""
        seconds, figures, samples = summary.seconds, self._figures(), self.history.samples
        self._record_at = seconds + _FIRST_INTERVAL_SECONDS
        self._note_sizes(seconds, figures)
        self._note_memory(figures)
        since_sample = seconds - samples[-1].seconds if samples else self._interval
        if is_last and since_sample < self._interval / 2 and len(samples) > 1:
            # The rate of so short a period would be noise, so it joins the period before it.
            self._used_bytes = _peaks(self._used_bytes, samples.pop().used_bytes)
        if is_last or since_sample >= self._interval:
            self._add_sample(summary, figures)
        if is_last or seconds >= self._save_at:
            self.save(summary)

    def save(self, summary: Summary) -> None:
        """Write to the ledger if there is news, so that an idle sync seldom touches the disk."""
        history = self.history
        news = summary.records, summary.finished, summary.removed, history.withheld
        if (news, history.samples[-1:]) == self._saved:
            return
        self._save_at = summary.seconds + _SAVE_SECONDS
        with contextlib.suppress(sqlite3.Error):  # A run must not fail for the sake of its report.
            self._ledger.save_history(self._run, summary, msgspec.msgpack.encode(history))
            self._saved = news, history.samples[-1:]

    def _add_sample(self, summary: Summary, figures: Figures) -> None:
        busy = {
            each.stage.value: each.meter.busy - self._busy_at_start[each.stage]
            for each in figures.stages
        }
        samples = self.history.samples
        samples.append(
            Sample(summary.seconds, summary.finished, summary.failed, busy, self._used_bytes)
        )
        self._used_bytes = {}
        if len(samples) > MOST_SAMPLES:
            for dropped, kept in zip(samples[1::2], samples[2::2], strict=True):
                kept.used_bytes = _peaks(dropped.used_bytes, kept.used_bytes)
            del samples[1::2]
            self._interval *= 2

    def _note_memory(self, figures: Figures) -> None:
        for device, credit in figures.consumers:
            if device.total_bytes and credit.streams:
                self.history.total_bytes[device.label] = device.total_bytes
                used = {device.label: device.total_bytes - credit.free_bytes}
                self._used_bytes = _peaks(self._used_bytes, used)

    def _note_sizes(self, seconds: float, figures: Figures) -> None:
        history = self.history
        for what, value, reason in _choices(figures):
            before = history.sizes.get(what, 0)
            if value == before:
                continue
            # A batch's size wavers with its items' lengths, and calls with each refusal.
            if what.startswith(("batch", "calls")) and 0.8 < before / value < 1.25:
                continue
            history.sizes[what] = value
            history.changes.append(Change(seconds, what, before, value, reason))
        while len(history.changes) > MOST_CHANGES:
            del history.changes[MOST_CHANGES // 2]
            history.changes_left_out += 1


def _choices(figures: Figures) -> list[Choice]:
    stages = [Choice(f"{each.stage} workers", each.slots, each.reason) for each in figures.stages]
    # Consumers that share a device each choose their own sizes. We note those of the first.
    first = {device.label: credit for device, credit in reversed(figures.consumers)}
    return stages + [
        choice._replace(what=f"{choice.what} on {label}")
        for label, credit in sorted(first.items())
        for choice in credit.choices
    ]


def _peaks(one: dict[str, int], other: dict[str, int]) -> dict[str, int]:
    return {name: max(one.get(name, 0), other.get(name, 0)) for name in one | other}
