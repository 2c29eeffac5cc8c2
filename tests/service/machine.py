"""A machine with a booted systemd, in namespaces of its own, where the program is installed."""

import contextlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import psutil
import pytest

from pipeline.mongo.private.install import find_mongod
from tests.support.project import ROOT
from tests.support.waiting import wait_for

NAMESPACES = "--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup"
PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Machine:
    def __init__(self, first_process, shown):
        self._pid = first_process.pid
        # Under /opt, since the service's user can enter neither root's home nor the host's /tmp.
        self.inside = {folder: f"/opt/shown/{number}" for number, folder in enumerate(shown)}

    def sh(self, script, stdin="", check=True):
        enter = "nsenter", f"--target={self._pid}", *NAMESPACES, "--root", "--wd"
        done = subprocess.run(
            [*enter, "sh", "-ec", f"umask 022; {script}"],
            input=stdin,
            capture_output=True,
            text=True,
            env={"PATH": PATH},
        )
        printed = (done.stdout + done.stderr).strip()
        assert not (check and done.returncode), f"{script}\n{printed}\n{self.journal()}"
        return printed

    def write(self, path, text):
        self.sh(f"mkdir -p {Path(path).parent}; cat > {path}", text)

    def show(self, unit, name):
        return self.sh(f"systemctl show --value --property={name} {unit}")

    def journal(self, flags=""):
        return self.sh(f"journalctl --output=cat {flags}", check=False)


@contextlib.contextmanager
def booted(scratch, *also_shown):
    python, mongod = Path(sys.executable).resolve(), find_mongod().resolve()
    packages = Path(sysconfig.get_path("purelib"))
    shown = [ROOT, packages, python.parents[1], mongod.parents[1], *also_shown]
    with _own_cgroup() as cgroup, _started(cgroup, scratch, shown) as machine:
        source, packages, python_home, mongod_home = (machine.inside[each] for each in shown[:4])
        machine.sh(f"""
            echo {python_home}/lib > /etc/ld.so.conf.d/python.conf && ldconfig
            {python_home}/bin/{python.name} -m venv --without-pip /opt/pipeline/venv
            cd /opt/pipeline/venv/lib/python*/site-packages
            printf '%s\\n' {source} {packages} > shown.pth
            ln -sf {mongod_home}/bin/mongod /usr/local/bin/mongod
            rm -f /usr/local/bin/pipeline
            echo 'exec /opt/pipeline/venv/bin/python -P -m pipeline "$@"' > /usr/local/bin/pipeline
            chmod +x /usr/local/bin/pipeline
        """)
        yield machine


@contextlib.contextmanager
def _own_cgroup():
    """systemd takes over the control group that it starts in, so it gets a new one."""
    mounts = [each.mountpoint for each in psutil.disk_partitions(True) if each.fstype == "cgroup2"]
    if os.geteuid() or not mounts or not os.path.exists("/lib/systemd/systemd"):
        pytest.skip("this needs root, cgroup2 and systemd")
    ours = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    try:
        cgroup = Path(tempfile.mkdtemp(prefix="pipeline-test-", dir=mounts[0] + ours))
    except OSError as error:
        pytest.skip(f"cannot make a control group: {error}")
    cgroup.chmod(0o755)
    try:
        yield cgroup
    finally:
        wait_for(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), "the machine")
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)


@contextlib.contextmanager
def _started(cgroup, scratch, shown):
    join = "sh", "-ec", 'echo $$ > "$0/cgroup.procs"; exec "$@"', cgroup
    # The machine ends with the tests, however they end.
    unshare = "setpriv", "--pdeathsig=KILL", "unshare", *NAMESPACES, "--fork", "--kill-child"
    boot = "sh", Path(__file__).with_name("boot.sh"), scratch, *shown
    with (
        tempfile.TemporaryFile("w+") as log,
        psutil.Popen(
            [*join, *unshare, *boot], stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as holder,
    ):

        def machine_if_up():
            if holder.poll() is not None:
                log.seek(0)
                pytest.skip(f"systemd cannot boot here: {log.read()}")
            with contextlib.suppress(psutil.NoSuchProcess):
                for first in holder.children():
                    machine = Machine(first, shown)
                    if first.name() == "systemd" and _is_up(machine):
                        return machine
            return None

        try:
            yield wait_for(machine_if_up, "systemd to boot")
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                holder.kill()


def _is_up(machine):
    return machine.sh("systemctl is-active systemd-journald", check=False) == "active"
