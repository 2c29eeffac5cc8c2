"""`init` and `try`."""

import contextlib
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.cli.flags import Inputs, Json, with_flags
from pipeline.cli.output import printing_to_stderr, show, show_json
from pipeline.core import log
from pipeline.core.errors import UsageError

_STARTER = ("job.py", "config.toml", "sample.jsonl")


def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a starter job, its config and a sample input."""
    if taken := [name for name in _STARTER if (folder / name).exists()]:
        raise UsageError(
            f"{folder / taken[0]} exists, so nothing was written. Choose another folder."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _STARTER:
            (folder / name).write_bytes((Path(__file__).parent / "starter" / name).read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None
    steps = (
        f"cd {shlex.quote(str(folder))}",
        "pipeline try sample.jsonl",
        "pipeline run sample.jsonl",
        "pipeline export",
    )
    show(f"Wrote {', '.join(_STARTER)}. Next:\n  " + "\n  ".join(steps))


@with_flags("config job option key uri database state_dir set", reads=True)
def try_(
    flags: Any,
    inputs: Inputs = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many records.")] = 5,
    as_json: Json = False,
) -> None:
    """Show what each stage does to a few records. Writes no results; breakpoint() works."""
    from pipeline.core.config import load_settings
    from pipeline.definition.spec import spec_from_settings
    from pipeline.inputs.sources import sources_for
    from pipeline.runs.trial import try_job

    settings = load_settings(flags)
    count = failed = 0
    trials = try_job(
        settings, spec_from_settings(settings.job), sources_for(inputs or (), settings.input), limit
    )
    with contextlib.closing(trials):
        for tried in _printing_to_stderr(trials):
            count, failed = count + 1, failed + bool(tried.steps[-1].error)
            if as_json:
                steps = [
                    {
                        "stage": step.stage,
                        "seconds": step.seconds,
                        "output": _outcome(step),
                        "error": step.error,
                    }
                    for step in tried.steps
                ]
                show_json({"file": tried.file, "line": tried.line or None, "stages": steps})
                continue
            show(
                tried.file
                + f" line {tried.line}" * bool(tried.line)
                + ("" if tried.key is None else f", _id {tried.key!r}")
            )
            for step in tried.steps:
                show(f"  {step.stage:<11}{step.seconds * 1000:>8.2f} ms  {_outcome(step)}")
                if step.traceback:
                    show(textwrap.indent(step.traceback.rstrip(), "    "))
    log.say(
        f"Tried {log.amount(count, 'record')}, of which {failed} failed. No results were written."
    )
    raise typer.Exit(int(failed > 0))


def _printing_to_stderr(trials: Iterator[Any]) -> Iterator[Any]:
    while True:
        with printing_to_stderr():
            tried = next(trials, None)
        if tried is None:
            return
        yield tried


def _outcome(step: Any) -> str:
    from pipeline.records.chunk import Parts

    if step.error:
        return f"FAILED: {step.error}"
    if step.stage == "write":
        return "(not written)"
    if type(step.output) is Parts:
        return (
            f"{log.amount(len(step.output), 'part')}: {_brief(step.output)}"
            if step.output
            else "dropped"
        )
    return _brief(step.output)


def _brief(value: Any, depth: int = 0) -> str:
    if getattr(value, "ndim", 0):
        return f"<{str(value.dtype).removeprefix('torch.')} array {list(value.shape)}>"
    if isinstance(value, Mapping) and depth < 4:
        pairs = [
            f"{name!r}: {_brief(inner, depth + 1)}" for name, inner in list(value.items())[:20]
        ]
        return "{" + ", ".join(pairs) + (", ...}" if len(value) > 20 else "}")
    if isinstance(value, list | tuple) and depth < 4:
        members = [_brief(inner, depth + 1) for inner in value[:6]]
        return (
            "[" + ", ".join(members) + (f", ... {len(value):,} in all]" if len(value) > 6 else "]")
        )
    if isinstance(value, bytes) and len(value) > 16:
        return f"<{len(value):,} bytes>"
    text = repr(value)
    return text if len(text) <= 72 else f"{text[:68]}...{text[-1]}"
