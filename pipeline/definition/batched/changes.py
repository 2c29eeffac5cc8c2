"""Finds, in a function's bytecode, the statements that overwrite something shared.

A watch sees a change only once it has happened, and by then other records are under way. So a
function that could make one, even in a rare branch, never takes turns. Filling a cache and loading
a model on first use are let through, as they overwrite nothing.
"""

import contextlib
import dis
import functools
import inspect
import sys
from collections import deque
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from pipeline.definition.code import with_inner_code

CONTAINERS = dict, list, tuple, set, deque, bytearray
_OVERWRITING_METHODS = {
    *("clear", "discard", "fill", "fill_", "insert", "move_to_end", "pop", "popitem", "popleft"),
    *("remove", "reverse", "rotate", "sort", "subtract", "update", "copy_", "zero_", "add_"),
}
_TESTS = "POP_JUMP", "JUMP_IF", "IS_OP", "CONTAINS_OP", "TO_BOOL", "UNARY_NOT"
_LOADS_NONE = "LOAD_CONST", None
_TESTING_NAMES = {"NameError", "AttributeError", "hasattr", "globals"}


class _Statement(NamedTuple):
    path: tuple[str, ...]  # Of what is changed, as ("self", "cache") for `self.cache[key] = 1`.
    action: str  # "assign", "assign item", "overwrite" or "call".
    is_lazy: bool = False  # It seems to run only for what has no value yet.


def is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, (np.ndarray, torch.Tensor) if torch else np.ndarray)


def start_of(step: dis.Instruction) -> object:
    """In `a.b[c].d`, the steps that load `a`, `b` and `d` all start at the same place."""
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def is_named_load(step: dis.Instruction) -> bool:
    is_load = step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST"
    return is_load and isinstance(step.argval, str)


def stored_attributes(code: CodeType) -> set[str]:
    steps = (step for each in with_inner_code(code) for step in dis.get_instructions(each))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def of_shared_values(function: FunctionType, receiver: Any) -> str:
    """The name of one that it may overwrite, or "". A method's `receiver` is a shared `self`."""
    code = function.__code__
    local = {name for each in with_inner_code(code) for name in each.co_varnames + each.co_cellvars}
    shared = {name: function.__globals__.get(name) for name in _globals_in(code) - local}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is empty.
            shared[name] = cell.cell_contents
    if receiver is not None and code.co_argcount:
        shared[code.co_varnames[0]] = receiver
    for path, action, is_lazy in (x for each in with_inner_code(code) for x in _statements(each)):
        if path[0] not in shared:
            continue
        target = shared[path[0]]
        for name in path[1:]:
            target = inspect.getattr_static(target, name, None)
        is_harmless = {
            "assign": is_lazy,
            "assign item": is_lazy and isinstance(target, dict),
            "overwrite": False,
            "call": not (isinstance(target, CONTAINERS) or is_array(target)),
        }[action]
        if not is_harmless:
            return ".".join(path)
    return ""


def _globals_in(code: CodeType) -> set[str]:
    steps = (step for each in with_inner_code(code) for step in dis.get_instructions(each))
    return {step.argval for step in steps if step.opname.endswith("_GLOBAL")}


@functools.lru_cache(1024)
def _statements(code: CodeType) -> list[_Statement]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    aliases: dict[str, tuple[str, ...]] = {}  # As after `short = some.shared.value`.
    found: list[_Statement] = []
    for at, step in enumerate(steps):
        verb, _, place = step.opname.partition("_")
        is_store = verb in ("STORE", "DELETE")
        is_method = step.opname in ("LOAD_METHOD", "LOAD_ATTR")
        if not (is_store or (is_method and step.argval in _OVERWRITING_METHODS)):
            continue
        if place == "FAST":
            if is_named_load(steps[at - 1]):
                aliases[step.argval] = _path_before(steps, at, steps[at - 1], aliases)[0]
            continue
        path, first = _path_before(steps, at, step, aliases)
        # The new value is made from the old one, as in `n += 1` or `n = n + 1`.
        is_update = steps[at - 1].opname == "SWAP" or steps[first - 1].opname == "BINARY_OP"
        if place in ("GLOBAL", "DEREF", "ATTR") and is_store:
            path = (*path, step.argval) if path or place != "ATTR" else ()
        if not path:
            continue
        if not is_store:
            found.append(_Statement(path, "call"))
        elif verb == "DELETE" or is_update:
            found.append(_Statement(path, "overwrite"))
        else:
            found.append(_Statement(path, "assign item" if place == "SUBSCR" else "assign"))
    tested = _tested_names(steps)
    # One test may guard several assignments, and a function of no arguments cannot see the record.
    is_lazy = (
        any(each.path[-1] in tested for each in found)
        or not _TESTING_NAMES.isdisjoint(code.co_names)
        or code.co_varnames[: code.co_argcount] in ((), ("self",))
    )
    fills_a_cache = "KeyError" in code.co_names
    return [
        each._replace(is_lazy=is_lazy or (fills_a_cache and each.action == "assign item"))
        for each in found
    ]


def _path_before(
    steps: list[dis.Instruction],
    end: int,
    last: dis.Instruction,
    aliases: dict[str, tuple[str, ...]],
) -> tuple[tuple[str, ...], int]:
    """The names in the expression that starts where `last` does, and its first step's place."""
    places = [
        at
        for at in range(end)
        if is_named_load(steps[at]) and start_of(steps[at]) == start_of(last)
    ]
    if not places or last.opname in ("STORE_GLOBAL", "STORE_DEREF"):
        return (), end
    root, *attributes = (str(steps[at].argval) for at in places)
    return (*aliases.get(root, (root,)), *attributes), places[0]


def _tested_names(steps: list[dis.Instruction]) -> set[str]:
    """Those in `if not a`, `a is None`, `a or b`, `key in a` or `a.get(key)`."""
    telling = (x for x in steps if x.opname != "COPY" and (x.opname, x.argval) != _LOADS_NONE)
    return {
        step.argval
        for step, following in pairwise(telling)
        if is_named_load(step)
        and (following.opname.startswith(_TESTS) or following.argval == "get")
    }
