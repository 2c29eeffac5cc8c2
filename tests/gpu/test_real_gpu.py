"""These need an NVIDIA GPU that nothing else is using, and download nothing.

With REHEARSE_ON_CPU=1 they run on the CPU instead, which checks the tests and not CUDA.
"""

import os
import sys

import numpy as np
import pytest

from pipeline.host.gpus import find_gpus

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


@pytest.fixture
def project(project):
    """Pinned to the first GPU, with the hub out of reach."""
    project.environment |= {"PIPELINE_DEVICE__USE": DEVICE_TYPE, "HF_HUB_OFFLINE": "1"}
    if not REHEARSAL:
        inventory = find_gpus()
        if not inventory.gpus:
            pytest.skip(f"no GPU: {inventory.absence}")
        project.environment["CUDA_VISIBLE_DEVICES"] = inventory.gpus[0].uuid
    return project


def save_tiny_bert(folder, words):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = BertConfig(vocab_size=len(words), num_attention_heads=2, **sizes)
    BertModel(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def test_embed_on_several_streams_gives_the_cpus_vectors(project):
    words, chance = [f"w{n}" for n in range(500)], np.random.default_rng(0)
    save_tiny_bert(project.folder / "bert", words)
    texts = (" ".join(chance.choice(words, chance.integers(1, 120))) for _ in range(1500))
    project.records({"id": n, "text": text} for n, text in enumerate(texts))

    def vectors(collection, *flags):
        job = "--job", "embed", "--key", "id", "--option", f"model={project.folder / 'bert'}"
        assert project.run(*job, "--collection", collection, *flags).counts == {"stored": 1500}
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
