"""The reference pages and the example config keep up with the code."""

import operator
import re
import tomllib

import pytest
import typer.main

from pipeline.cli import app
from pipeline.core.config import SETTING_TYPES, Flags, load_settings
from pipeline.core.settings import Settings
from tests.support.project import ROOT

COMMANDS = typer.main.get_command(app).commands


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def section(heading):
    return page("commands.md").split(f"\n## {heading}\n")[1].split("\n## ")[0]


def fields_in(value):
    if isinstance(value, dict):
        return set(value) | fields_in(list(value.values()))
    return set().union(*map(fields_in, value)) if isinstance(value, list) else set()


def test_the_settings_page_has_a_row_for_every_setting_and_no_other():
    rows = re.findall(r"^\| `([\w.]+)` \|", page("settings.md"), re.MULTILINE)
    assert sorted(rows) == sorted(SETTING_TYPES)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_commands_page_names_every_flag_of(name):
    flags = {flag for each in COMMANDS[name].params for flag in each.opts if flag.startswith("--")}
    assert f"`pipeline {name}" in section(name)
    assert flags <= set(re.findall(r"--[a-z-]+", section(name) + section("Shared flags")))


def test_the_commands_page_names_every_json_field(project):
    project.job("class Copy(Job): pass")
    printed = {
        "try": project.cli("try", project.write("input.jsonl", "[1]"), "--json", status=1).json,
        "run": project.run(status=1).json,
        **{name: project.cli(name, "--json").json for name in ("failures", "plan", "status")},
    }
    for name, value in printed.items():
        assert fields_in(value) <= set(re.findall(r"`(\w+)`", section(name) + section("run"))), name


@pytest.mark.parametrize("name", ["settings.md", "inputs.md"])
def test_the_toml_examples_load(save, name):
    (example,) = re.findall(r"```toml\n(.*?)```", page(name), re.DOTALL)
    assert load_settings(Flags()) != load_settings(Flags(config=save("example.toml", example)))


def test_the_example_config_sets_nothing_and_shows_every_setting_at_its_default(save):
    text = (ROOT / "config.toml").read_text(encoding="utf-8")
    assert not any(tomllib.loads(text).values())
    active = re.sub(r"^# (\w+ = )", r"\1", text, flags=re.MULTILINE)
    shown, tree = load_settings(Flags(config=save("all.toml", active))), tomllib.loads(active)
    for name in SETTING_TYPES:
        table, _, last = name.rpartition(".")
        assert last in tree.get(table, tree)
        default = operator.attrgetter(name)(Settings())
        assert default in (None, "", operator.attrgetter(name)(shown)), name
