"""Tells a user's code from a library's, and finds the names that it uses."""

import functools
import inspect
import sysconfig
from types import CodeType


@functools.cache
def library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def with_inner_code(code: CodeType) -> list[CodeType]:
    """The code, and that of every function or comprehension that is defined inside it."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(found for each in inner for found in with_inner_code(each))]


def names_in(code: CodeType) -> set[str]:
    return {name for each in with_inner_code(code) for name in each.co_names}


def is_async(function: object) -> bool:
    """Also for an object whose `__call__` is."""
    return callable(function) and any(
        map(inspect.iscoroutinefunction, (function, type(function).__call__))
    )
