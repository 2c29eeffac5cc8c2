"""The usual mistakes in a job, found before it sees a record."""

import difflib
import functools
import inspect
import types
from collections.abc import Collection
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.definition.code import is_async, names_in
from pipeline.definition.job import HOOKS, Job, hooks_of

_ELSEWHERE = {  # What other frameworks call the hooks.
    "forward": "infer",
    "inference": "infer",
    "load": "load_model",
    "predict": "infer",
    "setup": "setup_db",
}


def check_attributes(job: Job) -> None:
    if "." in job.name or "\0" in job.name or job.name.startswith("$"):
        raise UsageError(f"The job's name {job.name!r} cannot hold a dot or start with $.")
    name = job.collection
    if "$" in name or "\0" in name or "" in name.split(".") or name.startswith("system."):
        raise UsageError(f"MongoDB does not allow a collection named {name!r}. Choose another.")
    if job.key is not None and not (job.key and all(job.key)):
        raise UsageError("The job's key is empty. Name a field, or leave it out.")
    if job.merge and inspect.isgeneratorfunction(job.preprocess):
        raise UsageError(
            "A job that merges cannot yield parts, as each part is a document of its own. "
            "Turn merge off, or return one item from preprocess."
        )


def check_spelling(job: Job, attributes: list[str], options: Collection[str]) -> None:
    """Refuses a name that is nearly a hook's or an attribute's, and that no method uses."""
    owners = [owner for owner in type(job).__mro__ if owner not in (Job, object)]
    members = [member for owner in owners for member in vars(owner).items()]
    used = {name for _, value in members if (code := _code_of(value)) for name in names_in(code)}
    defined = hooks_of(job) | {name for name, _ in members}
    for name, value in members:
        if name in (*HOOKS, *attributes, *options) or name in used or name.startswith("_"):
            continue
        kind, known = ("hook", HOOKS) if inspect.isfunction(value) else ("attribute", attributes)
        near = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.8)
        meant = near[0] if near else _ELSEWHERE.get(name)
        if meant in known and meant not in defined:
            raise UsageError(
                f"The job defines {name}, which nothing uses. Did you mean the {kind} {meant}? "
                f"If not, call it _{name}."
            )


def check_hooks(job: Job) -> None:
    for hook in hooks_of(job):
        expected = list(inspect.signature(getattr(Job, hook)).parameters)
        method = getattr(job, hook)
        try:
            inspect.signature(method).bind(*expected[1:])
        except TypeError:
            raise UsageError(f"Define the hook as {hook}({', '.join(expected)}).") from None
        if inspect.isasyncgenfunction(method):
            raise UsageError(f"The hook {hook} is async and yields. Return a list instead.")
        if is_async(method) and hook != "infer":
            raise UsageError(f"The hook {hook} is async, as only infer may be. Use a plain def.")


def _code_of(member: Any) -> types.CodeType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property):
        member = member.func
    elif isinstance(member, classmethod | staticmethod):
        member = member.__func__
    return getattr(inspect.unwrap(member), "__code__", None) if inspect.isfunction(member) else None
