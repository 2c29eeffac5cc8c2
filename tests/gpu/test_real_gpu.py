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
from pipeline.models.outputs import relative_error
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


# For each case it prints the precision, whether graphs were used, and the error against the CPU.
AGAINST_THE_CPU = """
    import json, numpy, torch
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path
    from pipeline.jobs.classify import Classify
    from pipeline.jobs.embed import Embed
    from pipeline.models.gpu.graphs import Graphs
    from pipeline.models.library import LibraryNetwork
    from pipeline.models.outputs import relative_error
    from tests.jobs import tiny

    replays, call = [], Graphs.__call__

    def without_waiting(graphs, batch):
        replays.append(len(batch))
        torch.cuda.set_sync_debug_mode("error" if len(batch) == 7 else "default")
        try:
            return call(graphs, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def on_own_stream(network, batch):
        with torch.cuda.stream(torch.cuda.Stream() if DEVICE != "cpu" else None):
            return [network(batch) for _ in range(3)][0]  # Later calls must leave it alone.

    for number, (family, settings) in enumerate(MODELS):
        tiny.save_model(folder := Path(str(number)), family, labels=3, **settings)
        most = settings.get("max_position_embeddings", 162) - 2
        tiny.edit(folder / "tokenizer_config.json", model_max_length=most)
        for kind, precision in (Embed, "float32"), (Embed, "auto"), (Classify, "fastest"):
            job = tiny.loaded(kind, folder, DEVICE, precision=precision)
            batches = [tiny.tokens_of(job, tiny.texts(*each)) for each in SIZES]
            replays.clear()
            Graphs.__call__ = without_waiting
            job.__built_in__.network(tiny.tokens_of(job, tiny.texts(7)))
            Graphs.__call__ = call
            ours = job.__built_in__
            with ThreadPoolExecutor(4) as threads:
                results = list(threads.map(on_own_stream, [ours.network] * len(batches), batches))
            expected = LibraryNetwork(ours.hub_model, "cpu", torch.float32)(sum(batches, []))
            error = relative_error(numpy.concatenate(results), expected)
            print(json.dumps([precision, bool(replays), error]))
"""

STACKING = """
    import numpy, torch
    from pipeline import stack

    class Results(Job):
        key = "id"
        thread_safe = True

        def preprocess(self, record):
            return {"row": numpy.full(1 + record["id"] % 50, record["id"], numpy.float32)}

        def load_model(self, device):
            return device

        def infer(self, items):
            if self.model != "cpu":
                torch.cuda._sleep(2_000_000)  # The copy then runs long after stack has returned.
            return {"most": stack(items, "row", pad=0, device=self.model).amax(1)}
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


# "fastest" may be bfloat16, and promises a cosine of 0.999, which is an error of 0.045.
MOST_ERROR = {"float32": 1e-4, "auto": 3e-2, "fastest": 4.5e-2}
LONG = {"max_position_embeddings": 2050}
CASES = {  # The models, the most words of a long text, and whether graphs run them.
    "families": ([(family, {}) for family in tiny.FAMILIES], 160, True),
    "head sizes": ([("bert", {"hidden_size": size}) for size in (24, 128, 256)], 160, True),
    "long texts": ([("bert", LONG), ("mpnet", LONG)], 2000, True),
    "transformers": ([(x, LONG) for x in ("modernbert", "qwen3", "gemma3_text")], 2000, False),
}


@pytest.mark.parametrize("case", CASES)
def test_each_stream_gets_the_cpus_rows_and_graphs_never_wait(project, case):
    models, words, has_graphs = CASES[case]
    device, many = ("cpu", 30) if REHEARSAL else ("cuda:0", 3000)
    sizes = [(1, 5), (9, words), (many, 12), (many // 3, 160), (100, 30), (many, 60)]
    setup = f"\n    DEVICE, SIZES, MODELS = {device!r}, {sizes}, {models}"
    run = project.python(setup + AGAINST_THE_CPU)
    assert "fast path failed" not in run.stderr and len(run.lines) == 3 * len(models)
    for precision, used_graphs, error in run.lines:
        assert REHEARSAL or used_graphs == has_graphs
        assert error < MOST_ERROR[precision]


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_a_model_that_overflows_in_float16_stores_only_right_vectors(project, precision):
    tiny.save_overflowing(model := project.folder / "gemma")
    project.records({"id": n, "text": text} for n, text in enumerate(tiny.texts(300, 20)))
    flags = "--job", "embed", "--key", "id", "--option", f"model={model}"
    project.run(*flags, "--collection", "cpu", "--set", "device.use=cpu")
    run = project.run(*flags, "--option", f"precision={precision}")
    assert run.counts == {"stored": 300}
    assert REHEARSAL or precision == "auto" or "computed again in" in run.stderr
    assert relative_error(stored_vectors(project, "embed"), stored_vectors(project, "cpu")) < 5e-2


@pytest.mark.parametrize("family", ["dinov2", "resnet"])
def test_images_get_the_cpus_vectors(project, family):
    image = pytest.importorskip("PIL.Image")
    tiny.save_image_model(model := project.folder / "model", family)
    chance = np.random.default_rng(0)
    for number in range(300):
        pixels = chance.integers(256, size=(6, 9, 3), dtype=np.uint8)
        image.fromarray(pixels).resize((90, 60)).save(project.folder / f"{number}.png")
    project.records({"path": f"{number}.png"} for number in range(300))
    flags = "--job", "embed-images", "--key", "path", "--option", f"model={model}"
    project.run(*flags, "--collection", "cpu", "--set", "device.use=cpu")
    assert project.run(*flags, "--collection", "gpu").counts == {"stored": 300}
    assert relative_error(stored_vectors(project, "gpu"), stored_vectors(project, "cpu")) < 2e-2


def test_stack_puts_each_batchs_own_rows_on_the_device(project):
    project.job(STACKING)
    project.records(3000)
    project.run("--set", "device.streams=3", "--set", "device.batch_size=16")
    assert [each["most"] for each in project.stored()] == list(range(3000))


def stored_vectors(project, collection):
    return np.array([each["embedding"].as_vector().data for each in project.stored(collection)])


def test_embed_on_several_streams_gives_the_cpus_vectors(project):
    tiny.save_model(project.folder / "bert")
    texts = tiny.texts(1500, most_words=120)
    project.records({"id": n, "text": text} for n, text in enumerate(texts))

    def vectors(collection, *flags):
        job = "--job", "embed", "--key", "id", "--option", f"model={project.folder / 'bert'}"
        run = project.run(*job, "--collection", collection, *flags)
        assert run.counts == {"stored": 1500} and "fast path failed" not in run.stderr
        return stored_vectors(project, collection)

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
                rows = rows * 2
                if not self.thread_safe:
                    rows = self.buffer[: len(items)].copy_(rows)
                if device.type == "cuda":
                    note("streams", torch.cuda.current_stream().cuda_stream)
                    # The next call, unless it waits, overwrites the buffer before it is copied.
                    torch.cuda._sleep(5_000_000)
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
