"""The state of a state folder, as `status` and the metrics give it."""

import time
from typing import Any

from pipeline.state.ledger import Entry, Ledger
from pipeline.state.presence import present, serves, with_true_state

_OF_DAEMON = "pid", "job", "collection", "activity", "reload_error"


def status_of(ledger: Ledger) -> dict[str, Any]:
    everyone = present(ledger.state)
    daemon = next((who for who in everyone if who["kind"] in ("daemon", "sync")), {})
    working = {who["run"]: who for who in everyone if "run" in who}
    shown = next(iter(working.values()), daemon)
    runs: list[dict[str, Any]] = []
    submissions: list[dict[str, Any]] = []
    for entry in ledger.entries():
        listed = runs if entry.kind == "run" else submissions
        listed.append(_described(entry, working.get(entry.id), everyone))
    waiting = [each for each in submissions if each["state"] in ("queued", "running")]
    latest = ledger.latest()
    last_success = ledger.last_success()
    return {
        "daemon": {
            "running": bool(daemon),
            **{name: daemon.get(name) for name in _OF_DAEMON},
        },
        "sync": next((who["sync"] for who in everyone if "sync" in who), None),
        "calls": next((who["calls"] for who in everyone if "calls" in who), None),
        "backlog": len(waiting),
        "oldest_waiting_seconds": round(time.time() - waiting[0]["created"], 1) if waiting else 0,
        "last_success_seconds": last_success and round(time.time() - last_success, 1),
        "open_failures": ledger.count_failures(),
        "submissions": submissions,
        "runs": runs,
        "stages": shown.get("stages", []),
        "devices": shown.get("devices", []),
        "remote": shown.get("remote"),
        "records_per_second": shown.get("records_per_second", 0.0),
        "seconds_left": shown.get("seconds_left"),
        "waiting_for": shown.get("waiting_for"),
        "bottleneck": shown.get("bottleneck") or (latest and latest.summary.bottleneck),
    }


def _described(
    entry: Entry, live: dict[str, Any] | None, everyone: list[dict[str, Any]]
) -> dict[str, Any]:
    entry = with_true_state(entry, everyone)
    has_daemon = any(serves(who, entry.request.job) for who in everyone)
    return {
        "id": entry.id,
        "state": entry.state,
        **entry.summary.as_json(),
        **(live["counts"] if live and entry.state == "running" else {}),
        "inputs": ["(retry)"] if entry.request.retry is not None else entry.request.names,
        "created": entry.created,
        "started": entry.started,
        "finished": entry.finished,
        "error": entry.error,
        "unserved": entry.state == "queued" and not has_daemon,
    }
