"""Watches what the records share: the globals, attributes, buffers and locks that their code names.

Records can take turns only while none of it changes.
"""

import contextlib
import dis
import functools
import inspect
import sys
import threading
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextvars import ContextVar, copy_context
from itertools import pairwise
from types import (
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from pipeline.definition.batched import changes
from pipeline.definition.batched.readings import Readings
from pipeline.definition.batched.wrapper import Batched
from pipeline.definition.code import library_folders, with_inner_code

_LEAVES = {str, int, float, bool, bytes, type(None)}
_MOST_OBJECTS = 3_000
# Their objects are all state: locks, semaphores, queues, namespaces, the environment.
_TRANSPARENT = {"argparse", "multiprocessing.synchronize", "os", "queue", "threading", "types"}
# Each changes what the whole process shares, where no one can watch it.
_UNWATCHABLE = {"chdir", "manual_seed", "seed", "seed_everything", "set_random_seed", "set_seed"}
_INSIDE_MODELS = {"_modules", "call", "forward"}
_IS_HELD = "_is_owned", "_is_mine", "locked"  # Each kind of lock has one of these methods.
# The attributes through which an object of each type leads to further code.
_LINKS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    type([].append): ("__self__",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
}


class Watch:
    """For one thread, since a `threading.local` and an RLock look different from each."""

    def __init__(self, function: Any, wrapped: Collection[Any]) -> None:
        """`wrapped` are the batched functions. What only they name is theirs to change."""
        found = _reach([function, *copy_context().values()], function, set(), skip=wrapped)
        self.readings = found.readings
        self.unwatchable = found.unwatchable or found.foreseen_change()
        # Calls may differ in these, because no batched function reads them.
        self.private_variables = found.variables and (
            found.variables - _reach(wrapped, function, _INSIDE_MODELS, skip=()).variables
        )


def readings_of(batched_function: Any, caller: Any) -> Readings:
    """The state that a batched function's own code names."""
    return _reach([batched_function], caller, set(), skip=()).readings


def _reach(roots: Iterable[Any], caller: Any, names: set[str], skip: Collection[Any]) -> "_Walk":
    # Code found late may name attributes of an object that was found early.
    while (walk := _Walk(roots, caller, names, skip)).names != names:
        names = walk.names
    return walk


class _Walk:
    """Goes from a function to all that it names, as far as the user's own code goes."""

    def __init__(
        self, roots: Iterable[Any], caller: Any, names: set[str], skip: Collection[Any]
    ) -> None:
        self.names = names | {"training"}  # torch's train() and eval() set it.
        self.readings = Readings()
        self.variables: set[ContextVar[Any]] = set()
        self.unwatchable = ""  # It completes a sentence about the function, such as "calls seed".
        self._own_functions: list[FunctionType] = []
        self._receivers: dict[FunctionType, Any] = {}  # For each method, a shared `self`.
        self._of_libraries: list[tuple[str, Any]] = []
        self._models = [getattr(each, "__self__", each) for each in skip]
        caller = inspect.unwrap(caller) if type(caller) is FunctionType else caller
        self._own_package = _package(caller) if type(caller) is FunctionType else "__main__"
        self._bound: dict[tuple[int, str], object] = {}  # It holds them, so that no id is reused.
        self._queue = deque(("", root) for root in roots)
        seen = {id(each): each for fn in skip for each in _code_behind(fn)}
        while self._queue and len(seen) < _MOST_OBJECTS:
            name, value = self._queue.popleft()
            if type(value) not in _LEAVES and id(value) not in seen:
                seen[id(value)] = value
                # Another thread may be changing it, and a proxy may raise anything.
                with contextlib.suppress(Exception):
                    self._visit(name, value)

    def foreseen_change(self) -> str:
        """What the code may change in some branch, whether or not a record has taken it yet."""
        attributes: set[str] = set()
        for function in self._own_functions:
            if name := changes.of_shared_values(function, self._receivers.get(function)):
                return f"changes {name}, which the records share"
            attributes |= changes.stored_attributes(function.__code__)
        for name, value in self._of_libraries:
            for attribute in sorted(attributes):
                if inspect.isdatadescriptor(getattr(type(value), attribute, None)):
                    return f"may set {name or type(value).__name__}.{attribute}, a shared property"
        return ""

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)
        if kind is Batched:  # Its attributes are those of the model that it wraps.
            return self._attributes(name, value.__wrapped__)
        path = name.split(".")
        is_spelled_out = len(path) == 1 or ".".join(path[-2:]) in self.names
        if path[-1] in _UNWATCHABLE and is_spelled_out and callable(value):
            self.unwatchable = f"calls {name}, which affects every record"
        if kind is GeneratorType:
            self.unwatchable = f"uses the generator {name}, which the records share"
        if kind is ContextVar:
            self.variables.add(value)
        elif kind.__module__ in ("_thread", "_multiprocessing") and hasattr(value, "acquire"):
            is_held = next(filter(None, (getattr(value, each, None) for each in _IS_HELD)))
            self.readings.add_lock(name, is_held)
        elif kind is FunctionType:
            self._function(value)
        elif changes.is_array(value):
            self.readings.add_array(name, value)
        elif issubclass(kind, changes.CONTAINERS):
            self._queue += [(name, each) for each in self.readings.add_container(name, value)]
        elif not (isinstance(value, type | ModuleType) or self._is_own(value)):
            self._of_libraries.append((name, value))
            if not (callable(value) or any(value is each for each in self._models)):
                self.readings.add_opaque(name, value)
        for link in _LINKS.get(kind, ()):
            self._queue.append((name, getattr(value, link)))
        self._attributes(name, value)

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        is_own = self._is_own(function)
        if is_own:
            names, imported = _names_and_imports(code)
            self.names |= names
            self._own_functions.append(function)
            self._queue += [(each, sys.modules.get(each)) for each in imported]
            self._namespace("", function.__globals__, names)
            self._queue.append(("a default argument", function.__defaults__))
            self._queue.append(("a default argument", function.__kwdefaults__))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is empty.
                if is_own:
                    self._bind(name, functools.partial(getattr, cell, "cell_contents"))
                elif callable(cell.cell_contents):  # A library's decorator, around the user's code.
                    self._queue.append((name, cell.cell_contents))

    def _attributes(self, name: str, value: Any) -> None:
        kind, prefix = type(value), f"{name}." if name else ""
        if isinstance(value, ModuleType) and not self._is_own(value):
            self._queue += [(prefix + each, vars(value)[each]) for each in self._named(vars(value))]
            return
        own = vars(value) if kind.__dictoffset__ or issubclass(kind, threading.local) else {}
        names = {*own} if kind.__module__ in _TRANSPARENT else self.names | {"__wrapped__"}
        grows = kind.__module__ in (*_TRANSPARENT, "_thread") or self._is_own(value)
        self._namespace(prefix, own, names, grows)
        for owner in (value if isinstance(value, type) else kind).__mro__:
            if self._is_own(owner):
                special = {each for each in vars(owner) if each.startswith("__")} - {"__init__"}
                members = [(prefix + each, vars(owner)[each]) for each in special]
                self._queue += [each for each in members if type(each[1]) is FunctionType]
                self._namespace(prefix, vars(owner), self.names, grows=False)
                for each in [] if isinstance(value, type) else self._named(vars(owner)):
                    member = vars(owner)[each]
                    if type(member) is MemberDescriptorType:
                        self._bind(prefix + each, functools.partial(getattr, value, each, None))
                    elif type(member) is FunctionType and each != "__init__":
                        self._receivers[member] = value

    def _namespace(
        self, prefix: str, space: Mapping[str, Any], names: set[str], grows: bool = True
    ) -> None:
        for each in sorted(names & space.keys()):
            if (id(space), each) not in self._bound:
                self._bound[id(space), each] = space
                self._bind(prefix + each, functools.partial(space.get, each))
        if grows and (id(space), "") not in self._bound:
            self._bound[id(space), ""] = space
            self.readings.add_size(prefix.rstrip(".") or "a global", space)

    def _bind(self, name: str, read: Any) -> None:
        self._queue.append((name, self.readings.add_binding(name, read)))

    def _named(self, space: Mapping[str, Any]) -> list[str]:
        return sorted(self.names & space.keys())

    def _is_own(self, value: Any) -> bool:
        """Whether it is the user's code, or an instance of it."""
        if not isinstance(value, FunctionType | ModuleType | type):
            value = type(value)
        if (package := _package(value)) in (self._own_package, "__main__"):
            return True
        if type(value) is FunctionType:
            file = value.__code__.co_filename
        else:
            file = getattr(sys.modules.get(package), "__file__", None) or "<frozen"
        return package != "pipeline" and not file.startswith((*library_folders(), "<frozen"))


@functools.lru_cache(1024)
def _names_and_imports(code: CodeType) -> tuple[set[str], set[str]]:
    """The names include pairs, as "random.seed", to tell that from "options.seed"."""
    names, imported = set[str](), set[str]()
    for each in with_inner_code(code):
        steps = list(dis.get_instructions(each))
        names |= {f"{a.argval}.{b.argval}" for a, b in pairwise(steps) if b.opcode in dis.hasname}
        names |= {*each.co_names}
        imported |= {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    return names, imported


def _package(value: Any) -> str:
    if type(value) is FunctionType:  # A decorator's wrapper claims the module of what it wraps.
        return str(value.__globals__.get("__name__")).partition(".")[0]
    return str(value.__name__ if isinstance(value, ModuleType) else value.__module__).split(".")[0]


def _code_behind(fn: Any) -> list[Any]:
    inner = getattr(fn, "__func__", fn)
    return [inner if type(inner) is FunctionType else vars(type(fn)).get("__call__")]
