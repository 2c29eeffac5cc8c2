"""Each worker gets a copy of a random generator that was made at import, and so the same stream."""

import sys
import types
from collections.abc import Iterator
from typing import Any

from pipeline.core import log
from pipeline.definition.batched.wrapper import unwrapped
from pipeline.definition.code import library_folders, names_in
from pipeline.definition.functions import functions_of
from pipeline.definition.job import Job

_GENERATORS = {
    ("numpy", "Generator"),
    ("numpy", "RandomState"),
    ("random", "Random"),
    ("torch", "Generator"),
}
_RECORD_HOOKS = "preprocess", "preprocess_batch", "lookup", "infer", "write"


def reseed_libraries() -> None:
    """After a fork. Python's own `random` does this by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def warn_of_shared_randomness(job: Job | type[Job]) -> None:
    functions = functions_of(job)
    steps = [step.function for step in functions.steps.values()] if functions else []
    hooks = [getattr(job, name) for name in _RECORD_HOOKS]
    if name := next(_generators(job, [*hooks, *steps]), None):
        log.warn(
            f"the random generator {name} is made once and copied into every worker, so they all "
            "draw the same numbers. Make it in a cached_property or for each record, as in "
            'np.random.default_rng(record["id"]).'
        )


def _generators(job: Any, functions: list[Any]) -> Iterator[str]:
    """The names of those that the functions reach, as far as the user's own code goes."""
    seen = set()
    while functions:
        function = unwrapped(functions.pop())
        function = getattr(function, "__func__", function)
        if not isinstance(function, types.FunctionType) or function in seen:
            continue
        seen.add(function)
        code = function.__code__
        if code.co_filename.startswith(library_folders()):
            continue
        names = names_in(code)
        owners = [job, *(job if isinstance(job, type) else type(job)).__mro__]
        scopes = [function.__globals__, *map(vars, owners)]
        modules = (function.__globals__.get(name) for name in names)
        scopes += [vars(each) for each in modules if isinstance(each, types.ModuleType)]
        reached = [(name, scope[name]) for scope in scopes for name in names if name in scope]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if "empty" not in repr(cell):
                reached.append((name, cell.cell_contents))
        for name, value in reached:
            if (str(type(value).__module__).partition(".")[0], type(value).__name__) in _GENERATORS:
                yield name
            functions.append(value)
