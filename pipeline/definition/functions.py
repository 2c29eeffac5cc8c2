"""`Job.from_functions`: the four functions of a loop, as the hooks of a job."""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import GeneratorType
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.definition.code import is_async
from pipeline.definition.shipping import ship, unship
from pipeline.definition.snapshots import snapshot

Function = Callable[..., Any]

ATTRIBUTE = "__functions__"  # Of the job. No keyword of a user's has such a name.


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


class LoopFunctions:
    def __init__(self, functions: dict[str, Function | None], caller: dict[str, Any]) -> None:
        """`caller` holds the globals of the module that makes the job."""
        given = {hook: function for hook, function in functions.items() if function is not None}
        for hook, function in given.items():
            if not callable(function):
                raise UsageError(f"from_functions: {hook} must be a function, not {function!r}.")
            if is_async(function) and hook != "infer":
                raise UsageError(f"from_functions: {hook} is async, as only infer may be.")
        self._infer_is_async = is_async(given.get("infer"))
        self.steps = {hook: _Step(function) for hook, function in given.items()}
        self.source_files = [caller["__file__"]] if "__file__" in caller else []
        self.script_name = _module_name(caller)
        self._infer_takes_one = "infer" in given and _accepts_one_argument(given["infer"])

    def hooks(self) -> dict[str, Function]:
        names = [*self.steps, "load_model"] if "infer" in self.steps else self.steps
        hooks = {name: getattr(self, name) for name in names}
        return hooks | {"infer": self.infer_async} if self._infer_is_async else hooks

    def prepare(self) -> None:
        if "preprocess" in self.steps:
            _ = self.steps["preprocess"].function

    def load_model(self, device: str) -> None:
        _ = self.steps["infer"].function

    def preprocess(self, record: dict[str, Any]) -> Any:
        item = self.steps["preprocess"].function(record)
        # The loop handed a generator on whole; here it would split the record into parts.
        return list(map(snapshot, item)) if isinstance(item, GeneratorType) else item

    def lookup(self, db: Any, items: list[Any]) -> list[Any]:
        return self.for_infer(items, [self.steps["lookup"].function(item) for item in items])

    def for_infer(self, items: list[Any], found: list[Any]) -> list[Any]:
        """The loop's `infer` gets the item as well as what `lookup` found for it."""
        if "infer" not in self.steps:
            return found
        pairs = zip(items, found, strict=True)
        return [each if isinstance(each, BaseException) else (item, each) for item, each in pairs]

    def infer(self, items: list[Any]) -> list[Any]:
        return [self.steps["infer"].function(*self.infer_arguments(item)) for item in items]

    async def infer_async(self, items: list[Any]) -> list[Any]:
        return [await self.steps["infer"].function(*self.infer_arguments(each)) for each in items]

    def infer_arguments(self, item: Any) -> tuple[Any, ...]:
        if "lookup" in self.steps:
            return tuple(item)
        return (item,) if self._infer_takes_one else (item, None)

    def write(self, db: Any, documents: list[Any]) -> None:
        for result in documents:
            self.steps["write"].function(result)


def functions_of(job: object) -> LoopFunctions | None:
    return vars(job).get(ATTRIBUTE)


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
