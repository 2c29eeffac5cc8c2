"""Prints the names, parameters, flags and settings of whichever version it imports."""

import inspect
import json
import operator

import typer.main

import pipeline
from pipeline.cli import app
from pipeline.core.config import SETTING_TYPES
from pipeline.core.settings import Settings
from pipeline.jobs.classify import Classify
from pipeline.jobs.embed import Embed


def described(name, value):
    yield name
    if inspect.isfunction(value):
        for at, each in enumerate(inspect.signature(value).parameters.values()):
            is_positional = each.kind is each.POSITIONAL_OR_KEYWORD
            yield f"{name}({each.name})" + f" at {at}" * is_positional
            if each.default is not each.empty:
                yield f"{name}({each.name}={each.default!r})"
    elif inspect.isclass(value):
        yield from (f"{name} is a {each.__name__}" for each in value.__mro__ if each in PUBLIC)
        inherited = dir(Exception) + dir(pipeline.Job) * (value is not pipeline.Job)
        for member in dir(value):
            if not member.startswith("_") and member not in inherited:
                yield from described(f"{name}.{member}", getattr(value, member))
    elif isinstance(value, str | int | float | None):
        yield f"{name} = {value!r}"


PUBLIC = [*(getattr(pipeline, name) for name in pipeline.__all__), Embed, Classify]
lines = [line for each in PUBLIC for line in described(each.__name__, each)]
lines += [f"RecordError().{name}" for name in vars(pipeline.RecordError(0, "", "", ""))]
lines += [f"Summary().{name}" for name in vars(pipeline.Summary())]
for name, command in typer.main.get_command(app).commands.items():
    flags = [flag for each in command.params for flag in each.opts if flag.startswith("-")]
    lines.append(f"pipeline {name}")
    lines += [f"pipeline {name} {flag}" for flag in flags]
lines += [f"setting {name} = {operator.attrgetter(name)(Settings())!r}" for name in SETTING_TYPES]
print(json.dumps(sorted(lines)))
