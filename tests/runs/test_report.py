"""A run's history, and the page that `pipeline report` makes of it."""

import contextlib
import html
import random
import re
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from pipeline.cli import app
from pipeline.core.errors import UsageError
from pipeline.core.settings import InputSettings, Settings
from pipeline.core.summary import Summary
from pipeline.policy import sizing
from pipeline.protocol.messages import Choice, Credit, Device, Sampled
from pipeline.protocol.stages import Stage
from pipeline.runs import history
from pipeline.runs.page import is_report, page_about
from pipeline.runs.page.causes import causes_of
from pipeline.runs.page.charts import charts_of
from pipeline.scheduler.figures import StageFigures
from pipeline.scheduler.groups import Meter
from pipeline.service.status import status_of
from pipeline.state.folder import StateFolder
from pipeline.state.ledger import FailedRecord, Ledger, Request
from pipeline.state.presence import Presence
from tests.released import recording
from tests.released.steps import HERE as RELEASED

GIB = 2**30
JOB = SimpleNamespace(name="job", collection="results")
HERE, THERE = '  File "job.py", line 3, in f\n', '  File "job.py", line 9, in f\n'


@pytest.fixture
def ledger(tmp_path):
    with contextlib.closing(Ledger(StateFolder(str(tmp_path / "state")))) as ledger:
        yield ledger


class Pretended:
    """A run on a GPU, in a daemon that has been busy before."""

    def __init__(self, ledger, request=None, kind="run", target="target"):
        self.id, self.summary = ledger.add(kind, request or Request()), Summary()
        ledger.start(self.id, target)
        self.slots, self.busy, self.free, self.batch = 1, 500.0, 60 * GIB, 64
        session = SimpleNamespace(settings=Settings(), info=JOB, scheduler=self)
        self.historian = history.Historian((session, ledger, None), self.id)

    def look(self, seconds, last=False):
        self.summary.seconds = seconds
        self.historian.record(self.summary, last)

    def figures(self):
        stage = StageFigures(Stage.LOOKUP, self.slots, 1, 0, Meter(self.busy), "why", Sampled())
        choices = [Choice("batch size", self.batch, "it fits")]
        credit = Credit(streams=2, free_bytes=self.free, choices=choices)
        gpu = Device("GPU 0", "a", 80 * GIB)
        return SimpleNamespace(stages=[stage], consumers=[(gpu, credit)])


def failure(error, traceback="", stage="preprocess"):
    return FailedRecord(1, 0, "", b"", "in.jsonl", 1, "null", stage, error, traceback, b"", None)


def text_of(ledger, id):
    """The page's words, without its markup."""
    body = page_about(ledger, id).decode().partition("</style>")[2]
    body = re.sub("</?(b|code)>", "", body)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def ended(ledger, summary, request=None, failures=(), error=None):
    run = Pretended(ledger, request)
    run.summary = summary
    run.look(2.0, last=True)
    ledger.add_failures(
        replace(each, run=run.id, row=row, target="target", digest=bytes([row]))
        for row, each in enumerate(failures)
    )
    if error:
        ledger.fail(run.id, error)
    else:
        ledger.finish(run.id, "done", 0)
    return run.id


def groups_of(failures):
    found = causes_of(lambda: failures).commonest
    return [(each.count, None if each.is_mixed else each.message) for each in found]


def test_a_long_run_has_a_short_history_that_keeps_its_totals_and_its_peak(ledger, monkeypatch):
    monkeypatch.setattr(history, "_SAVE_SECONDS", 10**6)
    run, chance = Pretended(ledger), random.Random(0)
    for step in range(1, 20_001):
        run.summary.stored, run.busy = 600 * step, 500 + 30 * step
        run.slots, run.batch = chance.randint(1, 9), chance.randint(60, 70)
        run.free = GIB if step == 777 else 60 * GIB
        run.look(60.0 * step, last=step == 20_000)
    kept = history.load_history(ledger, run.id)
    assert len(ledger.note(str(run.id), "history")) < 16_000
    assert len(kept.samples) > history.MOST_SAMPLES / 3
    assert (kept.samples[-1].finished, kept.samples[-1].busy_seconds) == (12e6, {"lookup": 6e5})
    assert [each.what for each in kept.changes].count("batch size on GPU 0") == 1
    assert kept.changes[0].seconds == 60 and kept.changes[-1].after == run.slots
    charts = charts_of(kept)
    assert charts.top_rate == 10 and set(re.findall(r"V(\d+)", charts.busy["lookup"])) == {
        "50",
        "100",
    }
    page = text_of(ledger, run.id)
    assert "at most 79 GiB of 80 GiB" in page and f"{kept.changes_left_out:,} changes" in page


@pytest.mark.parametrize("call_seconds", [0.7, 2.0])
def test_busy_time_that_is_reported_late_is_drawn_where_it_was_spent(ledger, call_seconds):
    run = Pretended(ledger)
    for step in range(81):  # It is idle for 6 s, and then makes one call after another.
        run.busy = 500 + max(0, step / 4 - 6) // call_seconds * call_seconds
        run.look(step / 4, last=step == 80)
    path = charts_of(history.load_history(ledger, run.id)).busy["lookup"]
    bars = [(100 - float(top), float(end)) for top, end in re.findall(r"V([\d.]+)H([\d.]+)", path)]
    assert {height for height, end in bars if end <= 30} == {0}
    working = [height for height, end in bars if 35 < end < 95]
    assert min(working) > 70 and sum(working) / len(working) > 95


