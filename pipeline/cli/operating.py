"""`daemon`, `status` and `install-service`."""

import os
import shlex
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.cli.flags import Json, with_flags
from pipeline.cli.output import open_ledger, show, show_json
from pipeline.core.errors import UsageError


@with_flags()
def daemon(flags: Any) -> None:
    """Keep the model loaded, and work through submissions in order."""
    from pipeline.service.daemon import Daemon

    raise typer.Exit(Daemon(flags).serve())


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
        str | None, typer.Option(metavar="PATH", help="What to submit every hour.")
    ] = None,
    cron_user: Annotated[str | None, typer.Option(metavar="NAME", help="Who submits it.")] = None,
) -> None:
    """Write the systemd units and the cron entry for this installation."""
    from pipeline.core.config import SYSTEM_CONFIG, find_config, load_settings
    from pipeline.service import units

    config = find_config(flags)
    if config is None:
        raise UsageError(
            f"The service needs a config file. Write {SYSTEM_CONFIG}, or pass --config."
        )
    settings = load_settings(flags, beneath={"state_dir": units.STATE_DIR})
    setup = units.Installation(units.command_for(sys.executable), str(config), settings.state_dir)
    setup = setup._replace(
        input=os.path.abspath(input or setup.input), feeder=cron_user or setup.feeder
    )
    credential = root / units.CREDENTIAL.lstrip("/")
    try:
        for name, text in units.service_files(setup).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, encoding="utf-8")
            (root / name).chmod(0o644)  # cron ignores a file that its group may write to.
            show(f"Wrote {root / name}")
        credential.parent.mkdir(parents=True, exist_ok=True)
        credential.touch(0o600)
    except OSError as error:
        raise UsageError(
            f"Cannot write {error.filename}: {error.strerror}. Use sudo, or --root DIR."
        ) from None
    show(
        f"""
Next:
  1. Put the MongoDB URI, or the word private, into {units.CREDENTIAL}
  2. Check that {units.USER} and {setup.feeder} can read the config and run {sys.executable},
     and that {setup.feeder} can read {setup.input} (--input names another).
  3. sudo systemd-sysusers && sudo systemd-tmpfiles --create pipeline.conf
  4. sudo systemctl daemon-reload && sudo systemctl enable --now pipeline
  5. sudo {shlex.join([*setup.command, "status", "--state-dir", setup.state_dir])}
To use the timer and not cron: delete /etc/cron.d/pipeline, and enable pipeline-submit.timer."""
    )
