"""The files that make a job a systemd service: a daemon that is fed every hour, or a sync."""

import re
import shlex
import sys
from pathlib import Path, PurePath
from typing import NamedTuple

from pipeline.core.config import URI_CREDENTIAL
from pipeline.core.errors import UsageError

USER = "pipeline"
FEEDER = "pipeline-submit"
_UNITS = "etc/systemd/system"
_INSTANCE = "\0"  # Stands for a template's %i until the text around it has been escaped.
_LONGEST_CRON_COMMAND = 998
_EXAMPLE_NAMES = {
    "etc/cron.d/pipeline": "pipeline.cron",
    "etc/sysusers.d/pipeline.conf": "pipeline.sysusers.conf",
    "etc/tmpfiles.d/pipeline.conf": "pipeline.tmpfiles.conf",
}


class Installation(NamedTuple):
    command: list[str]
    name: str  # Empty for the host's first job.
    config: str
    state_dir: str
    input: str  # Empty for a sync of the config's collection.
    feeder: str = FEEDER  # The user that submits.
    sync: bool = False

    @property
    def stem(self) -> str:
        """What its files and folders are called."""
        return f"pipeline-{self.name}" if self.name else "pipeline"

    @property
    def unit(self) -> str:
        return f"pipeline@{self.name}" if self.name else "pipeline"

    @property
    def credential(self) -> str:
        return f"/etc/{self.stem}/{URI_CREDENTIAL}"


def usual_installation(python: str, name: str | None = None) -> Installation:
    # cron ignores a file with any other character in its name.
    if name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}", name):
        raise UsageError(
            f"{name!r} cannot name a service. Use up to 32 letters, digits, - and _, starting "
            "with a letter or a digit."
        )
    # With -P, no module in the working folder can be imported in place of ours.
    return _in_usual_places([python, "-P", "-m", "pipeline"], name or "")


def service_files(setup: Installation) -> dict[str, str | None]:
    """Each file's text, by its path from the root. None marks a file that must be removed."""
    for text in (*setup.command, setup.config, setup.state_dir, setup.input):
        if not text.isprintable() or "\\" in text:
            raise UsageError(f"{text!r} holds a backslash or a control character. Rename it.")
    if set(setup.command[0]) & set("'\""):
        raise UsageError(f"systemd will not run {setup.command[0]}, as it holds a quote. Move it.")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,30}", setup.feeder):
        raise UsageError(f"{setup.feeder!r} is not a user's name.")
    files: dict[str, str | None] = {}
    if setup.name:
        files.update(_instance(setup))
    else:
        files[f"{_UNITS}/pipeline.service"] = _service(setup)
    for path, text_of in (
        (f"{_UNITS}/{setup.stem}-submit.service", _submit_service),
        (f"{_UNITS}/{setup.stem}-submit.timer", _timer),
        (f"etc/cron.d/{setup.stem}", _cron),
    ):
        files[path] = None if setup.sync else text_of(setup)
    files[f"etc/sysusers.d/{setup.stem}.conf"] = _users(setup)
    files[f"etc/tmpfiles.d/{setup.stem}.conf"] = _state_folder(setup)
    return files


def check_state_is_its_own(setup: Installation, root: Path) -> None:
    for file in (root / "etc/tmpfiles.d").glob("pipeline*.conf"):
        if file.stem != setup.stem and file.read_bytes() == _state_folder(setup).encode():
            raise UsageError(
                f"Another service has the state folder {setup.state_dir}, as {file} shows. Give "
                f"this one its own, with state_dir in {setup.config}."
            )


def example_files() -> dict[str, str]:
    """What the repository's systemd/ holds: the files of an installation in /opt/pipeline."""
    setup = usual_installation("/opt/pipeline/venv/bin/python")
    files = service_files(setup) | {"pipeline@.service": _template(setup.command)}
    return {
        _EXAMPLE_NAMES.get(path, PurePath(path).name): text for path, text in files.items() if text
    }


def _in_usual_places(command: list[str], name: str) -> Installation:
    stem = Installation(command, name, "", "", "").stem
    places = f"/etc/{stem}/config.toml", f"/var/lib/{stem}", f"/srv/{stem}/input.jsonl"
    return Installation(command, name, *places)


def _words(setup: Installation, verb: str) -> list[str]:
    inputs = [setup.input] if setup.input and verb != "daemon" else []
    return [*setup.command, verb, "--config", setup.config, "--state-dir", setup.state_dir, *inputs]


def _quoted(word: str) -> str:
    plain = all(each.isalnum() or each in "/._-" for each in word)
    return word if plain else '"' + word.replace('"', '\\"').replace("%", "%%") + '"'


