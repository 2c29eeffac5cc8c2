"""`make demo`, with stand-ins for the installers and the real product."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support.project import ROOT

CPU_BUILD_BY_UV = ["pip uv", "uv cpu torch>=2.11"]


@pytest.fixture
def demo(project):
    shutil.copytree(ROOT / "demo", project.folder / "demo")
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, project.folder)
    tools = project.folder / ".demo/venv/bin"
    project.environment["PATH"] = f"{tools}:{project.environment['PATH']}"

    def run(listed="2.13.0", uv=0, gpu=False, pipeline="true"):
        for name, body in {
            "no-python": "true",
            "nvidia-smi": f"exit {int(not gpu)}",
            "pip": f'[ $1 = index ] && echo "{listed}" || {{ shift 4; echo pip $* >>pip.notes; }}',
            "uv": f"shift 5; echo uv $* >>pip.notes; exit {uv}",
            "pipeline": f'{pipeline} "$@"',
        }.items():
            project.write(tools / name, f"#!/bin/sh\n{body}\n").chmod(0o755)
        project.environment.pop("MAKEFLAGS", None)  # `make test TORCH=...` would pass that on.
        return project.spawn("make", "demo", "PYTHON=no-python", "TORCH=torch").finish().stdout

    return run


@pytest.mark.parametrize(
    ("host", "installs"),
    [
        ({"listed": "2.14.0, 2.13.0+cpu, 2.12.0+cpu"}, ["pip torch==2.13.0+cpu torch>=2.11"]),
        ({}, CPU_BUILD_BY_UV),
        ({"uv": 1}, [*CPU_BUILD_BY_UV, "pip torch"]),
        ({"gpu": True}, ["pip torch"]),
    ],
)
def test_it_installs_the_smallest_torch_that_will_do_and_only_once(project, demo, host, installs):
    demo(**host)
    demo(**host)
    assert project.notes("pip") == [*installs, "pip --editable .[demo]"]


def test_it_ends_with_the_right_answer(demo):
    printed = demo(pipeline=Path(sys.executable).with_name("pipeline"))
    assert "20 stored" in printed
    assert "limescale" in printed.split("$ pipeline search")[1].splitlines()[2]
