"""The files that `install-service` writes, checked by the programs that read them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.core.config import Flags
from pipeline.core.errors import UsageError
from pipeline.service import installing, units
from tests.support.project import ROOT

AWKWARD = "100% my $HOME's %n files"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def quietly(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def install(project, name):
    """Returns the root that was written to, the user's folder, and the command."""
    config = project.write(f"{name}/config.toml", "state_dir = 'state'")
    del project.environment["PIPELINE_STATE_DIR"]
    project.state = config.parent / "state"
    flags = "--config", f"{name}/config.toml", "--input", f"{name}/in.jsonl"
    command = project.cli("install-service", "--root", "root", *flags)
    return project.folder / "root", config.parent, command


def test_the_systemd_folder_is_current():
    found = {file.name: file.read_text() for file in (ROOT / "systemd").iterdir()}
    assert found == units.example_files(), "run: python -m pipeline.service.units systemd"


@needs("systemd-analyze")
@pytest.mark.parametrize("name", ["plain", AWKWARD])
def test_systemd_accepts_the_units_with_no_warning_and_reads_the_paths_as_given(project, name):
    root, folder, command = install(project, name)
    files = sorted((root / "etc/systemd/system").iterdir())
    assert len(files) == 3
    assert quietly("systemd-analyze", "verify", "--man=no", *files) == ""

    debug = os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    parsed = quietly("systemd-analyze", "verify", "--man=no", files[-1], env=debug)
    assert f"WorkingDirectory: {folder}\n" in parsed
    assert f"ReadWritePaths: {folder}/state\n" in parsed
    # It shows the line with shell quoting, and before $$ becomes $.
    shown = re.search(r"Command Line: .* daemon (.*)", parsed)[1]
    assert f"{folder}/config.toml" in shown.replace("\\$\\$", "$")
    assert (root / "etc/pipeline/mongo-uri").stat().st_mode & 0o777 == 0o600
    assert "systemctl enable --now pipeline" in command.stdout


@needs("systemd-analyze")
def test_the_interpreter_may_lie_in_a_folder_with_a_space_and_a_percent_sign(tmp_path):
    python = tmp_path / "50% of %h" / "python"
    python.parent.mkdir()
    python.symlink_to(sys.executable)
    files = units.service_files(units.usual_installation(str(python)))
    unit = tmp_path / "pipeline.service"
    unit.write_text(files["etc/systemd/system/pipeline.service"])
    assert quietly("systemd-analyze", "verify", "--man=no", unit) == ""


@needs("systemd-tmpfiles")
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_the_state_folder_is_made_for_the_service_and_its_group_alone(project):
    root, folder, _ = install(project, AWKWARD)
    (root / "etc/passwd").write_text("pipeline:x:61001:61001::/:/bin/false\n")
    (root / "etc/group").write_text("pipeline:x:61001:\n")
    assert "pipeline-submit" in quietly("systemd-sysusers", f"--root={root}", "--dry-run")
    assert quietly("systemd-tmpfiles", f"--root={root}", "--create", "pipeline.conf") == ""
    made = (root / folder.relative_to("/") / "state").stat()
    assert (made.st_uid, made.st_gid, made.st_mode & 0o7777) == (61001, 61001, 0o2770)


def test_the_cron_line_works_as_cron_runs_it(service, project):
    root, folder, _ = install(project, AWKWARD)
    entry = root / "etc/cron.d/pipeline"
    assert entry.read_text().endswith("\n")
    assert entry.stat().st_mode & 0o022 == 0
    *schedule, user, line = entry.read_text().splitlines()[-1].split(maxsplit=6)
    assert (schedule, user) == (["0", "*", "*", "*", "*"], "pipeline-submit")
    command = re.split(r"(?<!\\)%", line)[0].replace("\\%", "%")
    bare = {"PATH": "/usr/bin:/bin", "SHELL": "/bin/sh", "HOME": "/nonexistent", "LOGNAME": user}

    def mail():
        return quietly("/bin/sh", "-c", command, env=bare, cwd="/", stdin=subprocess.DEVNULL)

    (folder / "in.jsonl").write_text('{"id": "é"}\n', encoding="utf-8")
    assert "no daemon is running" in mail()
    service.start("--config", folder / "config.toml")
    assert mail() == ""
    service.wait_for_states("done", "done")
    assert service.values() == {"é": 1}


