"""A run's history, and the page that `pipeline report` makes of it."""

import contextlib
import os
import random
import re
import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from pipeline.core.settings import Settings
from pipeline.core.summary import Summary
from pipeline.policy import sizing
from pipeline.protocol.messages import Choice, Credit, Device, Sampled
from pipeline.protocol.stages import Stage
from pipeline.runs import history
from pipeline.runs.page import page_about
from pipeline.runs.page.causes import causes_of
from pipeline.runs.page.charts import charts_of
from pipeline.scheduler.figures import StageFigures
from pipeline.scheduler.groups import Meter
from pipeline.state.folder import StateFolder
from pipeline.state.ledger import FailedRecord, Ledger, Request

GIB = 2**30
MARKUP = "</pre></title><script>alert('ran')</script><img src=missing>&amp;{{ 7*7 }}"


@pytest.fixture
def ledger(tmp_path):
    with contextlib.closing(Ledger(StateFolder(str(tmp_path / "state")))) as ledger:
        yield ledger


class Pretended:
    """A run on a GPU, in a daemon that has been busy before."""

    def __init__(self, ledger):
        self.id, self.summary = ledger.add("submission", Request()), Summary()
        self.slots, self.busy, self.free, self.batch = 1, 500.0, 60 * GIB, 64
        info = SimpleNamespace(name="job", collection="results")
        session = SimpleNamespace(settings=Settings(), info=info, scheduler=self)
        self.look = history.Historian((session, ledger, None), self.id, self.summary).look

    def figures(self):
        stage = StageFigures(Stage.LOOKUP, self.slots, 1, 0, Meter(self.busy), "why", Sampled())
        choices = [Choice("batch size", self.batch, "it fits")]
        credit = Credit(streams=2, free_bytes=self.free, choices=choices)
        gpu = Device("GPU 0", "a", 80 * GIB)
        return SimpleNamespace(stages=[stage], consumers=[(gpu, credit)])


def failure(error, traceback="", stage="preprocess"):
    return FailedRecord(1, 0, "", b"", "in.jsonl", 1, "null", stage, error, traceback, b"", None)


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
    page = page_about(ledger, ledger.get(run.id)).decode()
    assert "at most 79 GiB of 80 GiB" in page and f"{kept.changes_left_out:,} changes" in page


def test_a_run_that_was_killed_is_shown_as_it_last_was(ledger):
    run = Pretended(ledger)
    for run.summary.stored in range(20):
        run.look(float(run.summary.stored))
    assert b"it had finished 16 records" in page_about(ledger, ledger.get(run.id))


def test_a_run_without_a_history_still_gets_a_page(ledger):
    id = ledger.add("submission", Request())
    assert b"Queued" in page_about(ledger, ledger.get(id))
    stage = {"name": "write", "workers": 4, "busy": 0.9, "starved": 0.1, "blocked": 0, "cores": 1}
    ledger.save_progress(id, Summary(5, 5, seconds=2, verdict="It was write.", stages=[stage]))
    ledger.finish(id, "failed", 3, "Cannot reach mongodb://jo:secret@host")
    page = page_about(ledger, ledger.get(id)).decode()
    assert all(each in page for each in ("No figures over time", "It was write.", "90%", "jo:***@"))


def test_failures_that_differ_only_in_their_particulars_have_one_cause():
    here, there = ('  File "job.py", line 3, in f\n', '  File "job.py", line 9, in f\n')
    causes = [
        [failure(f"There is no file /my photos/{name}.jpg. Mend it.") for name in "abcd"],
        [failure(f"The field 'n' holds {value}, isn't text.") for value in ("7", "'a b'", "1.5")],
        [failure(f"ValueError: {word}", here) for word in ("one", "two")],
        [failure("ValueError: one", there)],
        [failure("KeyError: 'one'", here)],
        [failure("ValueError: one", here, "infer")],
    ]
    found = causes_of(each for cause in causes for each in cause)
    assert found.commonest == [(len(cause), cause[:3]) for cause in causes]
    endless = causes_of(replace(causes[0][0], stage=str(n)) for n in range(3000))
    assert (len(endless.commonest), endless.others, endless.total) == (20, 2980, 3000)


def test_each_step_of_the_sizing_policy_has_its_reason():
    size, reasons = sizing.Size(4), []
    full, idle = sizing.Load(1, 1, 100), sizing.Load(0.1, 0, 10)
    for load, ceiling in [(full, 64)] * 2 + [(idle, 64)] * 6 + [(idle, 1)]:
        resized = sizing.resize(size, load, bounds := sizing.Bounds(1, ceiling, 4))
        reasons += [sizing.reason(size, resized, bounds)] * (resized.slots != size.slots)
        size = resized
    words = "work waiting", "did not pay", "mostly idle", "no room"
    assert all(word in reason for word, reason in zip(words, reasons, strict=True))


@pytest.fixture
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("this needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    quiet = "background-networking", "component-update", "sync", "quic", "gpu"
    for flag in "headless", "no-first-run", *(f"disable-{each}" for each in quiet):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def test_in_a_browser_the_page_shows_the_run_and_users_text_stays_text(project, browser):
    assert "Nothing has run yet" in project.cli("report", status=2).stderr
    project.job("""
        class Results(Job):
            key = "id"

            def infer(self, items):
                time.sleep(0.005 * len(items))  # <b>slow</b>
                return [{"n": int(item["id"])} if item["id"] != 7 else 1 / 0 for item in items]
    """)
    project.records({"id": id} for id in [*range(200), MARKUP, "x"])
    project.run("--profile", "--set", f"job.name={MARKUP}", "--collection", "results", status=1)
    assert "Cannot write no/r.html" in project.cli("report", "--to", "no/r.html", status=2).stderr
    project.cli("report")
    browser.get((project.folder / "report.html").as_uri())

    def all_of(selector):
        return browser.find_elements("css selector", selector)

    assert browser.title == all_of("h1")[0].text == f"Run 1: {MARKUP}"
    assert not all_of("script, img, link, iframe, a")
    assert [each.text for each in all_of("#counts dd")[:3]] == ["202", "199", "3"]
    verdict = all_of("#verdict")[0].text
    assert "infer is the bottleneck" in verdict and "# <b>slow</b>" in verdict
    assert all(each.rect["height"] > 0 for each in all_of("#throughput path"))
    assert [each.text for each in all_of("#stages b")] == ["infer"]
    assert all(each in all_of("#sizes")[0].text for each in ("for each core", "batch size on "))

    common, rare = all_of("#failures details")
    assert "2 records in infer" in common.text and "ZeroDivisionError" in rare.text
    assert "Traceback" not in common.text
    all_of("#failures summary")[0].click()
    assert "Traceback" in common.text and MARKUP in common.text

    browser.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride",
        {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False},
    )
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
    assert browser.get_log("browser") == []
