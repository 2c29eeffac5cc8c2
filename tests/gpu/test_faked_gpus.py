"""Real processes on a faked driver, so these run without a GPU."""

import numpy as np
import pytest

from pipeline.jobs.embed import Embed
from tests.jobs import tiny

GIB = 2**30


def gpu(uuid, gib=16, used=0, **more):
    return {"uuid": uuid, "total": gib * GIB, "used": int(used * GIB), **more}


HUNGRY = """
    import fake_cuda

    class Results(Job):
        key = "id"
        thread_safe = True

        def load_model(self, device):
            fake_cuda.allocate(2**30)

        def infer(self, items):
            note("batches", len(items))
            wait_for_file("go")
            fake_cuda.allocate(sum(item.get("gib", 1) for item in items) * 2**30)
            return items
"""


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, ["GPU-aa", "GPU-ab", "MIG-x", "MIG-y", "GPU-u"]),
        ("1,0", ["GPU-ab", "GPU-aa"]),
        ("MIG-y, GPU-ab,9,0", ["MIG-y", "GPU-ab"]),
        ("GPU-a", []),
        ("0,0", []),
        ("", []),
    ],
)
def test_plan_lists_the_gpus_that_are_visible(project, plug_in, setting, expected):
    split = gpu("GPU-m", mig=[gpu("MIG-x"), gpu("MIG-y")])
    forbidden, unified = gpu("GPU-f", forbidden=True), gpu("GPU-u", unified=True)
    plug_in(gpu("GPU-aa"), gpu("GPU-ab"), forbidden, split, unified)
    if setting is not None:
        project.environment["CUDA_VISIBLE_DEVICES"] = setting
    plan = project.cli("plan", "--json").json
    assert [each["uuid"] for each in plan["gpus"]] == expected
    assert len(plan["devices"]) == max(1, len(expected))
    assert expected or "CUDA_VISIBLE_DEVICES" in plan["no_gpu_reason"]


def test_the_first_batch_follows_free_memory_and_a_list_picks_gpus(project, plug_in):
    plug_in(gpu("GPU-a", 80, used=76), gpu("GPU-b", 40))
    crowded, roomy = project.cli("plan", "--json").json["devices"]
    assert crowded["batch_size"]["value"] < roomy["batch_size"]["value"]
    chosen = project.cli("plan", "--json", "--set", 'device.use=["cuda:1"]').json["devices"]
    assert [each["name"] for each in chosen] == ["GPU 1 (Fake)"]
    assert "cuda:1" in project.cli("plan", "--set", 'device.use=["cuda:2"]', status=2).stderr


def test_unequal_gpus_each_get_a_pinned_consumer_and_work(project, plug_in):
    plug_in(gpu("GPU-a", 8), gpu("GPU-b", 24), gpu("GPU-c", 80))
    project.job("""
        import sys

        class Results(Job):
            key = "id"

            def preprocess(self, record):
                return {"pool_sees": os.environ["CUDA_VISIBLE_DEVICES"]}

            def load_model(self, device):
                return device

            def infer(self, items):
                uuid = os.environ["CUDA_VISIBLE_DEVICES"]
                (HERE / uuid).touch()
                for other in ("GPU-a", "GPU-b", "GPU-c"):
                    wait_for_file(other)
                frameworks = [name for name in ("torch", "tensorflow") if name in sys.modules]
                more = {"gpu": uuid, "pid": os.getpid(), "on": self.model, "imports": frameworks}
                return [item | more for item in items]
    """)
    project.records(6000)
    run = project.run()
    assert run.counts == {"stored": 6000}
    assert "GPU 0 (Fake), GPU 1 (Fake), GPU 2 (Fake)" in run.stderr
    stored = project.stored()
    consumers = {(each["gpu"], each["pid"]) for each in stored}
    assert sorted(uuid for uuid, _ in consumers) == ["GPU-a", "GPU-b", "GPU-c"]
    seen = {(each["on"], each["pool_sees"], *each["imports"]) for each in stored}
    assert seen == {("cuda:0", "")}


def test_a_broken_driver_is_reported_loudly(project, plug_in):
    plug_in(fault="Driver/library version mismatch")
    project.job("class Results(Job):\n    def infer(self, items): return items")
    project.records(3)
    assert "version mismatch" in project.run("--set", "device.use=cuda", status=3).stderr
    run = project.run()
    assert "IS NOT BEING USED" in run.stderr and "version mismatch" in run.stderr
    assert run.counts == {"stored": 3}


