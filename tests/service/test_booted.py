"""The steps of docs/service.md, and the service's life, under a booted systemd."""

import json
from urllib.parse import quote

import pytest

from tests.service.machine import booted
from tests.support.servers import Mongod
from tests.support.waiting import wait_for

JOB = """
import os
from pipeline import Job

class Results(Job):
    key = "id"
    factor: int = 1

    def infer(self, items):
        confined = os.getuid() != 0 and not os.access("/var/open-to-all", os.W_OK)
        return [{"value": self.factor * item["id"], "confined": confined} for item in items]
"""
CONFIG = "job.use = 'job.py'\njob.options.factor = {}\ndevice.use = 'cpu'\n"


@pytest.fixture
def server():
    with Mongod("--filePermissions", "0777") as server:
        server.folder.chmod(0o711)
        yield server


@pytest.fixture
def machine(tmp_path, server):
    with booted(tmp_path, server.folder) as machine:
        machine.sh("mkdir -m 777 /var/open-to-all")
        yield machine


def install(machine, stem, flags, factor, uri):
    """Follows the steps that the command prints."""
    machine.write(f"/etc/{stem}/job.py", JOB)
    machine.write(f"/etc/{stem}/config.toml", CONFIG.format(factor))
    steps = machine.sh(f"pipeline install-service {flags}").splitlines()
    machine.write(f"/etc/{stem}/mongo-uri", uri)
    for step in steps:
        if step.startswith(("  3. ", "  4. ")):
            machine.sh(step[5:].replace("sudo ", ""))


def feed(machine, stem, id):
    """Runs the cron entry's command as its user. Returns what cron would mail."""
    machine.write(f"/srv/{stem}/input.jsonl", json.dumps({"id": id}))
    user, command = machine.sh(f"tail -1 /etc/cron.d/{stem}").split(maxsplit=6)[5:]
    as_user = f"setpriv --reuid={user} --regid={user} --init-groups"
    return machine.sh(f"{as_user} env -i PATH=/usr/bin:/bin /bin/sh", stdin=command)


def test_the_service_is_fed_reloaded_and_revived_beside_a_named_one(machine, server):
    def wait_for_result(id, value):
        wanted = {"_id": id, "value": value, "confined": True}
        wait_for(lambda: server.client.pipeline.results.find_one(wanted), f"the result {wanted}")

    def wait_to_log(text, times=1, unit="pipeline"):
        wait_for(lambda: machine.journal(f"--unit={unit}").count(text) >= times, repr(text))

    socket = quote(f"{machine.inside[server.folder]}/m.sock", safe="")
    install(machine, "pipeline", "", 1, f"mongodb://{socket}")
    assert machine.show("pipeline", "SubState") == "running"
    assert feed(machine, "pipeline", 1) == ""
    wait_for_result(1, 1)

    first_process = machine.show("pipeline", "MainPID")
    machine.write("/etc/pipeline/config.toml", CONFIG.format(10))
    machine.sh("systemctl reload pipeline")
    wait_to_log("Reloaded.")
    machine.sh("systemctl start pipeline-submit.service")  # What the timer starts.
    wait_for_result(1, 10)
    assert machine.show("pipeline", "MainPID") == first_process

    install(machine, "pipeline-second", "--name second", 7, "private")
    assert feed(machine, "pipeline-second", 2) == ""
    wait_to_log("Submission 1 is done", unit="pipeline@second")
    exported = machine.sh(
        "cd /etc/pipeline-second; pipeline export --state-dir /var/lib/${PWD##*/}"
    )
    assert json.loads(exported) == {"_id": 2, "value": 14, "confined": True}
    machine.sh("systemctl stop pipeline@second")
    assert machine.show("pipeline@second", "Result") == "success"

    impatient = "[Service]\nRestartSec=0\nWatchdogSec=5\nLimitCORE=0\n"
    machine.write("/etc/systemd/system/pipeline.service.d/override.conf", impatient)
    machine.sh(f"systemctl daemon-reload; kill -KILL {first_process}")
    wait_to_log("Ready.", times=2)
    beats = set()
    wait_for(
        lambda: beats.add(machine.show("pipeline", "WatchdogTimestampMonotonic")) or len(beats) > 1,
        "systemd to hear a heartbeat",
    )

    machine.sh(f"kill -STOP {machine.show('pipeline', 'MainPID')}")
    feed(machine, "pipeline", 3)
    wait_to_log("Failed with result 'watchdog'")
    wait_for_result(3, 30)
    assert server.client.pipeline.results.distinct("_id") == [1, 3]
    machine.sh("systemctl stop pipeline")
    assert machine.show("pipeline", "Result") == "success"
