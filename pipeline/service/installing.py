"""What `install-service` does: settles an installation from the flags, and writes its files."""

import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from pipeline.core import config
from pipeline.core.errors import UsageError
from pipeline.service import units
from pipeline.service.units import Installation


def installation_for(
    flags: config.Flags, name: str | None, input: str | None, cron_user: str | None, sync: bool
) -> Installation:
    usual = units.usual_installation(sys.executable, name)
    file = _config_file(flags, usual)
    settings = config.load_settings(replace(flags, config=file), {"state_dir": usual.state_dir})
    if sync:
        _check_sync(file, input, cron_user)
        usual = usual._replace(input="")
    return usual._replace(
        config=str(file),
        state_dir=settings.state_dir,
        input=os.path.abspath(input) if input else usual.input,
        feeder=cron_user or usual.feeder,
        sync=sync,
    )


def install(setup: Installation, root: Path) -> Iterator[str]:
    """Write the files, and yield a line about each."""
    credential = root / setup.credential.lstrip("/")
    try:
        units.check_state_is_its_own(setup, root)
        for name, text in units.service_files(setup).items():
            file = root / name
            if text is not None:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text, encoding="utf-8")
                file.chmod(0o644)  # cron ignores a file that its group may write to.
                yield f"Wrote {file}"
            elif file.exists():
                file.unlink()
                yield f"Removed {file}, since a sync takes no submissions"
        credential.parent.mkdir(parents=True, exist_ok=True)
        credential.touch(0o600)
    except OSError as error:
        raise UsageError(
            f"Cannot write {error.filename}: {error.strerror}. Use sudo, or --root DIR."
        ) from None


def next_steps(setup: Installation) -> str:
    users = units.USER if setup.sync else f"{units.USER} and {setup.feeder}"
    reader = units.USER if setup.sync else setup.feeder
    reading = timer = ""
    if setup.input:
        reading = f",\n     and that {reader} can read {setup.input} (--input names another)"
    if not setup.sync:
        timer = (
            f"\nTo use the timer and not cron: delete /etc/cron.d/{setup.stem}, and enable "
            f"{setup.stem}-submit.timer."
        )
    return f"""
Next:
  1. Put the MongoDB URI, or the word private, into {setup.credential}
  2. Check that {users} can read the config and run {setup.command[0]}{reading}.
  3. sudo systemd-sysusers && sudo systemd-tmpfiles --create {setup.stem}.conf
  4. sudo systemctl daemon-reload && sudo systemctl enable --now {setup.unit}
  5. sudo {shlex.join([*setup.command, "status", "--state-dir", setup.state_dir])}{timer}"""


def _config_file(flags: config.Flags, usual: Installation) -> Path:
    found = config.find_config(flags)
    if usual.name and not flags.config:
        if os.path.isfile(usual.config):
            return Path(usual.config)
        if found == config.SYSTEM_CONFIG:  # That file belongs to the host's first job.
            found = None
    if found is None:
        raise UsageError(
            f"The service needs a config file. Write {usual.config}, or pass --config."
        )
    return found


def _check_sync(file: Path, input: str | None, cron_user: str | None) -> None:
    if cron_user:
        raise UsageError("A sync has no cron entry. Leave out --cron-user, or --sync.")
    # The unit passes the config on, but no other flag.
    collection = config.load_settings(config.Flags(config=file)).input.collection
    if bool(collection) == bool(input):
        raise UsageError(
            f"A sync needs one source, and has {'two' if input else 'none'}. Either set "
            f"input.collection in {file}, or pass --input PATH."
        )
