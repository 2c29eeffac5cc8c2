"""Imports a job, applies the user's settings to it, and checks it for the usual mistakes."""

import contextlib
import copy
import functools
import hashlib
import importlib
import inspect
import sys
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from pipeline.core.config import convert
from pipeline.core.errors import PipelineError, UsageError, describe, suggestion, user_traceback
from pipeline.core.settings import Typed
from pipeline.definition.batched.wrapper import unwrapped
from pipeline.definition.built_in import built_in_of, is_our_code
from pipeline.definition.code import is_async
from pipeline.definition.functions import functions_of
from pipeline.definition.job import HOOKS, INPUT_FOLDER, Job, hooks_of
from pipeline.definition.mistakes import check_attributes, check_hooks, check_spelling
from pipeline.definition.options import hidden_state
from pipeline.definition.randomness import warn_of_shared_randomness
from pipeline.definition.shipping import unship
from pipeline.definition.spec import JobInfo, JobSpec
from pipeline.records.identity import job_salt

_MADE_WITH_BYTES = 6  # It is in every result, and only has to tell a few choices apart.
_OWN = {
    "name": str,
    "collection": str,
    "key": str | tuple[str, ...] | None,
    "version": int | str,
    "thread_safe": bool,
    "merge": bool | Literal["upsert"],
    "vectors": Literal["binary", "array"],
}


class LoadedJob:
    """An imported job. Each process makes its own instance from it."""

    def __init__(self, spec: JobSpec, found: Job | type[Job] | None = None) -> None:
        """`found` is the job itself, for a caller that has it in hand."""
        self._spec = spec
        sys.path[:0] = [entry for entry in spec.search_path if entry not in sys.path]
        self._found: Job | type[Job] = (
            self._guarded("import", self._import) if found is None else found
        )

    def instance(self) -> Job:
        job: Job = self._guarded("start", self._instantiate)
        return job

    def separate_instance(self) -> Job:
        """One whose attributes no other has, even if the job's module has made the instance."""
        job = self.instance()
        return copy.copy(job) if job is self._found else job

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Afterwards an instance is without the settings, the model and what was cached."""
        job = self._found
        before = dict(vars(job))
        try:
            yield
        finally:
            if isinstance(job, Job):
                kinds = inspect.getmembers_static(type(job))
                cached = (name for name, each in kinds if type(each) is functools.cached_property)
                for name in (*_OWN, *self._spec.overrides.options, *cached, "model", INPUT_FOLDER):
                    vars(job).pop(name, None)
                    vars(job).update({name: before[name]} if name in before else {})

    def info(self, job: Job) -> JobInfo:
        check_spelling(job, [*_OWN], _option_types(job))
        check_hooks(job)
        own = {name: _own_attribute(job, name, kind) for name, kind in _OWN.items()}
        check_attributes(job)
        if not self._spec.pickled:
            warn_of_shared_randomness(self._found)
        names = (name for name in _option_types(job) if hasattr(job, name))
        options = {name: unwrapped(getattr(job, name)) for name in names}
        options |= _converted_options(job, self._spec.overrides.options)  # Paths as written.
        built_in, functions = built_in_of(job), functions_of(job)
        if built_in:
            built_in.check_options()
            options = built_in.salted(options, self._spec.overrides.options)
        is_lean = bool(built_in and built_in.is_lean())
        return JobInfo(
            **own,
            hooks=hooks_of(job),
            salt=job_salt(job.version, job.merge, job.vectors, options),
            source_hash=self._source_hash(job),
            writes_raw=functions is not None,
            hidden_state=hidden_state(options),
            built_in=built_in.facts() if built_in else None,
            label=self._spec.overrides.use or type(job).__name__,
            is_named_after_script=bool(functions and job.name == functions.script_name),
            lean=is_lean,
            is_async=is_async(job.infer),
            reuses_by_default=is_our_code(job.infer),
            made_fields=built_in.made_fields() if built_in and is_lean else (),
            made_with=_made_with(job, options) if built_in and built_in.vector_field else b"",
            vector_field=built_in.vector_field if built_in else "",
            reads=_fields_read(job),
            embeds=built_in.embeds() if built_in else None,
        )

    def _guarded(self, verb: str, action: typing.Callable[[], Any]) -> Any:
        try:
            return action()
        except PipelineError:
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"Cannot {verb} {self._spec.label}: {describe(error)}\n{user_traceback(error)}"
            ) from None

    def _import(self) -> Any:
        spec = self._spec
        if spec.pickled:
            return unship(spec.pickled)
        module = _run_file(spec) if spec.file else importlib.import_module(spec.module)
        jobs = {name: value for name, value in vars(module).items() if _is_job(value)}
        if spec.attribute:
            if spec.attribute not in jobs:
                hint = suggestion(spec.attribute, jobs)
                raise UsageError(f"{spec.module} has no job named {spec.attribute!r}. {hint}")
            return jobs[spec.attribute]
        return _only_job(jobs, module)

    def _instantiate(self) -> Job:
        found, overrides = self._found, self._spec.overrides
        job = found if isinstance(found, Job) else found.__new__(found)
        given = {name: getattr(overrides, name) for name in ("name", "collection", "key", "merge")}
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in _converted_options(job, overrides.options).items():
            given[name] = _located(value, overrides.folders.get(f"options.{name}"))
        vars(job).update(given)
        if job is not found:
            type(job).__init__(job)  # After the options are set, so that it can use them.
            vars(job).update(given)
        job.name = job.name or type(job).__name__.lower()
        job.collection = job.collection or job.name
        if job.merge and overrides.name is None and (built_in := built_in_of(job)):
            job.name = built_in.facts().name_when_merging
        return job

    def _source_hash(self, job: Job) -> str:
        if self._spec.file:
            return hashlib.sha256(self._spec.source).hexdigest()
        module = type(job).__module__
        files = functions.source_files if (functions := functions_of(job)) else None
        if files is None and not module.startswith("pipeline.") and module != "__main__":
            files = [getattr(sys.modules.get(module), "__file__", None) or ""]
        if files is None and module == "__main__":
            methods = (getattr(type(job), hook) for hook in hooks_of(job))
            files = sorted(
                {each.__code__.co_filename for each in methods if inspect.isfunction(each)}
            )
        texts = [Path(file).read_bytes() for file in files or () if Path(file).is_file()]
        return hashlib.sha256(b"".join(texts)).hexdigest() if texts else ""


def _made_with(job: Job, options: dict[str, Any]) -> bytes:
    """It takes nothing that fingerprints do not, so whenever it changes, a run recomputes."""
    shaping = {name: value for name, value in options.items() if name not in ("keep", "into")}
    salt = job_salt(job.version, False, "binary", shaping)
    return hashlib.sha256(salt + hidden_state(shaping)).digest()[:_MADE_WITH_BYTES]


def _fields_read(job: Job) -> tuple[str, ...] | None:
    """A built-in job knows, unless a subclass's own hook gets to see the record."""
    hooks = (getattr(job, name) for name in hooks_of(job) - {"load_model", "setup_db"})
    built_in = built_in_of(job)
    return tuple(built_in.reads()) if built_in and all(map(is_our_code, hooks)) else None


