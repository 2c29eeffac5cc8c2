"""The `with` blocks that a call is made in. While a record waits, others would run inside them."""

import asyncio
import contextlib
import dis
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from pipeline.definition.batched.changes import is_named_load, start_of

# torch's blocks are carried by `Modes`. The last two names are what its decorators enter.
_HARMLESS = {
    *("nullcontext", "open", "suppress"),
    *("autocast", "inference_mode", "no_grad", "set_grad_enabled"),
    *("autocast_instance", "ctx_factory"),
}
_DEVICES = "cpu", "cuda"
_MOST_SITES = 2**12
# By the code's id, as its hash is slow. Each holds its code, so that the id is not reused.
_sites: dict[tuple[int, int], tuple[CodeType, str]] = {}

# torch's state for a thread: inference mode, gradients, and each device's autocast type or False.
Modes = tuple[Any, ...]


def modes() -> Modes:
    if not (torch := sys.modules.get("torch")):
        return ()
    return (
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )


@contextlib.contextmanager
def under(wanted: Modes) -> Iterator[None]:
    """Unlike torch's own blocks, these may end in any order: each restores all that it found."""
    if not wanted or wanted == (before := modes()):
        yield
        return
    torch = sys.modules["torch"]

    def apply(state: Modes) -> None:
        torch._C._set_grad_enabled(state[1])
        for device, dtype in zip(_DEVICES, state[2:], strict=True):
            torch.set_autocast_enabled(device, bool(dtype))
            if dtype:
                torch.set_autocast_dtype(device, dtype)
        torch.clear_autocast_cache()  # It holds weights in the type of whoever came first.

    try:
        with torch._C._InferenceMode(wanted[0]):
            apply(wanted)
            yield
    finally:
        apply(before)


def running_loop() -> object:
    """A thread can run only one event loop, so no record may wait inside a loop of its own."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def unknown_block(frame: FrameType | None, outermost: CodeType | None = None) -> str:
    """Where the innermost block is that may not be left open, or ""."""
    while frame is not None and frame.f_code is not outermost:
        code, site = frame.f_code, (id(frame.f_code), frame.f_lasti)
        if (known := _sites.get(site)) is None:
            if len(_sites) > _MOST_SITES:
                _sites.clear()
            known = _sites[site] = code, _unknown_block(code, frame.f_lasti)
        if place := known[1]:
            return place
        frame = frame.f_back
    return ""


def _unknown_block(code: CodeType, offset: int) -> str:
    bytecode: Any = dis.Bytecode(code)
    steps, entries = list(bytecode), bytecode.exception_entries
    exits = {each.offset - 2 for each in steps if each.opname == "WITH_EXCEPT_START"}
    for _ in entries:  # From handler to enclosing handler, as an exception would go.
        offset = next((each.target for each in entries if each.start <= offset < each.end), -1)
        if offset in exits:
            body = min(each.start for each in entries if each.target == offset)
            before = [each for each in steps if each.offset < body]
            if _name_of_manager(before) not in _HARMLESS:
                return f"{Path(code.co_filename).name} line {before[-2].positions.lineno}"
    return ""


def _name_of_manager(steps: list[Any]) -> str:
    """The last name in `a.b` or `a.b(...)`. The last of the steps enters the block."""
    if steps[-1].is_jump_target:  # The expression chooses among several, as `a if b else c` does.
        return ""
    start = start_of(steps[-2])
    loads = [each for each in steps[:-1] if start_of(each) == start and is_named_load(each)]
    return str(loads[-1].argval) if loads else ""
