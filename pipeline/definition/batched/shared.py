"""Watches what the records share: the globals, attributes, buffers and locks that their code names.

Records can take turns only while none of it changes. What a library keeps to itself is not seen.
"""

import contextlib
import dis
import functools
import inspect
import operator
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from itertools import islice, pairwise
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from pipeline.definition.batched.wrapper import Batched
from pipeline.definition.randomness import libraries

_LEAVES = {str, int, float, bool, bytes, type(None)}
_MOST_OBJECTS = 3_000
# What is read at every turn must cost about a microsecond; the rest is read a few times a batch.
_MOST_QUICK_READS, _QUICK_ENTRIES, _QUICK_BYTES = 96, 16, 2**11
_MOST_ENTRIES, _MOST_BYTES = 2**10, 2**20  # Of anything larger, a sample is read.
# Their objects are all state: locks, semaphores, queues, namespaces, the environment.
_TRANSPARENT = {"argparse", "multiprocessing.synchronize", "os", "queue", "threading", "types"}
# Each changes what the whole process shares, where no one can watch it.
_UNWATCHABLE = {"chdir", "manual_seed", "seed", "seed_everything", "set_random_seed", "set_seed"}
_INSIDE_MODELS = {"_modules", "call", "forward"}

Read = Callable[[], object]


class _Reads:
    """What some reads gave, to be compared with what they give later."""

    def __init__(self, same: Callable[[Any, Any], Any]) -> None:
        self._same = same
        self.names: list[str] = []
        self._reads: list[Read] = []
        self._values: list[object] = []

    def add(self, name: str, read: Read, value: object) -> None:
        self.names.append(name)
        self._reads.append(read)
        self._values.append(value)

    def __iter__(self) -> Iterator[tuple[str, Read, object]]:
        return zip(self.names, self._reads, self._values, strict=True)

    def changed(self) -> str:
        try:
            if all(map(self._same, map(operator.call, self._reads), self._values)):
                return ""
        except (LookupError, AttributeError, RuntimeError, ValueError):  # It has gone.
            pass
        for name, read, value in self:
            with contextlib.suppress(LookupError, AttributeError, RuntimeError, ValueError):
                if self._same(read(), value):
                    continue
            return name
        return ""


class Watch:
    """For one thread, since a `threading.local` and an RLock look different from each."""

    def __init__(self, function: Any, wrapped: Collection[Any], suspects: Collection[str]) -> None:
        """`wrapped` are the batched functions. What only they name is theirs to change.
        `suspects` are the names of what is read at every turn, whatever that costs.
        """
        found = _reach([function], set(), skip=wrapped)
        self._bindings, self._contents = found.bindings, found.contents
        self._slow = found.slow
        for each in found.slow:
            if each[0] in suspects:
                self._contents.add(*each)
        self.unwatchable = found.unwatchable
        # Calls may differ in these, because no batched function reads them.
        self.private_variables = found.variables and (
            found.variables - _reach(wrapped, _INSIDE_MODELS, skip=()).variables
        )

    def changed(self, thoroughly: bool = True) -> str:
        """The name of something that is no longer as it was, or ""."""
        name = self._contents.changed() or self._bindings.changed()
        return name or (self._slow.changed() if thoroughly else "")


def _reach(roots: Iterable[Any], names: set[str], skip: Collection[Any]) -> "_Walk":
    # Code found late may name attributes of an object that was found early.
    while (walk := _Walk(roots, names, skip)).names != names:
        names = walk.names
    return walk


