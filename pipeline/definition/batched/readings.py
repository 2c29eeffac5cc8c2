"""Readings of shared values, which are taken once and compared with later ones."""

import contextlib
import functools
import io
import operator
import pickle
import sys
from collections.abc import Callable, Sized
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xxhash

# What is read at every turn must cost about a microsecond. The rest is read a few times a batch.
_MOST_QUICK_READS, _QUICK_ENTRIES, _QUICK_BYTES = 96, 16, 2**11
_MOST_ENTRIES, _MOST_BYTES = 2**10, 2**20  # Of anything larger, a sample is read.
_RANDOM_MODULES = "random", "numpy.random", "torch._C"  # Records draw in no promised order anyway.
_GONE = LookupError, AttributeError, RuntimeError, ValueError


class _Reading(NamedTuple):
    name: str
    read: Callable[[], object]
    value: object
    is_harmless: bool  # A change only adds something, as a cache or a model's first use does.


class _Group:
    def __init__(self, same: Callable[[Any, Any], Any]) -> None:
        self._same = same
        self.readings: list[_Reading] = []
        self._reads: list[Callable[[], object]] = []
        self._values: list[object] = []

    def add(self, reading: _Reading) -> None:
        self.readings.append(reading)
        self._reads.append(reading.read)
        self._values.append(reading.value)

    def changed(self) -> list[_Reading]:
        try:
            if all(map(self._same, map(operator.call, self._reads), self._values)):
                return []
        except _GONE:
            pass
        return [each for each in self.readings if not self._is_as_it_was(each)]

    def _is_as_it_was(self, reading: _Reading) -> bool:
        try:
            return bool(self._same(reading.read(), reading.value))
        except _GONE:
            return False


class Readings:
    """Each question is answered with the name of a value that has changed, or with ""."""

    def __init__(self) -> None:
        self._bindings = _Group(operator.is_)
        self._quick, self._slow = _Group(operator.eq), _Group(operator.eq)
        self._opaque: list[tuple[str, Any]] = []

    def changed_at_a_glance(self) -> str:
        found = self._quick.changed() or self._bindings.changed()
        return found[0].name if found else ""

    def changed(self) -> str:
        return self.changed_at_a_glance() or next((x.name for x in self._slow.changed()), "")

    def overwritten(self) -> str:
        changed = self._quick.changed() + self._bindings.changed() + self._slow.changed()
        return next((each.name for each in changed if not each.is_harmless), "")

    def in_depth(self) -> Callable[[], str]:
        """Returns a `changed` that also looks inside libraries' objects, which is slow."""
        group = _Group(operator.eq)
        for name, value in self._opaque:
            read = functools.partial(_state_of, value)
            group.add(_Reading(name or type(value).__name__, read, read(), False))
        return lambda: self.changed() or next((each.name for each in group.changed()), "")

    def add_binding(self, name: str, read: Callable[[], object]) -> object:
        """Returns the value that the name is bound to."""
        value = read()
        if len(self._bindings.readings) < _MOST_QUICK_READS:
            self._bindings.add(_Reading(name, read, value, value is None))
        else:
            self._slow.add(_Reading(name, lambda: read() is value, True, value is None))
        return value

    def add_lock(self, name: str, is_held: Callable[[], bool]) -> None:
        self._quick.add(_Reading(name, is_held, False, is_harmless=True))

    def add_size(self, name: str, container: Sized) -> None:
        self._add(name, container.__len__, is_quick=True, is_harmless=True)

    def add_container(self, name: str, container: Any) -> list[Any]:
        """Returns some of its members, which may themselves be changed."""
        views = [container, container.values()] if isinstance(container, dict) else [container]
        held = [list(islice(view, _MOST_ENTRIES)) for view in views]

        def still_holds_them() -> bool:
            if isinstance(container, set):
                return container.issuperset(held[0])
            pairs = zip(views, held, strict=True)
            return len(container) >= len(held[0]) and all(
                all(map(operator.is_, view, members)) for view, members in pairs
            )

        if not isinstance(container, tuple):
            self.add_size(name, container)
            self._add(name, still_holds_them, is_quick=len(container) <= _QUICK_ENTRIES)
        return held[-1][-4 * _QUICK_ENTRIES :]

    def add_array(self, name: str, array: Any) -> None:
        if not isinstance(array, np.ndarray):
            if not array.is_inference():
                return self._add(name, functools.partial(getattr, array, "_version"), True)
            bits = array.detach().reshape(-1).view(sys.modules["torch"].uint8)
            if array.device.type != "cpu":
                return self._add(name, lambda: bits[:_MOST_BYTES].cpu().numpy().tobytes(), False)
            array = bits.numpy()
        if array.nbytes <= _QUICK_BYTES:
            self._add(name, array.tobytes, is_quick=True)
        elif array.nbytes <= _MOST_BYTES:
            self._add(name, lambda: xxhash.xxh3_64_intdigest(array.tobytes()), is_quick=False)
        elif array.flags.writeable:
            step = array.size // _MOST_ENTRIES | 1
            self._add(name, lambda: array.flat[::step].tobytes(), is_quick=False)

    def add_opaque(self, name: str, value: Any) -> None:
        """A library's object, such as a DataFrame or a file."""
        if not type(value).__module__.startswith(_RANDOM_MODULES):
            self._opaque.append((name, value))

    def _add(
        self, name: str, read: Callable[[], object], is_quick: bool, is_harmless: bool = False
    ) -> None:
        is_quick = is_quick and len(self._quick.readings) < _MOST_QUICK_READS
        (self._quick if is_quick else self._slow).add(_Reading(name, read, read(), is_harmless))


def is_terminal_output(file: Any) -> bool:
    if file is sys.stdout or file is sys.stderr:
        return True
    with contextlib.suppress(OSError, ValueError):
        return file.fileno() in (1, 2)
    return False


class _StateDigest(pickle.Pickler):
    """A digest of the start of an object's pickle. Models and tensors count by their identity."""

    def __init__(self) -> None:
        self.digest, self._size = xxhash.xxh3_64(), 0
        super().__init__(self, protocol=5)

    def write(self, data: Any) -> None:
        piece = (data.raw() if isinstance(data, pickle.PickleBuffer) else data)[:_MOST_BYTES]
        self.digest.update(piece)
        self._size += len(piece)
        if self._size >= _MOST_BYTES:
            raise OverflowError

    def persistent_id(self, value: Any) -> int | None:
        is_heavy = hasattr(type(value), "forward") or hasattr(type(value), "detach")
        return id(value) if is_heavy and not isinstance(value, io.IOBase) else None


def _state_of(value: Any) -> object:
    pickler = _StateDigest()
    with contextlib.suppress(Exception):  # The pickle's start is all that can be had.
        if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
            return None if is_terminal_output(value) else value.tell()
        pickler.dump(value)
    return pickler.digest.digest()
