"""What `pipeline.batched` returns."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from pipeline.core.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])


class _Thread(threading.local):
    # Set while a record's `lookup` or `infer` has this thread.
    take_call: "Callable[[Batched, tuple[Any, ...], dict[str, Any]], Any] | None" = None


this_thread = _Thread()


def batched(fn: F) -> F:
    """Wrap a function that takes a batch and gives a batch.

    Inside the `lookup` and `infer` of `Job.from_functions`, the calls of many records are joined
    into one, and each gets its own rows back. Anywhere else the result is `fn` itself.
    """
    if not callable(fn):
        raise UsageError(f"batched takes a function, as in batched(model.predict), not {fn!r}.")
    if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise UsageError(f"batched cannot wrap {name_of(fn)}, which is async. Use a plain def.")
    return cast(F, Batched(unwrapped(fn)))


def unwrapped(value: Any) -> Any:
    return value.__wrapped__ if type(value) is Batched else value


def name_of(fn: Any) -> str:
    fn = fn.func if isinstance(fn, functools.partial) else fn
    return str(getattr(fn, "__qualname__", type(fn).__qualname__)).rpartition("<locals>.")[2]


class Batched:
    """Stands in for the function, attributes included, so that it can wrap a whole model."""

    __wrapped__: Callable[..., Any]
    _batched_identity: tuple[int, int]  # The same for every wrapper of one function or method.
    _batched_label: tuple[str, object]  # The same for the closures of one `def`, too.

    def __init__(self, fn: Callable[..., Any]) -> None:
        vars(self).update(
            {
                name: getattr(fn, name)
                for name in functools.WRAPPER_ASSIGNMENTS
                if hasattr(fn, name)
            },
            __wrapped__=fn,
            _batched_identity=(id(getattr(fn, "__self__", None)), id(getattr(fn, "__func__", fn))),
            _batched_label=(name_of(fn), getattr(fn, "__code__", None)),
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if take_call := this_thread.take_call:
            return take_call(self, args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Batched":
        if instance is None or not inspect.isfunction(self.__wrapped__):
            return self
        return Batched(self.__wrapped__.__get__(instance, owner))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Such as __deepcopy__, which would give the bare function.
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __str__(self) -> str:
        return str(self.__wrapped__)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A decorated function goes by name, so that it keeps sharing its module's globals.
        name = vars(self).get("__qualname__", "")
        if self.__module__ != "__main__":
            found: Any = sys.modules.get(self.__module__)
            for part in name.split("."):
                found = getattr(found, part, None)
            if found is self:
                return str(name)
        return Batched, (self.__wrapped__,)