def test_a_gpu_that_torch_cannot_use_is_reported_loudly(project, plug_in):
    plug_in(gpu("GPU-a"))
    project.job("""
        class Results(Job):
            def load_model(self, device):
                import torch
                return torch.ones(1, device=device)

            def infer(self, items):
                return [{"on": self.model.device.type} for _ in items]
    """)
    project.records(3)
    refused = project.run("--set", "device.use=cuda", status=3)
    assert "Cannot use GPU 0 (Fake): torch" in refused.stderr
    assert not project.stored()
    assert "GPU 0 (Fake) IS NOT BEING USED: torch" in project.run().stderr
    assert [each["on"] for each in project.stored()] == ["cpu"] * 3


@pytest.mark.slow
def test_a_working_torch_does_not_hide_that_tensorflow_has_no_gpu(project, plug_in):
    plug_in(gpu("GPU-a"))
    project.job("""
        class Results(Job):
            def load_model(self, device):
                import fake_cuda, tensorflow as tf
                return tf.constant(1.0) + 1

            def infer(self, items):
                return items
    """)
    project.records(3)
    assert "finds no GPU" in project.run("--set", "device.use=cuda", status=3).stderr


def test_a_neighbour_that_fills_the_gpu_makes_the_run_wait_and_blames_no_record(project, plug_in):
    plug_in(gpu("GPU-a", used=15.5))
    project.job(HUNGRY)
    project.records(300)
    run = project.start_run("--set", "device.streams=4")
    waiting = "Waiting for memory on GPU 0 (Fake), of which other programs use"
    run.wait_to_say(waiting)  # To load the model.
    plug_in(gpu("GPU-a"))
    run.wait_until(lambda: project.notes("batches"))
    plug_in(gpu("GPU-a", used=15.5))
    project.write("go", "")
    run.wait_until(lambda: run.stderr.count(waiting) == 2)
    plug_in(gpu("GPU-a"))
    assert run.finish().counts == {"stored": 300}
    assert run.stderr.count("Going on after waiting") == 2


@pytest.mark.parametrize(
    ("card", "gib"),
    [
        pytest.param(gpu("GPU-a"), 17, id="alone"),
        pytest.param(gpu("GPU-a", used=4), 17, id="beside a neighbour"),
        pytest.param(gpu("GPU-a", used=4, processes=[(1, 4 * GIB)]), 13, id="in a container"),
    ],
)
def test_a_record_too_large_for_the_device_fails_alone(project, plug_in, card, gib):
    plug_in(card)
    project.job(HUNGRY)
    project.write("go", "")
    project.records({"id": n, "gib": gib if n == 70 else 1} for n in range(200))
    run = project.run(status=1)
    assert run.counts == {"stored": 199, "failed": 1}
    [failure] = project.failures()
    assert (failure["key"], failure["stage"]) == (70, "infer")
    assert "does not fit on GPU 0 (Fake) alone" in failure["error"]
    assert "Waiting for memory" not in run.stderr


def test_a_sticky_error_gives_a_fresh_consumer_and_fails_only_its_record(project, plug_in):
    plug_in(gpu("GPU-a"))
    project.job("""
        import threading, fake_cuda, torch

        class Results(Job):
            key = "id"
            thread_safe = True

            def load_model(self, device):
                note("loads", os.getpid())

            def infer(self, items):
                note("lanes", (os.getpid(), threading.get_ident(), id(fake_cuda.current_stream())))
                if any(item["id"] == 40 for item in items):
                    fake_cuda.poison("words that no list has")
                return [{"twice": torch.tensor(2 * item["id"])} for item in items]
    """)
    project.records(400)
    assert project.run("--set", "device.batch_size=8", status=1).counts == {
        "stored": 399,
        "failed": 1,
    }
    [failure] = project.failures()
    assert failure["key"] == 40 and "no list has" in failure["error"]
    assert all(each["twice"] == 2 * each["_id"] for each in project.stored())
    assert len(set(project.notes("loads"))) > 1
    lanes = {tuple(line.split(",")) for line in project.notes("lanes")}
    assert len({(pid, stream) for pid, _, stream in lanes}) == len(lanes)


def test_neither_a_models_own_child_nor_a_sibling_is_a_neighbour_to_wait_for(project, plug_in):
    plug_in(gpu("GPU-a"))
    project.job(
        HUNGRY
        + """
        def load_model(self, device):
            import subprocess
            note("holders", os.getpid())
            note("holders", subprocess.Popen(["sleep", "600"]).pid)
        """
    )
    project.records({"id": n, "gib": 13 if n == 70 else 0} for n in range(100))
    run = project.start_run("--set", 'device.use=["cuda:0", "cuda:0"]')
    run.wait_until(lambda: len(project.notes("holders")) == 4)
    holders = [(int(pid), GIB) for pid in project.notes("holders")]
    plug_in(gpu("GPU-a", used=4, processes=holders))
    project.write("go", "")
    assert run.finish(1).counts == {"stored": 99, "failed": 1}
    assert "Waiting for memory" not in run.stderr