def test_an_idle_run_seldom_writes_to_the_ledger(ledger, monkeypatch):
    run, saves = Pretended(ledger), []
    monkeypatch.setattr(ledger, "save_history", lambda *values: saves.append(run.summary.seconds))
    for second in range(10_000):
        run.look(float(second))
    assert len([each for each in saves if each > 9000]) < 20
    run.summary.removed = 1
    run.look(10_001.0)
    assert saves[-1] == 10_001


@pytest.mark.parametrize("next_holder", [None, "daemon", "run"])
def test_a_killed_run_is_shown_as_killed_with_its_last_counts(ledger, next_holder):
    with contextlib.closing(Presence(ledger.state, Settings(), JOB, "run")) as presence:
        run = Pretended(ledger, target=presence.target)
        run.summary = Summary(records=500, stored=202)
        run.look(3.0)
        assert "Running. Started" in text_of(ledger, run.id)
        assert "to go 298" in text_of(ledger, run.id)
    with contextlib.ExitStack() as stack:
        if next_holder:
            stack.callback(Presence(ledger.state, Settings(), JOB, next_holder).close)
        if next_holder == "run":
            ledger.close_killed_runs(presence.target)
        page, [status] = text_of(ledger, run.id), status_of(ledger)["runs"]
    assert page.startswith("Run 1: job Killed.") and "Results: pipeline.results." in page
    assert "records 500 stored 202 failed 0 not reached 298" in page
    assert (status["state"], status["stored"]) == ("failed", 202)


def test_a_submission_whose_daemon_died_waits_to_resume(ledger):
    assert "Waiting to resume." in text_of(ledger, Pretended(ledger, kind="submission").id)


def test_an_interrupted_run_counts_what_it_did_not_reach(ledger):
    page = text_of(ledger, ended(ledger, Summary(1500, 141, failed=7), error=KeyboardInterrupt()))
    assert "Interrupted." in page and "Failed." not in page
    assert "not reached 1,352" in page and "Run the same command again" in page


def test_a_sync_and_a_retry_say_what_they_are_and_what_they_read(ledger):
    sync = Request(input=InputSettings(collection="articles"), mirror=True)
    page = text_of(ledger, ended(ledger, Summary(70, unchanged=70, removed=30), sync))
    assert page.startswith("Sync 1: job Done.") and "Input: articles." in page
    assert "records 70 stored 0 unchanged 70 failed 0 removed 30" in page
    page = text_of(ledger, ended(ledger, Summary(1, 1), Request(retry=1)))
    assert page.startswith("Retry 2") and "Input: the records that failed in run 1." in page


def test_a_run_without_a_history_still_gets_a_page(ledger):
    id = ledger.add("submission", Request())
    assert "Queued. Submitted" in text_of(ledger, id)
    stage = {"name": "write", "workers": 4, "busy": 0.9, "starved": 0.1, "blocked": 0, "cores": 1}
    ledger.save_progress(id, Summary(5, 5, seconds=2, verdict="It was write.", stages=[stage]))
    ledger.finish(id, "failed", 3, "Cannot reach mongodb://jo:secret@host")
    page = text_of(ledger, id)
    assert all(each in page for each in ("No figures over time", "It was write.", "90%", "jo:***@"))


@pytest.mark.parametrize("release", sorted(RELEASED.glob("recordings/*")), ids=lambda x: x.name)
def test_every_run_of_an_older_release_gets_a_page(tmp_path, release):
    recording.restore_state(SimpleNamespace(folder=tmp_path, state=tmp_path / "old"), release)
    with contextlib.closing(Ledger(StateFolder(str(tmp_path / "old")))) as ledger:
        pages = {each.id: text_of(ledger, each.id) for each in ledger.entries()}
        done = ledger.entries("state = 'done'")
    assert done and all(f"stored {each.summary.stored} " in pages[each.id] for each in done)


def test_an_older_continuous_sync_shows_its_totals_and_not_its_last_rescan(ledger):
    id = ledger.add("run", Request(mirror=True))
    ledger.start(id, "target")
    samples = [[seconds, 0, 0, {}, {}] for seconds in (0.0, 0.3)]
    older = {"job": "job", "collection": "pipeline.results", "samples": samples}
    ledger.save_history(id, Summary(70, 70), msgspec.msgpack.encode(older))
    ledger.finish(id, "done", 0)
    page = text_of(ledger, id)
    assert "Stopped." in page and "stored 70" in page and "No figures over time" in page


def test_only_a_report_is_taken_for_one(ledger, tmp_path):
    file = tmp_path / "page.html"
    file.write_bytes(page_about(ledger, ledger.add("submission", Request())))
    assert is_report(file)
    file.write_text('<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<p>My own page')
    assert not is_report(file)


