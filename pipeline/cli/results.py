"""`export`, `failures`, `report` and `mongo`."""

import json
import sys
import textwrap
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.cli.flags import Json, Where, with_flags
from pipeline.cli.output import open_ledger, show, show_json
from pipeline.core import log
from pipeline.core.errors import UsageError

if TYPE_CHECKING:
    from pipeline.state.ledger import FailedRecord

RunId = Annotated[int | None, typer.Argument(metavar="[ID]", min=1, help="A run or a submission.")]


@with_flags("config job job_name collection uri database state_dir set")
def export(
    flags: Any,
    to: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a .parquet, .jsonl or .csv file.")
    ] = None,
    where: Where = None,
    excel: Annotated[
        bool, typer.Option("--excel", help="Start the .csv file with the mark that Excel needs.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Print the job's results as Extended JSON lines, or write them to a file."""
    from pipeline.core.config import load_settings
    from pipeline.mongo.export import check_destination, exported, save, write_lines
    from pipeline.mongo.filters import parse_filter
    from pipeline.runs.server import results_database
    from pipeline.runs.upkeep import exported_jobs

    settings = load_settings(flags)
    wanted = {} if where is None else parse_filter(where)
    check_destination(to, excel)
    with results_database(settings, wanted) as db:
        collection, names = exported_jobs(db, settings)
        # Paging goes by the index on _id, which would keep a filter from using a better index.
        documents = exported(db, collection, names, wanted, paged=not (to or wanted))
        count = save(documents, to, excel) if to else write_lines(documents, sys.stdout)
    if not count:
        matching = " that match --where" if wanted else ""
        log.warn(
            f"{settings.results.database}.{collection} holds no results of this job{matching}."
        )
    if to:
        log.say(f"Wrote {log.amount(count, 'result')} to {to}.")


@with_flags("config state_dir")
def failures(flags: Any, id: RunId = None, as_json: Json = False) -> None:
    """List the failed records of the latest run, or of ID."""
    from pipeline.core.config import load_settings
    from pipeline.state.presence import present, with_true_state

    with open_ledger(load_settings(flags)) as ledger:
        everyone = present(ledger.state)
        if not (entry := ledger.get(id) if id else ledger.latest()):
            return log.say("Nothing has run yet.")
        entry = with_true_state(entry, everyone)
        title = f"{entry.kind.capitalize()} {entry.id}"
        if entry.error:
            log.say(f"{title} did not finish. {entry.error.splitlines()[0]}")
        listed = ledger.failures(entry.id)
        # A sync, or a run that did not finish, may have left earlier runs' failures open.
        if entry.target and not id and (entry.state != "done" or entry.request.mirror):
            listed = ledger.failures(target=entry.target)
        has_any, shown_frames = False, set()
        for failure in listed:
            has_any = True
            if as_json:
                show_json(_failure_as_json(failure))
                continue
            key = f", key {failure.readable_key}" if failure.readable_key else ""
            show(f"{failure.place}{key}, in {failure.stage}: {failure.error}")
            if failure.frames and failure.frames not in shown_frames:
                shown_frames.add(failure.frames)
                show(textwrap.indent(failure.traceback.rstrip(), "    "))
        if not has_any:
            log.say(f"{title} has no open failures.")


def _failure_as_json(failure: "FailedRecord") -> dict[str, Any]:
    return {
        "file": failure.file,
        "line": failure.line or None,
        "key": json.loads(failure.key),
        "stage": failure.stage,
        "error": failure.error,
        "traceback": failure.traceback,
    }


@with_flags("config state_dir")
def report(
    flags: Any,
    id: RunId = None,
    to: Annotated[
        str, typer.Option(metavar="FILE", help="The file to write, or - for standard output.")
    ] = "report.html",
) -> None:
    """Write one self-contained HTML page about the latest run, or about ID."""
    from pipeline.core.config import load_settings
    from pipeline.runs.page import is_report, page_about

    with open_ledger(load_settings(flags)) as ledger:
        if not (entry := ledger.get(id) if id else ledger.latest()):
            raise UsageError(f"Nothing has run yet with the state folder {ledger.state.path}.")
        page = page_about(ledger, entry.id)
    if to == "-":
        sys.stdout.buffer.write(page)
        sys.stdout.buffer.flush()
        return
    file = Path(to)
    try:
        if file.is_file() and file.stat().st_size and not is_report(file):
            raise UsageError(f"{to} exists and is not a report. Give --to another name.")
        file.write_bytes(page)
    except OSError as error:
        raise UsageError(f"Cannot write {to}: {error.strerror}. Give --to another name.") from None
    log.say(f"Wrote {to}, about {entry.kind} {entry.id}.")


@with_flags("config state_dir")
def mongo(flags: Any) -> None:
    """Hold the private MongoDB open and print its URI, until Ctrl-C."""
    import contextlib

    from pipeline.core.config import load_settings
    from pipeline.mongo.private.server import PrivateServer
    from pipeline.state.folder import StateFolder

    state = StateFolder(load_settings(flags).state_dir)
    with contextlib.closing(PrivateServer(state.path)) as server:
        server.wait_until_up()
        show(server.uri)
        log.say(f"Holding the private MongoDB in {server.folder} open. Ctrl-C ends that.")
        while True:
            time.sleep(1)
            server.tend()
