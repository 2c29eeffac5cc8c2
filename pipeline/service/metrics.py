"""The figures of `status`, for Prometheus."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pipeline.core.errors import UsageError
from pipeline.core.summary import COUNTS
from pipeline.service.calls.listeners import host_and_port
from pipeline.service.status import status_of
from pipeline.state.folder import StateFolder
from pipeline.state.ledger import Ledger

_STATES = "queued", "running", "done", "failed", "cancelled"
# By a figure's key in the status: its gauge's name and help text.
_OVERALL = {
    "backlog": ("backlog_submissions", "Submissions that are queued or running."),
    "oldest_waiting_seconds": (
        "oldest_waiting_age_seconds",
        "Age of the oldest submission that is queued or running.",
    ),
    "last_success_seconds": ("last_success_age_seconds", "Time since a submission last finished."),
    "open_failures": ("open_failures", "Failed records that no later run has closed."),
    "records_per_second": ("records_per_second", "Rate of the running submission."),
    "seconds_left": ("time_left_seconds", "Estimated time left for the running submission."),
}
_BY_STAGE = {
    "workers": ("stage_workers", "Tasks that the stage may work on at once."),
    "busy": ("stage_busy_ratio", "Share of the time at work."),
    "starved": ("stage_starved_ratio", "Share of the time with no input."),
    "blocked": ("stage_blocked_ratio", "Share of the time with no room for output."),
    "queue_fill": ("queue_fill_ratio", "Fill of the queue in front of the stage."),
}
_BY_DEVICE = {
    "batch_size": ("device_batch_items", "Recent mean batch size."),
    "streams": ("device_streams", "Batches that may run at once."),
    "memory_total_bytes": ("device_memory_total_bytes", "The GPU's memory."),
    "memory_free_bytes": ("device_memory_free_bytes", "The GPU's free memory."),
}

_OF_CALLS = {
    "per_second": ("calls_per_second", "Rate of calls over the last ten seconds."),
    "median_seconds": ("call_median_seconds", "Median time of a call in the last ten seconds."),
    "p99_seconds": ("call_p99_seconds", "99th percentile of call times in the last ten seconds."),
    "waiting": ("call_waiting_records", "Records of calls that are accepted but not yet answered."),
    "answered": ("calls_answered", "Calls answered since the start."),
    "refused": ("calls_refused", "Calls refused with status 429 since the start."),
}
_OF_REMOTE = {
    "calls_at_once": ("remote_calls_allowed", "Calls that the remote model may get at once."),
    "in_flight": ("remote_calls_in_flight", "Calls that the remote model has yet to answer."),
    "refused": ("remote_calls_refused", "Calls that ended in RetryLater since the worker began."),
}
_OF_SYNC = {"lag_seconds": ("sync_lag_seconds", "How far the results may be behind the source.")}


class Metrics(Collector):
    def __init__(self, state: StateFolder, address: str) -> None:
        self._state, self.address = state, address
        registry = CollectorRegistry()
        registry.register(self)
        host, port = host_and_port(address)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except (OSError, OverflowError) as error:
            raise UsageError(
                f"Cannot listen on daemon.metrics_address {address}: {error}."
            ) from None

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with contextlib.closing(Ledger(self._state)) as ledger:
            status = status_of(ledger)
        groups = [
            (status, _OVERALL),
            (status["calls"], _OF_CALLS),
            (status["sync"], _OF_SYNC),
            (status["remote"], _OF_REMOTE),
        ]
        for figures, gauges in groups:
            for key, (name, text) in gauges.items():
                if figures and figures[key] is not None:
                    yield GaugeMetricFamily(f"pipeline_{name}", text, figures[key])
        waiting = status["waiting_for"] is not None
        yield GaugeMetricFamily(
            "pipeline_waiting", "1 while waiting for MongoDB, a GPU or a remote model.", waiting
        )
        stale = status["daemon"]["reload_error"] is not None
        yield GaugeMetricFamily("pipeline_reload_failed", "1 if the last reload failed.", stale)
        stages, devices = status["stages"], status["devices"]
        for key, (name, text) in _BY_STAGE.items():
            yield _labelled(name, text, "stage", ((each["name"], each[key]) for each in stages))
        for key, (name, text) in _BY_DEVICE.items():
            values = ((f"{n}: {each['name']}", each[key]) for n, each in enumerate(devices))
            yield _labelled(name, text, "device", values)
        slowest = ((each["name"], each["name"] == status["bottleneck"]) for each in stages)
        yield _labelled("bottleneck", "1 for the slowest stage.", "stage", slowest)
        states = [each["state"] for each in status["submissions"]]
        tally = ((state, states.count(state)) for state in _STATES)
        yield _labelled("submissions", "Submissions within keep_days.", "state", tally)
        started = [each for each in status["submissions"] if each["started"]]
        started.sort(key=lambda each: each["started"])
        counts = [(name, started[-1][name]) for name in COUNTS] if started else []
        text = "Records of the running or the latest submission, by outcome."
        yield _labelled("submission_records", text, "count", counts)


def _labelled(
    name: str, text: str, label: str, values: Iterable[tuple[str, Any]]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"pipeline_{name}", text, labels=[label])
    for labelled, value in values:
        family.add_metric([labelled], float(value))
    return family