def test_failures_that_other_runs_hold_are_pointed_to(ledger):
    bad = [replace(failure("ValueError: bad"), record=b"record")] * 5
    first = ended(ledger, Summary(5, failed=5), failures=bad)
    assert "pipeline retry 1 runs them again." in text_of(ledger, first)
    second = ended(ledger, Summary(), error=KeyboardInterrupt())
    assert "other runs of this job: 5 failures. See pipeline failures 1." in text_of(ledger, second)
    ledger.adopt_failures("target", second, {row: bytes([row]) for row in range(5)})
    page = text_of(ledger, first)
    assert "No longer listed here: 5 failures." in page and "See pipeline failures 2." in page
    assert "tried" not in page


def test_retry_is_offered_only_for_records_that_it_can_run(ledger):
    sound = replace(
        failure("ValueError: bad"), record=b"record", key='"M\\u00fcller-\\u6771\\u4eac"'
    )
    broken = [failure("It is not JSON.")] * 4
    page = text_of(ledger, ended(ledger, Summary(5, failed=5), failures=[sound, *broken]))
    assert "pipeline retry 1 runs 1 of them again. 4 records could not be read" in page
    assert 'key "Müller-東京"' in page
    assert "retry" not in text_of(ledger, ended(ledger, Summary(4, failed=4), failures=broken))


def test_failures_that_differ_only_in_their_particulars_have_one_cause():
    causes = [
        [failure(f"There is no file /my photos/{name}.jpg. Mend it.") for name in "abcd"],
        [failure(f"The field 'n' holds {value}, isn't text.") for value in ("7", "'a b'", "1.5")],
        [failure(f"ValueError: {word}", HERE) for word in ("one", "two")],
        [failure("ValueError: one", THERE)],
        [failure("KeyError: 'one'", HERE)],
        [failure("ValueError: one", HERE, "infer")],
    ]
    found = causes_of(lambda: (each for cause in causes for each in cause)).commonest
    assert [(each.count, each.examples) for each in found] == [(len(x), x[:3]) for x in causes]
    endless = causes_of(lambda: (replace(causes[0][0], stage=str(n)) for n in range(3000)))
    assert (len(endless.commonest), endless.others, endless.total) == (20, 2980, 3000)


@pytest.mark.parametrize(
    "counts",
    [
        {"HTTPError: 404: Not Found": 3, "HTTPError: 429: Slow": 30, "HTTPError: 500: Down": 9},
        {"KeyError: 'product_id'": 3, "KeyError: 'text'": 40, "KeyError: 'price'": 8},
    ],
)
def test_different_errors_from_one_line_are_counted_apart(counts):
    failures = [failure(error, HERE) for error, count in counts.items() for _ in range(count)]
    assert groups_of(failures) == sorted(((n, error) for error, n in counts.items()), reverse=True)


def test_errors_that_each_name_their_record_are_counted_apart_by_their_wording():
    missing = [failure(f"HTTPError: Not Found for /item/{n}", HERE) for n in range(12_000)]
    limited = [failure(f"HTTPError: Too Many Requests for /item/{n}", HERE) for n in range(30)]
    down = [failure("HTTPError: Down", HERE)] * 9
    assert groups_of(missing + limited + down) == [(12_000, None), (30, None), (9, down[0].error)]


def test_one_line_with_many_messages_leaves_room_for_the_others():
    many = [failure(f"KeyError: '{n}'", HERE) for n in range(50)] * 2
    groups = groups_of([*many, failure("OSError: rare", THERE)])
    assert (len(groups), groups[0], groups[-1]) == (7, (90, None), (1, "OSError: rare"))


def test_each_step_of_the_sizing_policy_has_its_reason():
    size, reasons = sizing.Size(4), []
    full, idle = sizing.Load(1, 1, 100), sizing.Load(0.1, 0, 10)
    for load, ceiling in [(full, 64)] * 2 + [(idle, 64)] * 6 + [(idle, 1)]:
        resized = sizing.resize(size, load, bounds := sizing.Bounds(1, ceiling, 4))
        reasons += [sizing.reason(size, resized, bounds)] * (resized.slots != size.slots)
        size = resized
    words = "work waiting", "did not pay", "mostly idle", "no room"
    assert all(word in reason for word, reason in zip(words, reasons, strict=True))


def test_the_command_replaces_a_report_and_no_other_file(ledger, home, capsysbinary):
    def report(*words):
        app(["report", "--state-dir", str(ledger.state.path), *words], standalone_mode=False)

    with pytest.raises(UsageError, match="Nothing has run yet"):
        report()
    ledger.start(ledger.add("run", Request()), "target")
    (home / "data.jsonl").write_text("{}")
    with pytest.raises(UsageError, match="exists and is not a report"):
        report("--to", "data.jsonl")
    assert (home / "data.jsonl").read_text() == "{}"
    with pytest.raises(UsageError, match=r"Cannot write no/r\.html"):
        report("--to", "no/r.html")

    (home / "report.html").touch()
    report()
    report()
    report("--to", "-")
    assert capsysbinary.readouterr().out == (home / "report.html").read_bytes() != b""
    assert not (home / "-").exists()