def _run_file(spec: JobSpec) -> types.ModuleType:
    # A job called, say, queue.py must not replace the module of that name.
    name = spec.module.replace(".", "_")
    if name in sys.modules or name in sys.stdlib_module_names:
        name = f"_job_{name}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = spec.file
    exec(compile(spec.source, spec.file, "exec", dont_inherit=True), vars(module))
    return module


def _is_job(value: Any) -> bool:
    return isinstance(value, Job) or (
        isinstance(value, type) and issubclass(value, Job) and value is not Job
    )


def _only_job(jobs: dict[str, Any], module: types.ModuleType) -> Any:
    instances = {name: job for name, job in jobs.items() if isinstance(job, Job)}
    own = instances or {
        name: job for name, job in jobs.items() if job.__module__ == module.__name__
    }
    if len(own) == 1:
        return next(iter(own.values()))
    if not own:
        raise UsageError(
            f"{module.__file__} defines no job. Subclass pipeline.Job there, "
            "or assign job = Job.from_functions(...)."
        )
    raise UsageError(
        f"{module.__file__} defines several jobs: {', '.join(own)}. "
        f"Name one, as in --job {module.__file__}:{next(iter(own))}"
    )


def _option_types(job: Job) -> dict[str, Any]:
    kinds: dict[str, Any] = {}
    for owner in reversed(type(job).__mro__):
        for name, kind in inspect.get_annotations(owner).items():
            kinds[name] = _resolved(kind, owner) if isinstance(kind, str) else kind
    if functions_of(job):  # from_functions has no class body: its keywords are its options.
        kinds |= {name: Any for name in vars(job) if name not in HOOKS}
    return {
        name: kind
        for name, kind in kinds.items()
        if name not in _OWN
        and not name.startswith("_")
        and typing.ClassVar not in (kind, typing.get_origin(kind))
    }


def _resolved(annotation: str, owner: type) -> Any:
    try:
        return eval(annotation, getattr(sys.modules.get(owner.__module__), "__dict__", {}))
    except (NameError, AttributeError):  # Imported for type checkers only.
        return Any


def _converted_options(job: Job, given: dict[str, Any]) -> dict[str, Any]:
    kinds = _option_types(job)
    converted = {}
    for name, value in given.items():
        if name not in kinds:
            raise UsageError(f"The job has no option {name!r}. {suggestion(name, kinds)}")
        try:
            converted[name] = convert(value, kinds[name])
        except msgspec.ValidationError as error:
            choices = (
                typing.get_args(kinds[name]) if typing.get_origin(kinds[name]) is Literal else ()
            )
            hint = f" Choose from: {', '.join(map(str, choices))}." if choices else ""
            raise UsageError(
                f"Wrong value {value!r} for the option {name}: {error}.{hint}"
            ) from None
        except TypeError:  # An annotation that cannot be checked.
            converted[name] = convert(value, Any) if isinstance(value, Typed) else value
    return converted


def _located(value: Any, folder: str | None) -> Any:
    """A path in the config file is relative to that file. Text is a path if it starts like one."""
    if folder and isinstance(value, Path):
        return folder / value.expanduser()
    if folder and isinstance(value, str) and value.startswith(("./", "../")):
        return str(Path(folder, value))
    return value


def _own_attribute(job: Job, name: str, kind: Any) -> Any:
    try:
        return msgspec.convert(getattr(job, name), kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"The job's {name} cannot be {getattr(job, name)!r}: {error}.") from None