def test_an_input_that_cudnn_does_not_support_fails_alone_beside_a_neighbour(project, plug_in):
    plug_in(gpu("GPU-a", used=8))
    project.job("""
        class Results(Job):
            def infer(self, items):
                if {"id": 7} in items:
                    raise RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED")
                return items
    """)
    project.records(20)
    assert project.run(status=1).counts == {"stored": 19, "failed": 1}


def test_a_torch_without_cuda_does_not_take_the_gpu_from_another_framework(project, plug_in):
    plug_in(gpu("GPU-a"))
    project.write("onnxruntime.py", "")
    project.job("""
        import torch

        class Results(Job):
            def load_model(self, device):
                import onnxruntime
                return device

            def infer(self, items):
                return [{"on": self.model} for _ in items]
    """)
    project.records(1)
    assert "NOT BEING USED" not in project.run().stderr
    assert project.stored()[0]["on"] == "cuda:0"


def test_try_falls_back_to_the_cpu_as_a_run_does(project, plug_in):
    plug_in(gpu("GPU-a"))
    tiny.save_embedder(model := project.folder / "model")
    project.records([{"text": "tea"}])
    words = "try", "input.jsonl", "--job", "embed", "--option", f"model={model}"
    said = project.cli(*words).stderr
    assert "GPU 0 (Fake) IS NOT BEING USED: torch" in said and "s on cpu" in said


def test_inline_map_uses_the_chosen_gpu_and_one_stream(project, plug_in):
    plug_in(gpu("GPU-a"), gpu("GPU-b"))
    script = """
        import json, fake_cuda, pipeline

        class Where(pipeline.Job):
            def load_model(self, device):
                return device

            def infer(self, items):
                streams.add(stream := fake_cuda.current_stream())
                return [(self.model, stream.device)] * len(items)

        streams, settings = set(), {"device.use": ["cuda:1"]}
        places = set(pipeline.map(Where, [{}] * 99, inline=True, set=settings))
        print(json.dumps([*places, len(streams)]))
    """
    assert project.python(script).json == [["cuda:1", "cuda:1"], 1]


def test_consumers_share_the_memory_fraction_which_holds_before_a_built_in_model_loads(
    project, plug_in
):
    plug_in(gpu("GPU-a"))
    tiny.save_model(model := project.folder / "model")
    project.job(f"""
        from pipeline.jobs.embed import Embed
        from pipeline.workers.consumers import model

        model.import_torch = lambda: __import__("fake_cuda")

        class Mine(Embed):
            model: str = {str(model)!r}

            def load_model(self, device):
                import fake_cuda

                note("fractions", fake_cuda.memory_fraction())
                super().load_model("cpu")
    """)
    Embed(model=str(model)).load_model("cpu")
    project.records([{"text": "tea"}])
    project.run("--set", 'device.use=["cuda:0", "cuda:0"]', "--set", "device.memory_fraction=0.5")
    assert set(project.notes("fractions")) == {"0.25"}


def test_any_model_gets_little_padding_on_a_gpu(project, plug_in):
    plug_in(gpu("GPU-a", 80))
    tiny.save_model(model := project.folder / "model", "qwen3", max_position_embeddings=2048)
    tiny.edit(model / "tokenizer_config.json", model_max_length=2048)
    project.job(f"""
        import fake_cuda, torch
        from pipeline.jobs.embed import Embed
        from pipeline.models import library

        class Mine(Embed):
            model: str = {str(model)!r}
            keep: list[str] = []
            key = "id"

            def load_model(self, device):
                library.LIMITS["cpu"] = library.LIMITS["cuda"]
                ours = self.__built_in__
                ours.network = library.LibraryNetwork(ours.hub_model, "cpu", torch.float32)
                ours.network.module = self._count

            def _count(self, ids, mask):
                note("pieces", f"{{mask.numel()}} {{int(mask.sum())}}")
                time.sleep(mask.numel() / 1e6)
                return torch.ones(len(ids), 4)
    """)
    Embed(model=str(model)).__built_in__.prepare()
    lengths = np.random.default_rng(0).lognormal(np.log(55), 0.9, 30_000).astype(int)
    project.records({"id": n, "text": "a " * length} for n, length in enumerate(lengths))
    assert project.run().counts == {"stored": 30_000}
    cells, tokens = np.array([line.split() for line in project.notes("pieces")], int).T
    print(f"{cells.sum() / tokens.sum():.3f} cells for each token")
    assert cells.sum() <= 1.2 * tokens.sum() and cells.max() <= 2**15
