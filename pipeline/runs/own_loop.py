"""An event loop for an async `infer` in the caller's own process."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pipeline.definition.built_in import BuiltIn


@contextlib.contextmanager
def own_loop(built_in: BuiltIn | None) -> Iterator[Callable[[Any], Any]]:
    """Gives a function that runs a coroutine to its end, always on the same loop."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    try:
        yield lambda coroutine: _outside_any_loop(lambda: runner.run(coroutine))
    finally:
        if built_in:
            _outside_any_loop(lambda: runner.run(built_in.close()))
        _outside_any_loop(runner.close)


def _outside_any_loop(call: Callable[[], Any]) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # A notebook's thread already runs a loop, and can run no second one.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(call).result()
    return call()
