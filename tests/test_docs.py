"""Runs the manual's snippets in order.

A `python` block is saved if its first line names a file, and is otherwise run. An `sh` block is
run, and a `shell` block is not. A `text` block is part of what the block before it printed.
"""

import os
import re
import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.support.project import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HAVE_OWN_TESTS = {"calls.md", "examples.md", "prompts.md", "service.md"}
RUNNABLE = [
    page
    for page in PAGES
    if page.name not in HAVE_OWN_TESTS and re.search("^```(sh|python)$", page.read_text(), re.M)
]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
def test_the_snippets_run_and_print_what_the_page_shows(project, page):
    project.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    project.records([{"id": 1, "author": 2, "product_id": 3, "text": "Some words"}])
    project.write("docs/operating.md", (ROOT / "docs/operating.md").read_bytes())
    photos = distribution("scikit-learn").locate_file("sklearn/datasets/images")
    shutil.copytree(photos, project.folder / "photos")
    folder, printed, text = project.folder, "", page.read_text()
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if language == "text":
            assert code.strip() in printed
        elif language == "python" and (named := re.match(r"# (\w+\.py)\n", code)):
            (folder / named[1]).write_text(code)
            if folder == project.folder:  # No command on the page uses it.
                assert project.run("--job", named[1]).counts == {"stored": 1}
        elif language == "python":
            printed = project.python(code).stdout
        elif language == "sh":
            printed = project.spawn("sh", "-ec", f'cd "$0"\n{code}pwd', folder).finish().stdout
            folder = Path(printed.splitlines()[-1])


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


@pytest.mark.parametrize("index", ["README.md", "docs/README.md"])
def test_every_page_is_in_the_index(index):
    linked = re.findall(r"\]\((?:docs/)?(\w+\.md)\)", (ROOT / index).read_text())
    assert {page.name for page in PAGES} - {"README.md", *linked} == set()


def test_the_web_application_gets_its_answer_from_a_daemon(project):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/calls.md").read_text(), re.S)
    project.job("""
        class Results(Job):
            def infer(self, items):
                return [{"embedding": [len(item["text"])]} for item in items]
    """)
    project.start("daemon").wait_until((project.state / "calls.sock").exists)
    asked = project.python(code + 'print(application({"QUERY_STRING": "q=tea"}, print))')
    assert asked.stdout.startswith("200 OK") and asked.stdout.endswith("[b'[3]']\n")


def test_the_architecture_names_every_package_and_only_files_that_exist():
    text, source = (ROOT / "docs/architecture.md").read_text(), ROOT / "pipeline"
    files = re.findall(r"`([\w/]+\.py)`", text)
    assert files and [file for file in files if not (source / file).exists()] == []
    packages = {marker.parent.name for marker in source.glob("*/__init__.py")}
    assert packages <= set(re.findall(r"`(\w+)`", text))
