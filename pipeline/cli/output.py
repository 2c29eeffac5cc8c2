"""What commands print on standard output."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from pipeline.core import log

if TYPE_CHECKING:
    from pipeline.core.settings import Settings
    from pipeline.core.summary import Summary
    from pipeline.state.ledger import Ledger

_STAGE_ROW = "{name:<11}{workers:>7}{busy:>6.0%}{starved:>9.0%}{blocked:>9.0%}"


def show(text: str) -> None:
    encoding = sys.__stdout__.encoding if sys.__stdout__ else "utf-8"
    writable = log.printable(text).encode(encoding, "backslashreplace").decode(encoding)
    print(writable, file=sys.__stdout__, flush=True)


def show_json(value: Any) -> None:
    print(json.dumps(value), file=sys.__stdout__, flush=True)


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Redirects descriptor 1 too, as a job's libraries and subprocesses bypass sys.stdout."""
    with open(os.dup(1), "wb") as results:
        os.dup2(2, 1)
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        finally:
            os.dup2(results.fileno(), 1)


def conclude(summary: "Summary", as_json: bool) -> NoReturn:
    """Print the summary with which `run` and `submit --wait` end, and exit."""
    if summary.records:
        rows = (_STAGE_ROW.format(**stage) for stage in summary.stages)
        log.say("\n".join(["stage      workers  busy  starved  blocked", *rows, summary.verdict]))
    if summary.failed:
        log.say(
            "`pipeline failures` lists the failed records. `pipeline retry` runs them again, "
            "except any that could not be read or have no key."
        )
    if as_json:
        show_json(summary.as_json())
    else:
        show(str(summary))
    raise typer.Exit(int(summary.failed > 0))


@contextlib.contextmanager
def open_ledger(settings: "Settings") -> Iterator["Ledger"]:
    from pipeline.state.folder import StateFolder, explaining_disks
    from pipeline.state.ledger import Ledger

    with (
        explaining_disks(settings.state_dir),
        contextlib.closing(Ledger(StateFolder(settings.state_dir))) as ledger,
    ):
        yield ledger