def test_installing_again_keeps_the_credential(project):
    credential = project.write("root/etc/pipeline/mongo-uri", "mongodb://kept")
    project.environment["PIPELINE_MONGO__URI"] = "mongodb://user:secret@host"
    root, _, command = install(project, "plain")
    assert credential.read_text() == "mongodb://kept"
    written = [file.read_text() for file in root.rglob("*") if file.is_file()]
    assert "secret" not in "".join([*written, command.stdout])


@pytest.mark.parametrize(
    "wrong",
    [
        {"input": "/a\n* * * * * root b"},
        {"config": "/a\\b"},
        {"feeder": "root b"},
        {"command": ["/it's/python"]},
        {"input": "/long" * 200},
    ],
)
def test_what_a_unit_or_cron_could_not_hold_is_refused(wrong):
    with pytest.raises(UsageError):
        units.service_files(units.usual_installation("/python")._replace(**wrong))


def install_here(config=None, name=None, input=None, cron_user=None, sync=False):
    setup = installing.installation_for(Flags(config=config), name, input, cron_user, sync)
    root = Path("root").absolute()
    list(installing.install(setup, root))
    files = (file for file in root.rglob("*") if file.is_file())
    return {str(file.relative_to(root / "etc")): file.read_text() for file in files}


@needs("systemd-analyze")
def test_a_named_job_has_its_own_of_everything_and_leaves_the_others_alone(home, save):
    first = install_here(save("first/config.toml", ""))
    both = install_here(save(f"{AWKWARD}/config.toml", ""), name="my-photos")
    assert first.items() <= both.items()
    assert "pipeline-my-photos/mongo-uri" in both
    assert "--state-dir /var/lib/pipeline-my-photos /srv/" in both["cron.d/pipeline-my-photos"]

    folder = home / "root/etc/systemd/system"
    verify = "systemd-analyze", "verify", "--man=no", folder / "pipeline@my-photos.service"
    assert quietly(*verify, *folder.glob("*-submit.*")) == ""
    parsed = quietly(*verify, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"})
    assert f"WorkingDirectory: {home / AWKWARD}\n" in parsed
    assert "ReadWritePaths: /var/lib/pipeline-my-photos\n" in parsed
    assert len(re.findall(r"Command Line: .* daemon ", parsed)) == 1


def test_a_named_job_takes_neither_the_config_nor_the_state_folder_of_another(save):
    save("etc/config.toml", "state_dir = '/var/lib/pipeline'")
    before = install_here()
    with pytest.raises(UsageError, match=r"Write /etc/pipeline-second/config\.toml"):
        install_here(name="second")
    with pytest.raises(UsageError, match="Another service has the state folder"):
        install_here("etc/config.toml", name="second")
    assert install_here() == before


@pytest.mark.parametrize("name", [None, "photos"])
def test_a_sync_replaces_the_daemon_and_all_that_fed_it(home, save, name):
    save("config.toml", "")
    assert any(path.startswith("cron.d/") for path in install_here(name=name))
    files = install_here(name=name, input="my photos", sync=True)
    assert not [path for path, text in files.items() if "submit" in path + text]
    unit = "pipeline@photos.service.d/installed.conf" if name else "pipeline.service"
    started = re.search("^ExecStart=.+ -m pipeline (.*)", files[f"systemd/system/{unit}"], re.M)[1]
    assert started.startswith("sync --config ") and started.endswith(f' "{home}/my photos"')


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        *(({"name": name}, "letters, digits") for name in ("", "a.b", "../a", "-a", "%i", "a\n")),
        ({"sync": True}, "input.collection"),
        ({"sync": True, "input": "in", "cron_user": "jo"}, "Leave out --cron-user"),
    ],
)
def test_wrong_flags_are_explained_and_nothing_is_written(home, save, wrong, remedy):
    with pytest.raises(UsageError, match=remedy):
        install_here(save("config.toml", ""), **wrong)
    assert not (home / "root").exists()
