"""A model is prepared once, safely, and after that a run needs no torch and tells nobody."""

import os
import signal
import sys

import numpy as np
import pytest

from pipeline.jobs.embed import Embed
from pipeline.models import cache, preparing
from pipeline.models.cpu import export
from pipeline.models.library import LibraryNetwork
from tests.jobs import tiny
from tests.support import namespace
from tests.support.project import wait_until_gone

TEXTS = tiny.texts(20)
# It sends every address to this host's own loopback, and counts the packets that arrive there.
RECORDING_NETWORK = """
    import os, socket, subprocess, sys

    subprocess.run("ip route add local default dev lo".split(), check=True)
    packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
    packets.setblocking(False)

    def attempts():
        count = 0
        try:
            while packets.recv(64):
                count += 1
        except BlockingIOError:
            return count

    for name in "CI", "TF_BUILD", "JENKINS_URL", "HF_HUB_OFFLINE":  # These turn reports off.
        os.environ.pop(name, None)
    for precision in "auto", "int8":
        words = "try", "input.jsonl", "--job=embed", f"--option=model={os.getcwd()}/model"
        command = sys.executable, "-m", "pipeline", *words, f"--option=precision={precision}"
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    quiet = attempts()
    socket.socket(socket.AF_INET, socket.SOCK_DGRAM).sendto(b"x", ("127.0.0.1", 9))
    print([quiet, attempts()])
"""


@pytest.fixture
def project(project):
    """With a tiny model, and a cache of its own."""
    tiny.save_model(project.folder / "model")
    project.records({"id": n, "text": text} for n, text in enumerate(TEXTS))
    project.environment |= {
        cache.ROOT_VARIABLE: str(project.folder / "cache"),
        "PIPELINE_DEVICE__USE": "cpu",
    }
    return project


def test_a_killed_export_is_made_again_once_and_then_nothing_imports_torch(project):
    flags = "--job", "embed", "--key", "id", "--option", f"model={project.folder}/model"
    killed = project.start_run(*flags)
    killed.wait_until(lambda: list(project.folder.glob("cache/export-*.draft")))
    children = killed.descendants()
    killed.process.send_signal(signal.SIGKILL)
    wait_until_gone(children)
    assert list(project.folder.glob("cache/export-*.draft"))

    runs = [project.start_run(*flags, "--collection", name) for name in ("one", "two")]
    assert [run.finish().counts for run in runs] == [{"stored": 20}] * 2
    entries = [each.name for each in (project.folder / "cache").iterdir() if each.is_dir()]
    assert sorted(name.partition("-")[0] for name in entries) == [
        "card",
        "compiled",
        "export",
        "revision",
    ]

    project.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    imports = project.run(*flags).stderr + project.cli("search", "tea", *flags).stderr
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "openvino" in imported and not imported & {"torch", "transformers"}
    stored = [each["embedding"].as_vector().data for each in project.stored("embed")]
    assert np.allclose(stored, tiny.vectors(tiny.loaded(Embed, project.folder / "model"), TEXTS))


def test_nothing_reports_its_use(project):
    namespace.require(namespace.OWN_NETWORK)
    project.prefix = namespace.OWN_NETWORK
    project.environment["HOME"] = str(project.folder)
    ours, with_a_test_packet = project.python(RECORDING_NETWORK).json
    assert ours == 0 and with_a_test_packet > 0
    assert not (project.folder / "intel").exists()  # Where OpenVINO keeps its user's id.


def test_changed_weights_are_exported_again(tmp_path):
    model = tiny.save_model(tmp_path)
    before, status = tiny.vectors(tiny.loaded(Embed, tmp_path), TEXTS), os.stat(tmp_path)
    model.get_input_embeddings().weight.data.neg_()
    model.save_pretrained(tmp_path)
    for file in tmp_path.iterdir():
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert np.abs(tiny.vectors(tiny.loaded(Embed, tmp_path), TEXTS) - before).max() > 0.1


def test_an_export_that_is_wrong_only_on_long_texts_is_not_used(tmp_path, monkeypatch, caplog):
    tiny.save_model(tmp_path)
    forward = export.LibraryNetwork(
        Embed(model=str(tmp_path)).__built_in__.hub_model, "cpu", export.torch.float32
    )
    kind, usual = type(forward.module), type(forward.module).forward
    monkeypatch.setattr(
        kind, "forward", lambda self, ids, mask: usual(self, ids, mask) + int(ids.shape[1] > 150)
    )
    assert isinstance(
        tiny.loaded(Embed, tmp_path).__built_in__.network.choice.network, LibraryNetwork
    )
    assert "as OpenVINO cannot take it: its results are" in caplog.text


def test_an_export_that_crashes_leaves_the_model_to_torch(tmp_path, monkeypatch, caplog):
    tiny.save_model(tmp_path)
    job = Embed(model=str(tmp_path))
    job.__built_in__.prepare()
    with monkeypatch.context() as patch:
        patch.setattr(preparing, "sys", type(sys)("without transformers"))
        preparing.sys.modules = {}
        crash = ["sh", "-c", "kill -SEGV $$"]
        patch.setattr(preparing.processes, "python_command", lambda *_: crash)
        job.load_model("cpu")
    assert isinstance(job.__built_in__.network.choice.network, LibraryNetwork)
    assert "ended with status -11" in caplog.text


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch, caplog):
    tiny.save_model(tmp_path)
    monkeypatch.setenv(cache.ROOT_VARIABLE, str(tmp_path / "config.json/cache"))
    assert tiny.vectors(tiny.loaded(Embed, tmp_path), TEXTS).shape == (20, 64)
    assert "cannot be written" in caplog.text


def test_entries_that_nobody_has_used_for_a_month_are_removed(tmp_path, monkeypatch):
    tiny.save_model(tmp_path)
    monkeypatch.setenv(cache.ROOT_VARIABLE, str(tmp_path / "cache"))
    model = Embed(model=str(tmp_path)).__built_in__.hub_model
    unused, used = (cache.built(model, name, lambda _: None) for name in ("unused", "used"))
    for entry in unused, used:
        os.utime(entry, (0, 0))
    cache.built(model, "used", None)
    cache.built(model, "new", lambda _: None)
    assert used.exists() and not unused.exists()
