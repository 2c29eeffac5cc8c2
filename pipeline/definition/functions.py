"""`Job.from_functions`: a per-record loop as a job."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import GeneratorType
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.definition.batched.joiner import Joiner
from pipeline.definition.job import HOOKS, Job
from pipeline.definition.shipping import ship, unship
from pipeline.definition.snapshots import snapshot

Function = Callable[..., Any]


class _Step:
    """A function that is unpacked on first use, so a model goes only where it is called."""

    def __init__(self, function: Function | None, packed: bytes = b"") -> None:
        self._function, self._packed = function, packed

    @property
    def function(self) -> Function:
        if self._function is None:
            self._function, self._packed = unship(self._packed), b""
        return self._function

    def __reduce__(self) -> tuple[Any, ...]:
        return _Step, (None, self._packed or ship(self._function))


class FunctionJob(Job):
    _one_at_a_time = True
    _writes_raw = True
    _steps: dict[str, _Step]
    _source_files: list[str]
    _infer_takes_one = False
    _script_name = ""  # If that is its name for want of another.

    @classmethod
    def of(
        cls,
        preprocess: Function | None,
        lookup: Function | None,
        infer: Function | None,
        write: Function | None,
        attributes: dict[str, Any],
    ) -> "FunctionJob":
        named = {"preprocess": preprocess, "lookup": lookup, "infer": infer, "write": write}
        given = {hook: function for hook, function in named.items() if function is not None}
        for hook, function in given.items():
            if not callable(function):
                raise UsageError(f"from_functions: {hook} must be a function, not {function!r}.")
        caller = sys._getframe(2).f_globals
        job = cls(**{"name": _module_name(caller), **attributes})
        job._script_name = "" if "name" in attributes else job.name
        job._steps = {hook: _Step(function) for hook, function in given.items()}
        job._source_files = [caller["__file__"]] if "__file__" in caller else []
        job._infer_takes_one = bool(infer and not lookup and _accepts_one_argument(infer))
        return job

    def _hooks(self) -> frozenset[str]:
        return frozenset(self._steps) | frozenset(hook for hook in HOOKS if hook in vars(self))

    def _prepare(self) -> None:
        if "preprocess" in self._steps:
            _ = self._steps["preprocess"].function

    def load_model(self, device: str) -> None:
        _ = self._steps["infer"].function

    def preprocess(self, record: dict[str, Any]) -> Any:
        step = self._steps.get("preprocess")
        item = step.function(record) if step else record
        # The loop handed a generator on whole; here it would split the record into parts.
        return list(map(snapshot, item)) if isinstance(item, GeneratorType) else item

    def lookup(self, db: Any, items: list[Any]) -> list[Any]:
        found = [self._steps["lookup"].function(item) for item in items]
        return list(zip(items, found, strict=True)) if "infer" in self._steps else found

    def infer(self, items: list[Any]) -> list[Any]:
        return [self._steps["infer"].function(*self._infer_arguments(item)) for item in items]

    def _infer_arguments(self, item: Any) -> tuple[Any, ...]:
        if "lookup" in self._steps:
            return tuple(item)
        return (item,) if self._infer_takes_one else (item, None)

    def write(self, db: Any, documents: list[Any]) -> None:
        for result in documents:
            self._steps["write"].function(result)


def joiner_for(
    job: Job, hook: str, is_shared: Callable[[BaseException], bool], warn: Callable[[str], None]
) -> Joiner | None:
    """What runs the hook in the job's place, if it is one whose batched calls can be joined."""
    if not isinstance(job, FunctionJob) or hook in vars(job):
        return None
    if hook not in job._steps.keys() & {"lookup", "infer"}:
        return None
    function = job._steps[hook].function
    if hook == "infer":
        return Joiner(function, job._infer_arguments, is_shared, warn)
    return Joiner(function, lambda item: (item,), is_shared, warn, pairs="infer" in job._steps)


def _module_name(module: dict[str, Any]) -> str:
    if "__file__" in module:
        return Path(module["__file__"]).stem.replace(".", "_")
    return str(module["__name__"]).strip("_")


def _accepts_one_argument(function: Function) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        return False
    return True
