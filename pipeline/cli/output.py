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


def show(text: str) -> None:
    print(
        log.printable(text).encode(errors="backslashreplace").decode(),
        file=sys.__stdout__,
        flush=True,
    )


def show_json(value: Any) -> None:
    print(json.dumps(value), file=sys.__stdout__, flush=True)


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[None]:
    """By descriptor too, since a job's libraries and subprocesses know nothing of sys.stdout."""
    with open(os.dup(1), "wb") as results:
        os.dup2(2, 1)
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        finally:
            os.dup2(results.fileno(), 1)


def conclude(summary: "Summary", as_json: bool) -> NoReturn:
    """The end of `run` and `submit --wait`."""
    if summary.records:
        rows = (
            f"{each['name']:<11}{each['workers']:>7}{each['busy']:>6.0%}{each['starved']:>9.0%}{each['blocked']:>9.0%}"
            for each in summary.stages
        )
        log.say("\n".join(["stage      workers  busy  starved  blocked", *rows, summary.verdict]))
    if summary.failed:
        log.say(
            "`pipeline failures` lists the failed records, and `pipeline retry` runs them again."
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
