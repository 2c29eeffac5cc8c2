"""These need an NVIDIA GPU that nothing else is using, and download nothing.

With REHEARSE_ON_CPU=1 they run on the CPU instead, which checks the tests and not CUDA.
They use no fixture of a conftest.py, so that a host needs only pytest and the product's packages.
"""

import contextlib
import os
import sys

import numpy as np
import pytest

from pipeline.host.gpus import find_gpus
from tests.jobs import tiny
from tests.support.project import Project
from tests.support.servers import Mongod

REHEARSAL = bool(os.environ.get("REHEARSE_ON_CPU"))
DEVICE_TYPE = "cpu" if REHEARSAL else "cuda"
pytestmark = pytest.mark.gpu

HUNGRY = """
    import torch

    class Results(Job):
        key = "id"
        thread_safe = True

        def load_model(self, device):
            return torch.device(device)

        def infer(self, items):
            note("started")
            wait_for_file("go")
            share = sum(item["share"] for item in items)
            if self.model.type == "cuda":
                count = int(share * torch.cuda.get_device_properties(0).total_memory)
            else:
                count = 2**60 if share > 1 else 1
            block = torch.empty(count, dtype=torch.uint8, device=self.model)
            one = block[-1].fill_(1).long()
            return [{"same": one * item["id"]} for item in items]
"""

NEIGHBOUR = """
import signal, sys, torch

free = torch.cuda.mem_get_info()[0] if sys.argv[1] == "cuda" else 2**29
taken = torch.empty(free - 2**28, dtype=torch.uint8, device=sys.argv[1])
print("taken", file=sys.stderr, flush=True)
signal.pause()
"""


GRAPHS = """
    import json, torch
    from concurrent.futures import ThreadPoolExecutor
    from pipeline.jobs.classify import Classify
    from pipeline.jobs.embed import Embed
    from tests.jobs import tiny

    def on_own_stream(network, batch):
        with torch.cuda.stream(torch.cuda.Stream() if DEVICE != "cpu" else None):
            rows = [network(batch) for _ in range(3)][0]  # Later calls must leave it alone.
            return rows.cpu()

    for family in tiny.FAMILIES:
        tiny.save_model(folder := Path(family), family, labels=3)
        for kind, precision in (Embed, "float32"), (Embed, "auto"), (Classify, "fastest"):
            exact = tiny.loaded(kind, folder)
            network = tiny.loaded(kind, folder, DEVICE, precision=precision)._network
            batches = [tiny.tokens_of(exact, tiny.texts(*each)) for each in SIZES]
            if DEVICE != "cpu":
                torch.cuda.synchronize()
                torch.cuda.set_sync_debug_mode("error")
                network(batches[-1])
                torch.cuda.set_sync_debug_mode("default")
            with ThreadPoolExecutor(4) as threads:
                results = threads.map(on_own_stream, [network] * len(batches), batches)
            error = (torch.cat(list(results)) - exact._network(sum(batches, []))).abs().max()
            print(json.dumps([precision, type(network).__name__, float(error)]))
"""


@pytest.fixture(scope="module")
def server():
    if not REHEARSAL and not (inventory := find_gpus()).gpus:
        pytest.skip(f"no GPU: {inventory.absence}")
    with Mongod() as server:
        yield server


@pytest.fixture
def project(tmp_path, server):
    """Pinned to the first GPU, with the hub out of reach."""
    with contextlib.closing(Project(tmp_path, server)) as project:
        project.environment |= {"PIPELINE_DEVICE__USE": DEVICE_TYPE, "HF_HUB_OFFLINE": "1"}
        if not REHEARSAL:
            project.environment["CUDA_VISIBLE_DEVICES"] = find_gpus().gpus[0].uuid
        yield project


