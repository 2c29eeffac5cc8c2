"""`status` and the metrics."""

import socket
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from pipeline.cli.dashboard import view
from pipeline.core.summary import COUNTS
from tests.service.manager import gated


def scrape(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {
        " ".join([each.name.removeprefix("pipeline_"), *each.labels.values()]): each.value
        for each in samples
    }


def test_status_and_metrics_give_the_same_figures(service, project):
    empty = project.cli("status", "--json").json
    assert (empty["daemon"]["running"], empty["submissions"], empty["stages"]) == (False, [], [])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        project.write("config.toml", f"daemon.metrics_address = '127.0.0.1:{port}'")
        assert "Cannot listen" in project.cli("daemon", status=2).stderr
    daemon = service.start()
    assert "last_success_age_seconds" not in scrape(port)
    service.run([{"id": "good"}, {"id": "bad", "needs": "fix"}], status=1)
    service.submit(gated(5, 0))
    service.submit(0)
    daemon.wait_until(lambda: service.status()["submissions"][1]["records"])

    status, metrics = project.cli("status", "--json").json, scrape(port)
    assert status["daemon"]["running"] is True
    assert [each["state"] for each in status["submissions"]] == ["done", "running", "queued"]
    assert [status["submissions"][0][name] for name in COUNTS] == [2, 1, 0, 0, 0, 1]
    stages = [each["name"] for each in status["stages"]]
    assert stages == ["input", "preprocess", "infer", "write"]
    assert status["bottleneck"] in stages
    assert {"batch_size", "memory_free_bytes"} <= status["devices"][0].keys()
    assert status["backlog"] == metrics["backlog_submissions"] == 2
    assert status["open_failures"] == metrics["open_failures"] == 1
    assert metrics["oldest_waiting_age_seconds"] >= status["oldest_waiting_seconds"] > 0
    assert metrics["last_success_age_seconds"] >= status["last_success_seconds"] > 0
    assert metrics["submission_records records"] == 5
    assert metrics["stage_workers infer"] == metrics["submissions queued"] == 1
    assert sum(metrics[f"bottleneck {name}"] for name in stages) == 1
    assert metrics["waiting"] == metrics["reload_failed"] == 0

    text = project.cli("status").stdout
    assert all(part in text for part in ("Daemon: up", "2 submissions", "0 of 5 records", "infer"))
    watcher = project.start("status", "--watch", "--json")
    watcher.wait_until(lambda: watcher.stdout.count("\n") > 1)
    watcher.process.terminate()
    watcher.finish(130)


@pytest.mark.parametrize("width", [40, 60, 80, 140])
def test_the_view_keeps_its_figures_whole_and_shows_a_name_as_text(width):
    counts = dict.fromkeys(COUNTS, 1_234_567) | {"records": 12_345_678}
    name = "[red]\x1b[2J" + "long" * 40
    entry = {"id": 10_000, "state": "running", "created": 0, "inputs": [name], **counts}
    shares = dict.fromkeys(("busy", "starved", "blocked", "queue_fill"), 1.0)
    gpu = {"memory_total_bytes": 80 * 2**30, "memory_free_bytes": 20 * 2**30}
    status = {
        "daemon": {"running": False},
        "backlog": 1,
        "oldest_waiting_seconds": 7200,
        "last_success_seconds": 9000,
        "open_failures": 3,
        "submissions": [entry | {"unserved": False, "error": None}],
        "runs": [],
        "stages": [{"name": "preprocess", "workers": 128, **shares}],
        "devices": [{"name": "GPU 0", "batch_size": 512, "streams": 2, **gpu}],
        "records_per_second": 5000.0,
        "seconds_left": 600,
        "waiting_for": None,
        "bottleneck": "preprocess",
    }
    console = Console(width=width, markup=False, color_system=None)
    with console.capture() as captured:
        console.print(view(status, width))
    text = captured.get()
    assert "\x1b" not in text
    assert all(part in " ".join(text.split()) for part in ("60 GiB of 80 GiB", "10 min left"))
    assert text.splitlines()[-1].split()[:4] == ["10000", "running", "12,345,678", "1,234,567"]
    assert ("[red]" in text) == (width >= 80)
