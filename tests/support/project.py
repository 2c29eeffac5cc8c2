"""A user's folder, and the `pipeline` command run in it as a real process."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import psutil

from tests.support.waiting import wait_for

ROOT = Path(__file__).resolve().parent.parent.parent
PIPELINE = [sys.executable, "-m", "pipeline"]
JOB_HEADER = """\
import os, signal, time
from pathlib import Path
from pipeline import Job, join

HERE = Path(__file__).parent

def note(name, text=""):
    with open(HERE / f"{name}.notes", "a") as notes:
        notes.write(f"{text}\\n")

def wait_for_file(name):
    while not (HERE / name).exists():
        time.sleep(0.01)

"""


class Command:
    """A running or finished process. Its output goes to files, so it can be read at any time."""

    def __init__(self, words, folder, environment, name, stdin=None):
        self._stdout, self._stderr = folder / f".{name}.out", folder / f".{name}.err"
        with self._stdout.open("wb") as out, self._stderr.open("wb") as err:
            self.process = psutil.Popen(
                list(map(str, words)),
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
                stdout=out,
                stderr=err,
            )
        if stdin is not None:
            with contextlib.suppress(BrokenPipeError), self.process.stdin as pipe:
                pipe.write(stdin.encode() if isinstance(stdin, str) else stdin)

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def lines(self):
        return [json.loads(line) for line in self.stdout.splitlines()]

    @property
    def counts(self):
        """The summary's counts that are not zero, without the total."""
        names = "stored", "unchanged", "dropped", "duplicate", "failed"
        summary = self.json
        assert summary["records"] == sum(summary[name] for name in names)
        return {name: summary[name] for name in names if summary[name]}

    @property
    def running(self):
        return self.process.poll() is None

    def finish(self, status=0, seconds=300):
        """Wait for the end, and check the exit status unless it is None."""
        with contextlib.suppress(psutil.TimeoutExpired):
            self.process.wait(seconds)
        assert not self.running, f"it did not end:\n{self.stderr}"
        self.status = self.process.returncode
        assert status in (None, self.status), f"exit status {self.status}:\n{self.stderr}"
        return self

    def wait_until(self, condition, what="the condition"):
        def holds():
            running = self.running
            value = condition()
            assert value or running, f"it ended before {what}:\n{self.stderr}"
            return value

        return wait_for(holds, what)

    def wait_to_say(self, text):
        self.wait_until(lambda: text in self.stderr, f"saying {text!r}")

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return self.process.children(recursive=True)
        return []

    def workers(self, stage=""):
        # Those whose template was killed have been adopted.
        adopted = [each for each in psutil.Process(1).children() if self._started_here(each)]
        found = self.descendants() + adopted
        return [each for each in found if title(each).startswith(f"pipeline: {stage}")]

    def _started_here(self, process):
        with contextlib.suppress(psutil.Error):
            return process.cwd() == str(self._stdout.parent)
        return False

    def end(self):
        if self.running:
            for process in (*self.descendants(), self.process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


class Project:
    """The server, the database and the state folder are set in `environment`."""

    def __init__(self, folder, server):
        self.folder, self.state = folder, folder / "state"
        self.prefix = []  # Words in front of every command, such as those that enter a namespace.
        self.workers_live_under = None  # The command that holds a cluster, if one is in use.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PIPELINE_")}
        self.environment = inherited | {
            "PIPELINE_STATE_DIR": str(self.state),
            "PIPELINE_MONGO__DATABASE": f"test_{uuid.uuid4().hex[:12]}",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")])),
        }
        self.use_server(server)
        self._commands, self._numbers = [], itertools.count()
        self.write("config.toml", "")  # So that the developer's own is not found.

    def use_server(self, server):
        """With None, commands use the private server."""
        self.environment.pop("PIPELINE_MONGO__URI", None)
        if server:
            self.environment["PIPELINE_MONGO__URI"] = server.uri
            self.db = server.client[self.environment["PIPELINE_MONGO__DATABASE"]]

    def write(self, name, content):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    def job(self, source):
        """Make this the job. It may use `note`, `wait_for_file` and the imports of JOB_HEADER."""
        self.environment["PIPELINE_JOB__USE"] = str(self.folder / "job.py")
        return self.write("job.py", JOB_HEADER + textwrap.dedent(source))

    def records(self, records, name="input.jsonl"):
        """A number stands for the records {"id": 0}, {"id": 1} and so on."""
        records = ({"id": n} for n in range(records)) if isinstance(records, int) else records
        return self.write(name, "".join(json.dumps(record) + "\n" for record in records))

    def notes(self, name):
        file = self.folder / f"{name}.notes"
        return file.read_text().splitlines() if file.exists() else []

    def spawn(self, *words, stdin=None):
        name = f"command-{next(self._numbers)}"
        command = Command([*self.prefix, *words], self.folder, self.environment, name, stdin)
        self._commands.append(command)
        return command

    def start(self, *arguments, stdin=None):
        return self.spawn(*PIPELINE, *arguments, stdin=stdin)

    def cli(self, *arguments, status=0, stdin=None):
        return self.start(*arguments, stdin=stdin).finish(status)

    def start_run(self, *flags):
        return self.start("run", "input.jsonl", "--json", *flags)

    def run(self, *flags, status=0):
        return self.start_run(*flags).finish(status)

    def python(self, source, status=0):
        script = self.write("script.py", textwrap.dedent(source))
        return self.spawn(sys.executable, script).finish(status)

    def workers(self, command, stage=""):
        holder = self.workers_live_under
        return command.workers(stage) + (holder.workers(stage) if holder else [])

    def failures(self, *arguments):
        return self.cli("failures", "--json", *arguments).lines

    def stored(self, collection="results"):
        """The documents in the order of their `_id`, without the bookkeeping."""
        return self.db[collection].find({}, {"_pipeline": 0}).sort("_id").to_list()

    def close(self):
        for command in self._commands:
            command.end()


def title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline()).strip()
    return ""


def wait_until_gone(processes):
    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(lambda: all(map(is_gone, processes)), "the processes to end")
