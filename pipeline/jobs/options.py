"""Options that a built-in job gained after users had subclassed it, and stored its results."""

import inspect
from collections.abc import Collection
from types import CodeType
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.definition.built_in import is_our_code
from pipeline.definition.job import Job

_KINDS = {str: "text", int: "a whole number, 0 or more", bool: "true or false"}


class NewerOptions:
    """A subclass may already use such a name for a purpose of its own. Then the built-in job
    ignores it, and the fingerprint is what it was before the option existed."""

    def __init__(self, job: Job) -> None:
        classes = type(job).__mro__
        built_in = next(each for each in classes if is_our_code(each))
        self._job, self._built_in = job, built_in
        self._subclasses = [each for each in classes if each not in built_in.__mro__]

    def value(self, name: str) -> Any:
        """What the built-in job should act on."""
        return getattr(self._built_in if self.is_taken(name) else self._job, name)

    def is_set(self, name: str) -> bool:
        """Whether it was given a value, even the default one."""
        owners = self._job, *self._subclasses
        return any(name in vars(each) for each in owners) and not self.is_taken(name)

    def check_types(self, names: Collection[str]) -> None:
        """A subclass or a constructor can set any value."""
        for name in names:
            value, kind = self.value(name), type(getattr(self._built_in, name))
            if type(value) is not kind or (kind is int and value < 0):
                raise UsageError(f"The option {name} must be {_KINDS[kind]}, not {value!r}.")

    def is_salted(self, name: str, given: Collection[str]) -> bool:
        if self._is_declared(name):
            return any(name in vars(each) for each in (self._job, *self._subclasses))
        if self.is_taken(name):
            return name in given
        return bool(self.value(name) != getattr(self._built_in, name))

    def is_taken(self, name: str) -> bool:
        """A bare `prefix = "..."` sets our option, unless the subclass's own code reads it."""
        bodies = [vars(each) for each in self._subclasses]
        defined = [body[name] for body in bodies if name in body]
        return (
            self._is_declared(name)
            or any(_mentions(body.get("__init__"), name) for body in bodies)
            or any(hasattr(member, "__get__") for member in defined)
            or bool(defined and any(_mentions(m, name) for body in bodies for m in body.values()))
        )

    def _is_declared(self, name: str) -> bool:
        return any(name in inspect.get_annotations(each) for each in self._subclasses)


def _mentions(member: Any, name: str) -> bool:
    if isinstance(member, CodeType):
        return name in member.co_names or any(_mentions(each, name) for each in member.co_consts)
    inner = ("__wrapped__", "__code__", "fget", "func")  # Functions, decorated ones, properties.
    is_method = hasattr(member, "__get__")
    return is_method and any(_mentions(getattr(member, each, None), name) for each in inner)
