"""Finding a model in the Hugging Face cache, when the hub does not help."""

import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pipeline.jobs.embed import Embed

FIND = """
    from pipeline.jobs.embed import Embed

    print(Embed(revision={revision!r}).__built_in__.hub_model.folder)
"""


@pytest.fixture
def snapshot(project):
    """The default model, as if a program that reads only some of its files had cached it."""
    whole = Embed().__built_in__.hub_model.folder
    repository = project.folder / "hub" / whole.parent.parent.name
    shutil.copytree(whole.parent.parent / "refs", repository / "refs")
    shutil.copytree(whole, copy := repository / "snapshots" / whole.name, copy_function=_link)
    project.environment["HF_HUB_CACHE"] = str(project.folder / "hub")
    return copy


def _link(source, copy):
    os.symlink(os.path.realpath(source), copy)


@pytest.fixture
def hub(project):
    def answer_with(status):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            do_HEAD = do_GET

        servers.append(server := HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever).start()
        project.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        project.environment["HF_HUB_CACHE"] = str(project.folder / "hub")

    servers = []
    yield answer_with
    for server in servers:
        server.shutdown()


@pytest.mark.parametrize(
    "lacking", ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json"]
)
def test_a_partly_cached_model_is_refused_offline(project, snapshot, lacking):
    project.environment["HF_HUB_OFFLINE"] = "1"
    (snapshot / lacking).unlink()
    assert f"Its cached copy lacks {lacking}" in project.python(FIND.format(revision=""), 1).stderr


def test_a_partly_cached_model_is_refused_while_the_hub_is_down(project, snapshot, hub):
    hub(503)
    (snapshot / "modules.json").unlink()
    without_pauses = "\n    import time\n    time.sleep = lambda _: None" + FIND.format(revision="")
    assert "cached copy lacks modules.json" in project.python(without_pauses, 1).stderr


def test_a_model_that_is_known_to_lack_a_file_needs_no_hub(project, snapshot):
    project.environment["HF_HUB_OFFLINE"] = "1"
    (snapshot / "modules.json").unlink()
    for file in "modules.json", "chat_template.jinja":
        project.write(snapshot.parent.parent / ".no_exist" / snapshot.name / file, "")
    assert project.python(FIND.format(revision="")).stdout.strip() == str(snapshot)


def test_a_revision_is_a_branch_a_tag_or_a_commit(project, snapshot):
    project.environment["HF_HUB_OFFLINE"] = "1"
    shutil.copytree(snapshot, other := snapshot.with_name("a" * 40), symlinks=True)
    project.write(snapshot.parent.parent / "refs/v2", other.name)
    for revision, folder in {"": snapshot, "v2": other, other.name: other}.items():
        assert project.python(FIND.format(revision=revision)).stdout.strip() == str(folder)
    assert "Cannot load the model" in project.python(FIND.format(revision="v3"), 1).stderr


def test_a_gated_model_names_the_token(project, hub):
    hub(401)
    assert "set HF_TOKEN" in project.python(FIND.format(revision=""), 1).stderr
