"""The files that make the daemon a systemd service, fed every hour."""

import re
import shlex
import sys
from pathlib import Path, PurePath
from typing import NamedTuple

from pipeline.core.config import URI_CREDENTIAL
from pipeline.core.errors import UsageError

USER = "pipeline"
FEEDER = "pipeline-submit"
STATE_DIR = "/var/lib/pipeline"
CREDENTIAL = f"/etc/pipeline/{URI_CREDENTIAL}"
_LONGEST_CRON_COMMAND = 998
_EXAMPLE_NAMES = {
    "etc/cron.d/pipeline": "pipeline.cron",
    "etc/sysusers.d/pipeline.conf": "pipeline.sysusers.conf",
    "etc/tmpfiles.d/pipeline.conf": "pipeline.tmpfiles.conf",
}


class Installation(NamedTuple):
    command: list[str]
    config: str = "/etc/pipeline/config.toml"
    state_dir: str = STATE_DIR
    input: str = "/srv/pipeline/input.jsonl"
    feeder: str = FEEDER  # The user that submits.


def service_files(setup: Installation) -> dict[str, str]:
    """Their texts, by their paths from the root."""
    for text in (*setup.command, *setup[1:]):
        if not text.isprintable() or "\\" in text:
            raise UsageError(f"{text!r} holds a backslash or a control character. Rename it.")
    if set(setup.command[0]) & set("'\""):
        raise UsageError(f"systemd will not run {setup.command[0]}, as it holds a quote. Move it.")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,30}", setup.feeder):
        raise UsageError(f"{setup.feeder!r} is not a user's name.")
    where = ["--config", setup.config, "--state-dir", setup.state_dir]
    submit = [*setup.command, "submit", *where, setup.input]
    return {
        "etc/systemd/system/pipeline.service": _service(setup, [*setup.command, "daemon", *where]),
        "etc/systemd/system/pipeline-submit.service": _submit_service(setup, submit),
        "etc/systemd/system/pipeline-submit.timer": _TIMER,
        "etc/cron.d/pipeline": _cron(setup, submit),
        "etc/sysusers.d/pipeline.conf": _users(setup),
        "etc/tmpfiles.d/pipeline.conf": f"d {_quoted(setup.state_dir)} 2770 {USER} {USER} -\n",
    }


def example_files() -> dict[str, str]:
    """What the repository's systemd/ holds: the files of an installation in /opt/pipeline."""
    files = service_files(Installation(command_for("/opt/pipeline/venv/bin/python")))
    return {_EXAMPLE_NAMES.get(path, PurePath(path).name): text for path, text in files.items()}


def command_for(python: str) -> list[str]:
    return [python, "-P", "-m", "pipeline"]  # -P: nothing in the working folder stands in for us.


def _quoted(word: str) -> str:
    plain = all(each.isalnum() or each in "/._-" for each in word)
    return word if plain else '"' + word.replace('"', '\\"').replace("%", "%%") + '"'


def _command_line(words: list[str]) -> str:
    return " ".join([_quoted(words[0]), *(_quoted(word.replace("$", "$$")) for word in words[1:])])


def _service(setup: Installation, daemon: list[str]) -> str:
    return f"""\
[Unit]
Description=pipeline daemon
Wants=network-online.target
After=network-online.target nvidia-persistenced.service
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={_command_line(daemon)}
ExecReload=/bin/kill -HUP $MAINPID
WorkingDirectory={str(PurePath(setup.config).parent).replace("%", "%%")}
User={USER}
Group={USER}
SyslogIdentifier=pipeline
# The MongoDB URI, readable by this service alone. If the file is empty, the config's is used.
LoadCredential={URI_CREDENTIAL}:{CREDENTIAL}

# Models and the private server's mongod are downloaded to the cache.
CacheDirectory=pipeline
Environment=HOME=%C/pipeline XDG_CACHE_HOME=%C/pipeline
ReadWritePaths={_quoted(setup.state_dir)}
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


def _submit_service(setup: Installation, submit: list[str]) -> str:
    return f"""\
[Unit]
Description=Submit the input to the pipeline daemon
After=pipeline.service

[Service]
Type=oneshot
ExecStart={_command_line(submit)}
User={setup.feeder}
SupplementaryGroups={USER}
"""


_TIMER = """\
# The alternative to /etc/cron.d/pipeline. Use one or the other.
[Unit]
Description=Submit the input to the pipeline daemon every hour

[Timer]
OnCalendar=hourly
Persistent=yes

[Install]
WantedBy=timers.target
"""


def _cron(setup: Installation, submit: list[str]) -> str:
    # To cron, a bare % ends the command.
    line = shlex.join(submit).replace("%", "\\%")
    if len(line.encode()) > _LONGEST_CRON_COMMAND:
        raise UsageError("The paths make a command that is too long for cron. Shorten them.")
    comment = "# Prints nothing, so sends no mail, unless something is wrong."
    return f"{comment}\n0 * * * * {setup.feeder} {line}\n"


def _users(setup: Installation) -> str:
    feeder = f'u {setup.feeder} - "submits to the pipeline daemon"\nm {setup.feeder} {USER}\n'
    return f'u {USER} - "pipeline daemon"\n' + feeder * (setup.feeder != USER)


if __name__ == "__main__":  # `python -m pipeline.service.units systemd` renews that folder.
    for name, text in example_files().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
