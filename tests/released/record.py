"""Records what a release stores and offers."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from tests.released import recording, steps
from tests.support.project import Project


def record(project, folder):
    for words in steps.RUNS.values():
        project.cli("run", *words)
    offered = steps.offered(project)
    project.cli("submit", *steps.TABLE, *steps.FRAGILE)
    project.cli("cancel", project.cli("submit", "input.jsonl", *steps.FRAGILE, "--json").json["id"])
    status = project.cli("status", "--json").json
    failed = [each["id"] for each in status["runs"] + status["submissions"] if each["failed"]]
    history = {
        "runs": status["runs"],
        "submissions": status["submissions"],
        "failures": {str(id): project.failures(id) for id in failed},
    }
    folder.mkdir(parents=True)
    recording.write(project, folder / "offered.txt", "\n".join(sorted(offered)))
    recording.write(project, folder / "history.json", history)
    recording.save(project, folder)


def main():
    parser = argparse.ArgumentParser("python -m tests.released.record", description=__doc__)
    parser.add_argument("source", type=lambda path: Path(path).resolve(), metavar="SOURCE")
    parser.add_argument("name", metavar="NAME")
    chosen = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="release-") as folder,
        contextlib.closing(Project(Path(folder), None)) as project,
    ):
        project.environment["PYTHONPATH"] = str(chosen.source)
        steps.furnish(project)
        found = project.spawn(sys.executable, "-c", "import pipeline; print(pipeline.__file__)")
        if not Path(found.finish().stdout.strip()).is_relative_to(chosen.source):
            raise SystemExit(
                f"{chosen.source} holds no package `pipeline`. Unpack a release there."
            )
        with steps.private_server(project):
            record(project, steps.HERE / "recordings" / chosen.name)


if __name__ == "__main__":
    main()