def _command_line(words: list[str]) -> str:
    return " ".join([_quoted(words[0]), *(_quoted(word.replace("$", "$$")) for word in words[1:])])


def _template(command: list[str]) -> str:
    return _service(_in_usual_places(command, _INSTANCE)).replace(_INSTANCE, "%i")


def _instance(setup: Installation) -> dict[str, str]:
    """The template that named jobs share, and all that is particular to this one."""
    emptied = "# An empty value discards the template's.\nExecStart=\nReadWritePaths=\n"
    own = f"[Unit]\nDescription={_description(setup)}\n\n[Service]\n{emptied}{_own_lines(setup)}\n"
    return {
        f"{_UNITS}/pipeline@.service": _template(setup.command),
        # It sorts before override.conf, so that `systemctl edit` has the last word.
        f"{_UNITS}/{setup.unit}.service.d/installed.conf": own,
    }


def _description(setup: Installation) -> str:
    return f"pipeline {'sync' if setup.sync else 'daemon'} {setup.name}".rstrip()


def _own_lines(setup: Installation) -> str:
    return f"""\
ExecStart={_command_line(_words(setup, "sync" if setup.sync else "daemon"))}
WorkingDirectory={str(PurePath(setup.config).parent).replace("%", "%%")}
ReadWritePaths={_quoted(setup.state_dir)}"""


def _service(setup: Installation) -> str:
    return f"""\
[Unit]
Description={_description(setup)}
Wants=network-online.target
After=network-online.target nvidia-persistenced.service
StartLimitIntervalSec=0

[Service]
Type=notify
{_own_lines(setup)}
ExecReload=/bin/kill -HUP $MAINPID
User={USER}
Group={USER}
SyslogIdentifier={setup.stem}
# The MongoDB URI, readable by this service alone. If the file is empty, the config's is used.
LoadCredential={URI_CREDENTIAL}:{setup.credential}

# Models and the private server's mongod are downloaded to the cache.
CacheDirectory=pipeline
Environment=HOME=%C/pipeline XDG_CACHE_HOME=%C/pipeline
UMask=0007

# The daemon asks for more time while its model loads, but not while it downloads mongod.
TimeoutStartSec=15min
WatchdogSec=120
Restart=on-failure
RestartSec=30
# 2 is a wrong config or job, which a restart would not mend.
RestartPreventExitStatus=2
# The daemon stops its workers and its private server itself, in the right order.
KillMode=mixed
TimeoutStopSec=90
# A worker that is killed for memory is replaced.
OOMPolicy=continue
LimitNOFILE=65536

# Left out because they break GPUs or their compilers: PrivateDevices, DevicePolicy,
# ProtectClock, ProcSubset and MemoryDenyWriteExecute.
NoNewPrivileges=yes
CapabilityBoundingSet=
ProtectSystem=strict
ProtectHome=read-only
PrivateTmp=yes
ProtectProc=invisible
ProtectHostname=yes
ProtectControlGroups=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
LockPersonality=yes
SystemCallArchitectures=native

[Install]
WantedBy=multi-user.target
"""


def _submit_service(setup: Installation) -> str:
    return f"""\
[Unit]
Description=Submit the input to the {_description(setup)}
After={setup.unit}.service

[Service]
Type=oneshot
ExecStart={_command_line(_words(setup, "submit"))}
User={setup.feeder}
SupplementaryGroups={USER}
"""


def _timer(setup: Installation) -> str:
    return f"""\
# The alternative to /etc/cron.d/{setup.stem}. Use one or the other.
[Unit]
Description=Submit the input to the {_description(setup)} every hour

[Timer]
OnCalendar=hourly
Persistent=yes

[Install]
WantedBy=timers.target
"""


def _cron(setup: Installation) -> str:
    # To cron, a bare % ends the command.
    line = shlex.join(_words(setup, "submit")).replace("%", "\\%")
    if len(line.encode()) > _LONGEST_CRON_COMMAND:
        raise UsageError("The paths make a command that is too long for cron. Shorten them.")
    comment = "# Prints nothing, so sends no mail, unless something is wrong."
    return f"{comment}\n0 * * * * {setup.feeder} {line}\n"


def _users(setup: Installation) -> str:
    lines = f'u {USER} - "pipeline daemon"\n'
    if setup.feeder != USER and not setup.sync:
        lines += f'u {setup.feeder} - "submits to the pipeline daemon"\nm {setup.feeder} {USER}\n'
    return lines


def _state_folder(setup: Installation) -> str:
    return f"d {_quoted(setup.state_dir)} 2770 {USER} {USER} -\n"


if __name__ == "__main__":  # `python -m pipeline.service.units systemd` renews that folder.
    for name, text in example_files().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
