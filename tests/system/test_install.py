"""The package as users get it, away from the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support.project import ROOT


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(project, way):
    source, site = project.folder / "source", project.folder / "site"
    shutil.copytree(ROOT / "pipeline", source / "pipeline")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    pip = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"
    if way == "wheel":
        project.spawn(*pip, "wheel", "--no-deps", "--no-build-isolation", source).finish()
        [package] = project.folder.glob("*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
        for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
            subprocess.run(["git", *words], cwd=source, check=True, capture_output=True)
        package = f"git+{source.as_uri()}"
    project.spawn(
        *pip, "install", "--no-deps", "--no-build-isolation", "--target", site, package
    ).finish()
    shutil.rmtree(source)
    project.environment["PYTHONPATH"] = str(site)
    where = project.python("import pipeline; print(pipeline.__file__)").stdout
    assert where.startswith(str(site))

    project.use_server(None)
    project.records([{"question": "How far is it?"}, {"question": "Who is there?"}])
    command = site / "bin/pipeline"
    project.spawn(command, "run", "input.jsonl", "--job=embed", "--option=text=question").finish()
    exported = project.spawn(command, "export", "--job", "embed").finish().lines
    assert [len(each["embedding"]) for each in exported] == [384, 384]
    query = "search", "the distance", "--job=embed", "--option=text=question", "--json"
    best, _ = project.spawn(command, *query).finish().lines
    assert best["document"]["question"] == "How far is it?"
    project.spawn(command, "report").finish()  # Its template is no Python file.
    project.spawn(command, "init", "starter").finish()
    assert len(list((project.folder / "starter").iterdir())) == 3
