"""`daemon`, `status` and `install-service`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.cli.flags import Json, with_flags
from pipeline.cli.output import open_ledger, show, show_json


@with_flags()
def daemon(flags: Any) -> None:
    """Keep the model loaded, and work through submissions in order."""
    from pipeline.service.daemon import Daemon
    from pipeline.service.submissions import Submissions

    raise typer.Exit(Daemon(flags, Submissions()).serve())


@with_flags("config state_dir")
def status(
    flags: Any,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date.")] = False,
    as_json: Json = False,
) -> None:
    """Show the backlog, the progress, each stage's load and the bottleneck."""
    from pipeline.core.config import load_settings
    from pipeline.service.status import status_of

    with open_ledger(load_settings(flags)) as ledger:
        if not as_json:
            from pipeline.cli.dashboard import display

            return display(lambda: status_of(ledger), watch)
        show_json(status_of(ledger))
        while watch:
            time.sleep(1)
            show_json(status_of(ledger))


@with_flags("config state_dir")
def install_service(
    flags: Any,
    root: Annotated[Path, typer.Option(metavar="DIR", help="Write under this folder.")] = Path("/"),
    input: Annotated[
        str | None, typer.Option(metavar="PATH", help="What to submit every hour, or to sync.")
    ] = None,
    cron_user: Annotated[str | None, typer.Option(metavar="NAME", help="Who submits it.")] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Install it as pipeline@NAME.")
    ] = None,
    sync: Annotated[bool, typer.Option("--sync", help="Run sync, with no cron entry.")] = False,
) -> None:
    """Write the systemd units and the cron entry for this installation."""
    from pipeline.service import installing

    setup = installing.installation_for(flags, name, input, cron_user, sync)
    for done in installing.install(setup, root):
        show(done)
    show(installing.next_steps(setup))
