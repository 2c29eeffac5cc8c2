"""Push records through preprocess, lookup, infer and write, with nothing to tune."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.api import map, run, search, sync
    from pipeline.core.errors import (
        CannotFinish,
        PipelineError,
        RecordError,
        RetryLater,
        UsageError,
    )
    from pipeline.core.summary import Summary
    from pipeline.definition.batched.wrapper import batched
    from pipeline.definition.job import Job
    from pipeline.mongo.join import join
    from pipeline.records.stacking import stack
    from pipeline.service.calls.client import connect

__all__ = [
    "CannotFinish",
    "Job",
    "PipelineError",
    "RecordError",
    "RetryLater",
    "Summary",
    "UsageError",
    "batched",
    "connect",
    "join",
    "map",
    "run",
    "search",
    "stack",
    "sync",
]

# Imported on first use, because every command and every worker starts by importing this package.
_HOMES = {
    "CannotFinish": "core.errors",
    "Job": "definition.job",
    "PipelineError": "core.errors",
    "RecordError": "core.errors",
    "RetryLater": "core.errors",
    "Summary": "core.summary",
    "UsageError": "core.errors",
    "batched": "definition.batched.wrapper",
    "connect": "service.calls.client",
    "join": "mongo.join",
    "map": "api",
    "run": "api",
    "stack": "records.stacking",
    "search": "api",
    "sync": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"pipeline.{_HOMES[name]}"), name)
    return value
