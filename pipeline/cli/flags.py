"""The flags that commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Option

from pipeline.core import log

Inputs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[INPUT]...", help="Files, directories, or - for standard input."),
]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Take only the first N records.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Force = Annotated[bool, Option("--force", help="Recompute what is already stored.")]
Profile = Annotated[bool, Option("--profile", help="Find the bottleneck's hottest lines.")]
Where = Annotated[
    str | None, Option(metavar="JSON", help="Only the results that match this filter.")
]
Command = Callable[..., None]

_FLAGS: dict[str, tuple[Any, str, str]] = {
    "config": (str, "FILE", "The config file."),
    "job": (
        str,
        "JOB",
        "embed, classify, embed-images, classify-images, prompt, FILE.py[:NAME] or MODULE:NAME.",
    ),
    "job_name": (str, "NAME", "The name under which its results are stored."),
    "option": (list[str], "NAME=VALUE", "An option of the job. Repeatable."),
    "key": (list[str], "FIELD", "The field that becomes _id. Repeat it for a compound key."),
    "collection": (str, "NAME", "Where results go."),
    "uri": (str, "URI", "The MongoDB server. Default: a private one."),
    "database": (str, "NAME", "The database. Default: pipeline."),
    "state_dir": (str, "DIR", "The state folder."),
    "reuse": (bool, "", "Compute equal inputs once. Default: on for the built-in jobs."),
    "engine": (str, "local|ray", "What runs the workers."),
    "set": (list[str], "SECTION.NAME=VALUE", "Any setting. Repeatable."),
}
# Only the commands that read records get these, as `--where` means something else to the others.
_OF_INPUT: dict[str, tuple[Any, str, str]] = {
    "from_": (str, "NAME", "Read this collection, and no INPUT."),
    "where": (str, "JSON", "Only its documents that match this filter."),
    "fields": (str, "A,B.C", "Only these fields of them, and _id."),
    "in_place": (bool, "", "Merge results into the documents that they came from."),
    "after": (list[str], "NAME", "In place: wait for this job's result. Repeatable."),
    "files": (str, "GLOB", "Make a record of each matching file in the folder INPUT."),
    "exclude": (list[str], "GLOB", "Files that --files leaves out. Repeatable."),
    "refresh": (bool, "", "Look everything up again, and compute only the items that differ."),
}


def with_flags(
    shown: str = " ".join(_FLAGS), without: tuple[str, ...] = (), reads: bool = False
) -> Callable[[Command], Command]:
    """Gives a command the shared flags, as its `flags` parameter.

    `shown` names the flags that its help lists. The others are still accepted, so that a script
    can pass one set of flags to every command. `without` names those that are not accepted, and
    `reads` adds the flags that choose records.
    """
    offered = _OF_INPUT | _FLAGS if reads else _FLAGS
    taken = [name for name in offered if name not in without]
    listed = {*shown.split(), *_OF_INPUT}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            from pipeline.core.config import Flags

            given = {name: arguments.pop(name) for name in taken}
            try:
                command(flags=Flags(**given), **arguments)
            except KeyboardInterrupt:
                log.say("Interrupted.")
                raise typer.Exit(130) from None
            except EOFError as error:  # typer takes it for the user's own abort.
                raise RuntimeError(f"Unexpected end of a stream: {error}") from error

        parameters = inspect.signature(command).parameters
        own = [each for each in parameters.values() if each.name != "flags"]
        shared = [_parameter(name, hidden=name not in listed) for name in taken]
        wrapper.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
        del wrapper.__wrapped__
        return wrapper

    return decorate


def _parameter(name: str, hidden: bool) -> inspect.Parameter:
    kind, metavar, text = (_FLAGS | _OF_INPUT)[name]
    flag = "--" + name.rstrip("_").replace("_", "-")
    flag += "/--no-reuse" if name == "reuse" else ""
    option = Option(flag, metavar=metavar or None, help=text, hidden=hidden)
    annotation: Any = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
