"""The pages of real runs, as Chromium shows them."""

import os
import re
import shutil

import pytest

MARKUP = "</pre></title><script>alert('ran')</script><img src=missing>&amp;{{ 7*7 }}"
# The cells that are cut off, that overflow, or in which a word is broken across lines.
MISFITS = """
    const isBroken = cell => [...cell.childNodes].some(node => node.nodeType == Node.TEXT_NODE
        && [...node.data.matchAll(/\\w+/g)].some(word => {
            const range = new Range();
            range.setStart(node, word.index);
            range.setEnd(node, word.index + word[0].length);
            return range.getClientRects().length > 1;
        }));
    return [...document.querySelectorAll("th, td")].filter(cell =>
        cell.getBoundingClientRect().right > document.documentElement.clientWidth
        || cell.scrollWidth > cell.clientWidth || isBroken(cell)
    ).map(cell => cell.outerHTML);
"""


@pytest.fixture(scope="module")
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


class Page:
    """The report about the project's latest run."""

    def __init__(self, project, browser):
        project.cli("report")
        browser.get((project.folder / "report.html").as_uri())
        self._browser = browser

    def all_of(self, selector):
        return self._browser.find_elements("css selector", selector)

    def text(self, selector):
        return " ".join(each.text for each in self.all_of(selector))

    def counts(self):
        pairs = zip(self.all_of("#counts dt"), self.all_of("#counts dd"), strict=True)
        timed = "time", "records a second"
        return {name.text: int(count.text) for name, count in pairs if name.text not in timed}


def test_a_run_is_shown_on_any_screen_and_users_text_stays_text(project, browser):
    project.job("""
        class Results(Job):
            key = "id"

            def infer(self, items):
                time.sleep(0.005 * len(items))  # <b>slow</b>
                return [{"n": int(item["id"])} if item["id"] != 7 else 1 / 0 for item in items]
    """)
    project.records({"id": id} for id in [*range(200), MARKUP, "x"])
    project.run("--profile", "--set", f"job.name={MARKUP}", "--collection", "results", status=1)
    page = Page(project, browser)

    assert browser.title == page.text("h1") == f"Run 1: {MARKUP}"
    assert not page.all_of("script, img, link, iframe")
    assert page.counts() == {"records": 202, "stored": 199, "failed": 3}
    assert [(a.text, a.get_dom_attribute("href")) for a in page.all_of("a")] == [("3", "#failures")]
    verdict = page.text("#verdict")
    assert "infer is the bottleneck" in verdict and "# <b>slow</b>" in verdict
    assert all(each.rect["height"] > 0 for each in page.all_of("#throughput path"))
    assert page.text("#stages b") == "infer"
    assert all(each in page.text("#sizes") for each in ("for each core", "batch size on "))

    assert page.all_of("section")[0].get_dom_attribute("id") == "failures"
    common, rare = page.all_of("#failures details")
    assert "2 records in infer" in common.text and "ZeroDivisionError" in rare.text
    assert "Traceback" not in common.text
    page.all_of("#failures summary")[0].click()
    assert "Traceback" in common.text and MARKUP in common.text

    for width in (320, 360, 390, 760, 1200):
        screen = {"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        assert browser.execute_script(MISFITS) == [], width
    assert browser.get_log("browser") == []


def test_a_continuous_sync_is_shown_whole_and_so_is_a_single_pass(project, browser):
    project.job("class Results(Job): pass")
    project.environment["PIPELINE_SYNC__RESCAN_SECONDS"] = "0.1"
    project.db.articles.insert_many({"_id": n} for n in range(100))
    sync = project.start("sync", "--from", "articles")
    sync.wait_to_say("100 stored")
    project.db.articles.delete_many({"_id": {"$gte": 70}})
    sync.wait_until(lambda: project.db.results.count_documents({}) == 70)
    assert Page(project, browser).text("#about").startswith("Running.")
    sync.process.terminate()
    sync.finish()

    page = Page(project, browser)
    assert page.text("h1") == "Sync 1: results"
    assert page.text("#about").startswith("Stopped.") and "Input: articles." in page.text("#about")
    assert page.counts().items() >= {"stored": 100, "unchanged": 0, "removed": 30}.items()
    assert page.text("#verdict") and "preprocess" in page.text("#stages")
    assert page.all_of("#throughput path")[0].rect["height"] > 0

    project.db.articles.delete_many({})
    project.cli("sync", "--once", "--from", "articles")
    page = Page(project, browser)
    assert page.text("#withheld") == "Nothing was removed. The source has no records."
    assert page.text("#verdict") == "Nothing was stored, so there is no bottleneck to name."


def test_a_killed_run_is_shown_as_killed(project, browser):
    project.job("""
        class Results(Job):
            key = "id"

            def preprocess(self, record):
                if record["id"] == 399:
                    wait_for_file("go")
                return record
    """)
    project.records(400)
    run = project.start_run()
    run.wait_until(lambda: project.db.results.count_documents({}))
    run.wait_until(
        lambda: re.search("stored</dt><dd>[1-9]", project.cli("report", "--to", "-").stdout)
    )
    run.end()

    page = Page(project, browser)
    counts = page.counts()
    assert page.text("h1") == "Run 1: results" and page.text("#about").startswith("Killed.")
    assert 0 < counts["stored"] <= project.db.results.count_documents({})
    assert counts["stored"] + counts["not reached"] == counts["records"] == 400
    assert "Run the same command again" in page.text("#error")


def test_a_run_whose_model_never_loaded_gets_no_advice(project, browser):
    project.job("""
        class Results(Job):
            def load_model(self, device):
                raise OSError("no weights")

            def infer(self, items):
                return items
    """)
    project.records(20)
    project.start_run("--profile").finish(None)

    page = Page(project, browser)
    assert page.text("#about").startswith("Failed.") and "no weights" in page.text("#error")
    assert page.counts() == {"records": 20, "stored": 0, "failed": 0, "not reached": 20}
    assert page.text("#verdict p") == "Nothing was stored, so there is no bottleneck to name."
    assert "hottest" not in page.text("#verdict") and not page.all_of("#stages b")