def test_graphs_never_wait_and_give_each_stream_the_cpus_results(project):
    device, many = ("cpu", 30) if REHEARSAL else ("cuda:0", 3000)
    sizes = [(1, 5), (7, 160), (many, 12), (many // 3, 160), (100, 30), (many, 60)]
    setup = f"\n    from pathlib import Path\n    DEVICE, SIZES = {device!r}, {sizes}"
    run = project.python(setup + GRAPHS)
    assert "fast path failed" not in run.stderr and len(run.lines) == 3 * len(tiny.FAMILIES)
    for precision, network, error in run.lines:
        assert REHEARSAL or network == "Graphs"
        assert error < (1e-4 if precision == "float32" else 3e-2)


def test_embed_on_several_streams_gives_the_cpus_vectors(project):
    tiny.save_model(project.folder / "bert")
    texts = tiny.texts(1500, most_words=120)
    project.records({"id": n, "text": text} for n, text in enumerate(texts))

    def vectors(collection, *flags):
        job = "--job", "embed", "--key", "id", "--option", f"model={project.folder / 'bert'}"
        run = project.run(*job, "--collection", collection, *flags)
        assert run.counts == {"stored": 1500} and "fast path failed" not in run.stderr
        return np.array([each["embedding"].as_vector().data for each in project.stored(collection)])

    expected = vectors("cpu", "--set", "device.use=cpu")
    streams = "--set", "device.streams=4", "--set", "device.batch_size=16"
    full = vectors("full", "--option", "precision=float32", *streams)
    assert np.abs(full - expected).max() < 1e-4
    assert np.abs(vectors("auto") - expected).max() < 2e-2


@pytest.mark.parametrize("thread_safe", [True, False])
def test_results_left_on_the_device_are_not_read_early_or_overwritten(project, thread_safe):
    project.job(f"""
        import torch

        class Results(Job):
            key = "id"
            thread_safe = {thread_safe}

            def load_model(self, device):
                self.buffer = torch.zeros(8, 4, device=device)

            def infer(self, items):
                device = self.buffer.device
                rows = torch.tensor([[item["id"]] * 4 for item in items], device=device).float()
                if device.type == "cuda":
                    note("streams", torch.cuda.current_stream().cuda_stream)
                    torch.cuda._sleep(5_000_000)  # So that the host runs ahead of the device.
                rows = rows * 2
                if not self.thread_safe:
                    rows = self.buffer[: len(items)].copy_(rows)
                return [{{"twice": row, "on": device.type}} for row in rows]
    """)
    project.records(2000)
    run = project.run("--set", "device.streams=3", "--set", "device.batch_size=8")
    assert run.counts == {"stored": 2000}
    for each in project.stored():
        assert (each["twice"].as_vector().data, each["on"]) == ([2 * each["_id"]] * 4, DEVICE_TYPE)
    streams = set(project.notes("streams"))
    assert REHEARSAL or (len(streams) > 1 and "0" not in streams)


def test_running_out_of_memory_splits_batches_and_fails_only_what_can_never_fit(project):
    project.job(HUNGRY)
    project.write("go", "")
    project.records({"id": n, "share": 1.5 if n == 70 else 0.15} for n in range(200))
    assert project.run(status=1).counts == {"stored": 199, "failed": 1}
    [failure] = project.failures()
    assert failure["key"] == 70 and "does not fit" in failure["error"]
    assert all(each["same"] == each["_id"] for each in project.stored())


def test_a_neighbour_that_takes_the_memory_mid_run_makes_it_wait(project):
    project.job(HUNGRY)
    project.records({"id": n, "share": 0.15} for n in range(200))
    run = project.start_run()
    run.wait_until(lambda: project.notes("started"))
    neighbour = project.spawn(sys.executable, "-c", NEIGHBOUR, DEVICE_TYPE)
    neighbour.wait_to_say("taken")
    project.write("go", "")
    if not REHEARSAL:
        run.wait_to_say("Waiting for memory on GPU")
    neighbour.end()
    assert run.finish().counts == {"stored": 200}


def test_a_device_side_assert_fails_only_its_record(project):
    project.job("""
        import torch

        class Results(Job):
            key = "id"
            thread_safe = True

            def load_model(self, device):
                note("loads")
                return torch.arange(1000.0, device=device)[:, None]

            def infer(self, items):
                rows = torch.tensor([item["row"] for item in items], device=self.model.device)
                found = torch.nn.functional.embedding(rows, self.model)
                return [{"same": value} for value in found[:, 0]]
    """)
    project.records({"id": n, "row": 10**6 if n == 123 else n} for n in range(1000))
    assert project.run(status=1).counts == {"stored": 999, "failed": 1}
    [failure] = project.failures()
    assert failure["key"] == 123
    assert all(each["same"] == each["_id"] for each in project.stored())
    assert REHEARSAL or ("assert" in failure["error"] and len(project.notes("loads")) > 1)
