"""Runs the manual's snippets in order.

A `python` block is saved if its first line names a file, and is otherwise run. An `sh` block is
run, and a `shell` block is not. A `text` block is part of what the block before it printed.
"""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.project import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        "README",
        "docs/batched",
        "docs/jobs",
        "docs/migrating",
        "docs/search",
        "docs/sync",
        "docs/testing",
        "docs/tutorial",
    ],
)
def test_the_snippets_run_and_print_what_the_page_shows(project, page):
    project.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    project.records([{"id": 1, "author": 2, "product_id": 3, "text": "Some words"}])
    folder, printed = project.folder, ""
    text = (ROOT / f"{page}.md").read_text()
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]