class _Walk:
    def __init__(self, roots: Iterable[Any], names: set[str], skip: Collection[Any]) -> None:
        self.names = names | {"training"}  # torch's train() and eval() set it.
        self.bindings = _Reads(operator.is_)
        self.contents, self.slow = _Reads(operator.eq), _Reads(operator.eq)
        self.variables: set[ContextVar[Any]] = set()
        self.unwatchable = ""
        functions = (inspect.unwrap(each) for each in roots if type(each) is FunctionType)
        self._own_packages = {_package(each) for each in functions if type(each) is FunctionType}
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

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)
        if kind is Batched:  # Its attributes are those of the model that it wraps.
            return self._attributes(name, value.__wrapped__)
        path = name.split(".")
        is_spelled_out = len(path) == 1 or ".".join(path[-2:]) in self.names
        if path[-1] in _UNWATCHABLE and is_spelled_out and callable(value):
            self.unwatchable = name
        if kind is ContextVar:
            self.variables.add(value)
        elif kind.__module__ in ("_thread", "_multiprocessing") and hasattr(value, "acquire"):
            held = next(filter(None, (getattr(value, each, None) for each in _HELD)))
            self.contents.add(name, held, False)
        elif kind is FunctionType:
            self._function(value)
        elif issubclass(kind, _tensor_types()):
            self._array(name, value)
        elif issubclass(kind, dict | list | tuple | set | deque | bytearray):
            self._container(name, value)
        for link in _LINKS.get(kind, ()):
            self._queue.append((name, getattr(value, link)))
        self._attributes(name, value)

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        is_own = self._is_own(function)
        if is_own:
            names, imported = _names_and_imports(code)
            self.names |= names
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
                for each in self._named(vars(owner)):
                    if type(vars(owner)[each]) is MemberDescriptorType and owner is not value:
                        self._bind(prefix + each, functools.partial(getattr, value, each, None))

    def _namespace(
        self, prefix: str, space: Mapping[str, Any], names: set[str], grows: bool = True
    ) -> None:
        for each in sorted(names & space.keys()):
            if (id(space), each) not in self._bound:
                self._bound[id(space), each] = space
                self._bind(prefix + each, functools.partial(space.get, each))
        if grows and (id(space), "") not in self._bound:
            self._bound[id(space), ""] = space
            self._content(prefix.rstrip(".") or "a global", space.__len__, quick=True)

    def _container(self, name: str, value: Any) -> None:
        def entries() -> list[Any]:
            if isinstance(value, dict):
                return [*islice(value, _MOST_ENTRIES), *islice(value.values(), _MOST_ENTRIES)]
            return list(islice(value, _MOST_ENTRIES))

        held = entries()
        self._queue += [(name, each) for each in held[-4 * _QUICK_ENTRIES :]]
        if not isinstance(value, tuple):
            self._content(name, value.__len__, quick=True)
            self._content(
                name,
                lambda: len(now := entries()) == len(held) and all(map(operator.is_, now, held)),
                quick=len(value) <= _QUICK_ENTRIES,
            )

    def _array(self, name: str, array: Any) -> None:
        if not isinstance(array, np.ndarray):
            if not array.is_inference():
                return self._content(name, functools.partial(getattr, array, "_version"), True)
            bits = array.detach().reshape(-1).view(sys.modules["torch"].uint8)
            if array.device.type != "cpu":
                return self._content(
                    name, lambda: bits[:_MOST_BYTES].cpu().numpy().tobytes(), False
                )
            array = bits.numpy()
        if array.nbytes <= _QUICK_BYTES:
            self._content(name, array.tobytes, quick=True)
        elif array.nbytes <= _MOST_BYTES:
            self._content(name, lambda: xxhash.xxh3_64_intdigest(array.tobytes()), quick=False)
        elif array.flags.writeable:
            step = array.size // _MOST_ENTRIES | 1
            self._content(name, lambda: array.flat[::step].tobytes(), quick=False)

    def _bind(self, name: str, read: Read) -> None:
        self._queue.append((name, value := read()))
        if len(self.bindings.names) < _MOST_QUICK_READS:
            self.bindings.add(name, read, value)
        else:
            self.slow.add(name, lambda: read() is value, True)

    def _content(self, name: str, read: Read, quick: bool) -> None:
        quick = quick and len(self.contents.names) < _MOST_QUICK_READS
        (self.contents if quick else self.slow).add(name, read, read())

    def _named(self, space: Mapping[str, Any]) -> list[str]:
        return sorted(self.names & space.keys())

    def _is_own(self, value: Any) -> bool:
        """Whether it is the user's code, or an instance of it."""
        if not isinstance(value, FunctionType | ModuleType | type):
            value = type(value)
        if (package := _package(value)) in self._own_packages or package == "__main__":
            return True
        if type(value) is FunctionType:
            file = value.__code__.co_filename
        else:
            file = getattr(sys.modules.get(package), "__file__", None) or "<frozen"
        return package != "pipeline" and not file.startswith((*libraries(), "<frozen"))


_HELD = "_is_owned", "_is_mine", "locked"
_LINKS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    type([].append): ("__self__",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
}


@functools.lru_cache(1024)
def _names_and_imports(code: CodeType) -> tuple[set[str], set[str]]:
    """The names include pairs, as "random.seed", to tell that from "options.seed"."""
    steps = list(dis.get_instructions(code))
    names = {f"{a.argval}.{b.argval}" for a, b in pairwise(steps) if b.opcode in dis.hasname}
    names |= {*code.co_names}
    imported = {each.argval for each in steps if each.opname == "IMPORT_NAME"}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            more_names, more_imported = _names_and_imports(inner)
            names, imported = names | more_names, imported | more_imported
    return names, imported


def _package(value: Any) -> str:
    if type(value) is FunctionType:  # A decorator's wrapper claims the module of what it wraps.
        return str(value.__globals__.get("__name__")).partition(".")[0]
    return str(value.__name__ if isinstance(value, ModuleType) else value.__module__).split(".")[0]


def _code_behind(fn: Any) -> list[Any]:
    inner = getattr(fn, "__func__", fn)
    return [inner if type(inner) is FunctionType else vars(type(fn)).get("__call__")]


def _tensor_types() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    return (np.ndarray, torch.Tensor) if torch else (np.ndarray,)
